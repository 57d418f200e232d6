"""Usage: compat_examples.py [RENDEZVOUS]. Runs every example, alone or as one of two gloo ranks, and then more."""

import os
import runpy
import sys
import time
from pathlib import Path

import torch.distributed as dist

EXAMPLES = Path(__file__).parents[2] / "examples"
sys.path.insert(0, str(EXAMPLES))

import tiny  # noqa: E402

from stepscope.compat import mindspeed, verl, xformers  # noqa: E402
from stepscope.compat.foundationvision import torch_profiler  # noqa: E402


def train(step, count):
    for batch in tiny.batches(count):
        tiny.train_step(batch)
        step()


def replay_with_one_rank_ahead(rank):
    with xformers.profile("runs/replay", schedule=[(xformers.PyTorchProfiler, 0, 2)]) as profiler:
        for _ in range(3 + 40 * rank):
            time.sleep(0.02)  # the steps for the replay are chosen by this pace
            profiler.step()
        dist.barrier()
        if rank == 0:
            Path("runs/replay/trigger").touch()
        deadline = time.monotonic() + 120
        while len(list(Path("runs/replay").glob(f"*/rank{rank}_*.gz"))) < 2 and time.monotonic() < deadline:
            time.sleep(0.02)
            profiler.step()


if sys.argv[1:]:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=int(sys.argv[2]), world_size=2)
    os.environ["RANK"] = sys.argv[2]
    tiny.model = tiny.torch.nn.parallel.DistributedDataParallel(tiny.model)

for name in ("native", "from_foundationvision", "from_mindspeed", "from_paddle", "from_verl", "from_xformers"):
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")

config = {"use_profile": True, "profile_ranks": [0, 1], "step_start": 2, "step_end": 4, "save_path": "runs/windowed"}
profiler = verl.Profiler(config)
profiler.start()
train(profiler.step, 5)
profiler.stop_and_save()

profiler = mindspeed.Profiler({"enable": True, "ranks": [1], "static_param": {"save_path": "runs/second"}})
profiler.start()
train(profiler.step, 11)
profiler.stop()

assert not {"duckdb", "verl", "paddle"} & sys.modules.keys()
if dist.is_initialized():
    replay_with_one_rank_ahead(dist.get_rank())
    dist.barrier()

torch_profiler.setup(output_folder="runs/exit", wait_steps=0)
train(torch_profiler.step, 5)
sys.exit(3)  # while it records
