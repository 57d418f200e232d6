"""How long a window holds up the loop, against torch.profiler with its gzip handler; and what an idle mark costs.

Each way runs in a process of its own. Its hold-up is the time of the whole loop, less that of the same loop
with no profiler. The loop goes on after the window, so work in the background counts as far as it slows the loop.

Usage: window_cost.py [cpu|cuda] [RECORDED STEPS] [ROUNDS]
"""

import contextlib
import gc
import gzip
import json
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import torch
import torch._inductor.config  # torch imports it for its first session; neither way is charged for that

import stepscope
from stepscope.capture.backends.torch import TorchBackend

START = 10
AFTER_EACH = 5
"""Steps after the window, for each in it."""
OURS = {"stepscope": "stepscope", "tree": "stepscope, with torch's event tree"}


def profiler(way, folder, recorded):
    if way == "tree":  # torch is set up as for a device tracer
        usual = TorchBackend._experimental_config
        TorchBackend._experimental_config = lambda self, traces_device: usual(self, traces_device=True)
    if way in OURS:
        return stepscope.Profiler(folder, (START, START + recorded))
    return torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=START - 1, warmup=1, active=recorded, repeat=1),
        on_trace_ready=torch.profiler.tensorboard_trace_handler(folder, use_gzip=True),
        record_shapes=True,
    )


def job(way, folder, device, recorded):
    torch.set_num_threads(1)
    model = torch.nn.Sequential(*(layer for _ in range(52) for layer in (torch.nn.Linear(16, 16), torch.nn.ReLU())))
    optimizer = torch.optim.SGD(model.to(device).parameters(), lr=0.01)
    model(batch := torch.ones(4, 16, device=device)).sum().backward()  # a device loads its libraries now
    began, in_step = time.perf_counter(), 0.0
    with contextlib.nullcontext() if way == "plain" else profiler(way, folder, recorded) as active:
        for _ in range(START + recorded * (1 + AFTER_EACH)):
            optimizer.zero_grad()
            model(batch).sum().backward()
            optimizer.step()
            before = time.perf_counter()
            if active is not None:
                active.step()
            in_step += time.perf_counter() - before
    del active
    gc.collect()  # torch's wrapper keeps its events until it is dropped, where stepscope frees them at once
    print(time.perf_counter() - began, in_step)


def window(device="cpu", recorded="113", count="3"):
    ours = list(OURS)[: 2 if device == "cpu" else 1]  # with a device, torch always builds its tree
    rounds, events = [], {}
    for _ in range(int(count)):
        times = {}
        for way in ("plain", "torch", *ours):
            with tempfile.TemporaryDirectory() as folder:
                command = [sys.executable, __file__, "job", way, folder, device, recorded]
                output = subprocess.run(command, stdout=subprocess.PIPE, check=True)
                times[way] = [float(word) for word in output.stdout.split()]
                for path in Path(folder).rglob("*.gz") if way not in events else ():
                    ranges = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
                    events[way] = sum(event["ph"] == "X" for event in ranges)
        rounds.append(times)
    print(f"window: {events['torch']:,} events from torch, {events['stepscope']:,} from stepscope")
    if any(events.get(way, 0) < 0.99 * events["torch"] for way in ours):
        sys.exit(f"a way did not record the whole window, so its time means nothing: {events}")
    for way in ours:
        print(f"{OURS[way]}:")
        for column, name in enumerate(("whole loop, less a plain one", "inside step() alone")):
            pairs = [[each[it][column] - each["plain"][column] for it in ("torch", way)] for each in rounds]
            theirs, own = (statistics.median(times) for times in zip(*pairs, strict=True))
            ratios = ", ".join(f"{b / a:.2f}" for a, b in pairs)
            print(f"  {name}: {own:.2f} s against {theirs:.2f} s ({own / theirs:.2f}x; by round {ratios})")


def idle_mark():
    def cost_ns(opener):
        return timeit.timeit("with opener('forward'): pass", number=5000, globals={"opener": opener}) / 5000 * 1e9

    for monitor in (False, True):
        with tempfile.TemporaryDirectory() as folder, stepscope.Profiler(folder, monitor=monitor):
            rounds = [(cost_ns(torch.profiler.record_function), cost_ns(stepscope.mark)) for _ in range(60)]
        theirs, ours = map(statistics.median, zip(*rounds, strict=True))
        print(f"range, {monitor=}: record_function {theirs:,.0f} ns, mark {ours:,.0f} ns ({ours / theirs:.3f}x)")


if __name__ == "__main__":
    if sys.argv[1:2] == ["job"]:
        job(*sys.argv[2:5], int(sys.argv[5]))
    else:
        idle_mark()
        window(*sys.argv[1:])
