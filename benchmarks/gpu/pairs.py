"""Records a job before and after one fix, and measures what the fix saves.

Usage: python -m benchmarks.gpu.pairs NAME cpu|cuda FOLDER

The saving is timed first, in turns, while no profiler has been in the process. FOLDER gets the run folders `before`
and `after`, and `about.json`. Each case takes the device and whether it is fixed, and gives its `Training` and a step.
"""

import json
import statistics
import sys
import time
from pathlib import Path

import torch

import stepscope

from .machine import describe
from .training import TINY, Training

SIDES = ("before", "after")
ROUNDS, BLOCK_S = {"cuda": 5, "cpu": 2}, {"cuda": 0.25, "cpu": 0.02}
WINDOW, STEPS = "10:13", 20


def keep_host_busy(seconds):
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        pass


class SlowSamples(torch.utils.data.Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return 1 << 20

    def __getitem__(self, index):
        keep_host_busy(0.003)
        return torch.randint(self.size.words, (self.size.length,))


def loader(device, fixed):
    """Each sample takes 3 ms to decode. The fix is num_workers=4."""
    job = Training(device)
    samples, pinned = SlowSamples(job.size), device == "cuda"
    batches = iter(torch.utils.data.DataLoader(samples, job.size.batch, num_workers=4 * fixed, pin_memory=pinned))
    return job, lambda: job.step(next(batches).to(device, non_blocking=True))


def item(device, fixed):
    """The loss is read in every step, so 10 ms of host work cannot overlap the device's. The fix sums it there."""
    job, total = Training(device), torch.zeros((), device=device)

    def step():
        loss = job.step()
        total.add_(loss if fixed else loss.item())
        keep_host_busy(0.01)

    return job, step


def pageable(device, fixed):
    """Each step uploads features from pageable memory. The fix is pinned memory, and non_blocking=True."""
    job = Training(device)
    features = torch.randn(*job.size[:3], pin_memory=fixed and device == "cuda")
    return job, lambda: job.step(features=features.to(device, non_blocking=fixed, copy=True))


def fp32(device, fixed):
    """The model trains in fp32. The fix is autocast to bf16."""
    job = Training(device, bf16=fixed)
    return job, job.step


def launches(device, fixed):
    """The kernels are shorter than their launches. The fix is one CUDA graph of the whole step."""
    graphed = fixed and device == "cuda"
    job = Training(device, TINY[device], capturable=graphed)
    if not graphed:
        return job, job.step
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            job.step()
    job.wait()
    with torch.cuda.graph(graph):
        job.step()
    return job, graph.replay


def checkpointing(device, fixed):
    """Every layer is recomputed in backward, though memory is not short. The fix is no checkpointing."""
    job = Training(device, recompute=not fixed)
    return job, job.step


CASES = {case.__name__: case for case in (loader, item, pageable, fp32, launches, checkpointing)}


def step_ms(job, step, count):
    """After one untimed step, as the other side has had the caches."""
    step()
    job.wait()
    began = time.perf_counter()
    for _ in range(count):
        step()
    job.wait()
    return (time.perf_counter() - began) * 1000 / count


def measure(sides, device):
    for side in sides:
        step_ms(*side, 2)
    counts = [max(2, round(1000 * BLOCK_S[device] / step_ms(*side, 2))) for side in sides]
    rounds = [[step_ms(*side, count) for side, count in zip(sides, counts, strict=True)] for _ in range(ROUNDS[device])]
    savings = [before - after for before, after in rounds]
    return {
        "step_ms": dict(zip(SIDES, map(statistics.median, zip(*rounds, strict=True)), strict=True)),
        "saving_ms": statistics.median(savings),
        "saving_ms_by_round": savings,
    }


def record(job, step, folder):
    with stepscope.Profiler(folder, WINDOW, model=job.model) as profiler:
        for _ in range(STEPS):
            step()
            profiler.step()
        job.wait()


def main(name, device, folder):
    sides = [CASES[name](device, fixed) for fixed in (False, True)]
    measured = measure(sides, device)
    before, after = measured["step_ms"].values()
    print(f"{before:.2f} ms a step before, {after:.2f} ms after: the fix saves {measured['saving_ms']:.2f} ms")
    folder.mkdir(parents=True)
    about = {"what": CASES[name].__doc__, "machine": describe(device), "measured": measured}
    (folder / "about.json").write_text(json.dumps(about, indent=1) + "\n")
    for title, side in zip(SIDES, sides, strict=True):
        record(*side, folder / title)
    for title in SIDES:
        findings = stepscope.load(folder / title).report().findings
        print(f"{title}:", ", ".join(f"{each.kind} {each.cost_ms:.2f} ms" for each in findings) or "no finding")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
