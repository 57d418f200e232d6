"""What memory costs: listing a job's tensors, and reporting on a snapshot. `python benchmarks/memory_speed.py`."""

import gc
import os
import pickle
import sys
import tempfile
import time
from pathlib import Path

import torch

import stepscope
from stepscope.capture.backends.torch_tensors import list_tensors

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support.memory import Snapshot, stack

STEPS, BLOCKS = 10, 10_000


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def listing():
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(1000)))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    ours, collection = seconds(list_tensors), seconds(gc.collect)
    print(f"Listing {len(list_tensors()):,} tensors among {len(gc.get_objects()):,} objects: {ours:.2f} s,", end=" ")
    print(f"{ours / collection:.1f} times a full garbage collection")


def reporting(folder):
    snapshot = Snapshot(1 << 40)
    stacks = [stack(*(("model.py", line + depth, "forward") for depth in range(30))) for line in range(200)]
    for _ in range(STEPS):
        for address in [snapshot.allocate(4096, list(stacks[number % 200])) for number in range(BLOCKS)]:
            snapshot.free(address)
    path = snapshot.write(folder / "snapshot.pickle")
    plain = seconds(lambda: pickle.loads(path.read_bytes()))
    first, again = (seconds(lambda: stepscope.load(path).report()) for _ in range(2))
    print(f"A snapshot of {len(snapshot.history):,} entries: a report in {first:.1f} s,", end=" ")
    print(f"{first / plain:.0f} times pickle.loads, and from the cache in {again:.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        os.environ["STEPSCOPE_CACHE_DIR"] = name
        listing()
        reporting(Path(name))
