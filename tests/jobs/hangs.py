"""Jobs that hang, or only seem to. Arguments: the case and the folder. Ranks come from RANK and WORLD_SIZE."""

import contextlib
import ctypes
import datetime
import os
import signal
import sys
import threading
import time
from pathlib import Path

import stepscope
from stepscope.capture.monitor import gil_timer

CASE, FOLDER = sys.argv[1], Path(sys.argv[2])
RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
AT = 5


def read_shard():
    threading.Event().wait()  # stuck


def hold_the_gil(seconds):
    while not gil_timer._open:  # on a busy machine, the watchdog may still be starting
        time.sleep(0.01)
    time.sleep(0.3)
    assert ctypes.PyDLL(None).sleep(seconds) == 0  # holding


def until_told():
    while not (FOLDER / "go").exists():
        time.sleep(0.1)  # napping


def descend(depth):
    return depth and (lambda: descend(depth - 1))()


def validate():
    until_told()


def fork_for_a_while():
    """As a DataLoader does while the watchdog starts. The children last as long as this process."""
    reading, writing = os.pipe()
    for _ in range(40):
        if not os.fork():
            os.close(writing)
            os.read(reading, 1)
            os._exit(0)


def alone():
    cases = {"stuck": read_shard, "stall": until_told, "validation": validate, "workers": read_shard}
    cases |= {"gil": lambda: hold_the_gil(600), "gil_stall": lambda: hold_the_gil(4)}
    with stepscope.Profiler(FOLDER, schedule="900:901", monitor={"hang_seconds": 1}):
        if CASE == "workers":
            fork_for_a_while()
        for step in range(10):
            time.sleep(0.02)
            if step == AT and CASE == "pause":
                while not (FOLDER / "go").exists():
                    for _ in range(20):
                        descend(300)
                    stepscope.step()
            elif step == AT and CASE == "fork":
                time.sleep(0.2)
                if not (child := os.fork()):
                    sys.exit()
                assert os.waitpid(child, 0)[1] == 0
            elif step == AT:
                with stepscope.mark("data"):
                    cases[CASE]()
            stepscope.step()


def together():
    import torch
    import torch.distributed as dist

    timeout = datetime.timedelta(seconds=100)
    dist.init_process_group("gloo", f"file://{FOLDER}/store", timeout, SIZE, RANK)
    group = dist.new_group([1, 2], datetime.timedelta(seconds=6) if CASE == "timeout" else timeout)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    model(torch.ones(4)).sum().backward()
    tensor = torch.ones(4)
    monitor = {} if CASE == "timeout" else {"hang_seconds": 3, "hang_factor": 2}
    with contextlib.suppress(RuntimeError), stepscope.Profiler(FOLDER, schedule="900:901", monitor=monitor):
        for step in range(10):
            time.sleep(0.05)
            if step == AT and RANK == 2:
                if CASE == "short":
                    break
                if CASE == "frozen":
                    os.kill(os.getpid(), signal.SIGSTOP)
                {"gil": lambda: hold_the_gil(600), "stall": until_told}.get(CASE, read_shard)()
            if RANK in (1, 2):
                dist.all_reduce(tensor, group=group)  # in the pair
            if RANK == 1 and SIZE > 3:
                dist.send(tensor, 3)
            if RANK == 3:
                dist.recv(tensor, 1)
            model(tensor).sum().backward()
            stepscope.step()
    if CASE == "short":
        read_shard()
    (FOLDER / f"plain{RANK}").mkdir()
    (FOLDER / f"plain{RANK}" / f"trace_{RANK}").write_bytes(torch._C._distributed_c10d._dump_fr_trace())


together() if SIZE > 1 else alone()
