"""The parts of the GPU command, most wanted first. This imports only the standard library."""

import os
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).absolute().parents[2]
PAIRS = ("loader", "item", "pageable", "fp32", "launches", "checkpointing")
SAMPLES = ("operators", "snapshot", "memory-events", "snapshot-leak", "compiled", "graphs", "compiled-recompute")
DEVICE_SAMPLES = ("oom-size", "oom-fragmented", "templates")


class Part(NamedTuple):
    name: str
    """What it leaves under that name in the scratch folder is kept, in an archive named after the first component."""
    arguments: list
    """Python's."""
    expected_s: float = 0
    """Its claim on the time. With none, it gets what is left, and running out of time is no failure."""
    repeats: str | None = None
    """It runs only if that part has ended in failure, and then has the last word."""


def preparations(scratch, device, wheels):
    """Nothing can run unless these pass."""
    if wheels:
        options = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--disable-pip-version-check"]
        yield Part("wheels", ["-m", "pip", "install", *options, "--target", scratch / "site", *wheels])
    yield Part("machine", ["-m", "benchmarks.gpu.machine", device])


def choose(scratch, device, beginnings):
    return [part for part in _parts(scratch, device) if part.name.startswith(beginnings)]


def _parts(scratch, device):
    for name in PAIRS:
        yield Part(f"pairs/{name}", ["-m", "benchmarks.gpu.pairs", name, device, scratch / "pairs" / name], 16)

    # Most tests wait for processes to start, so they share the device. That can fail one that times it.
    pytest = ["-m", "pytest", "-m", "gpu", "tests/gpu", "-q", "--tb=short", "-o", f"cache_dir={scratch / 'pytest'}"]
    workers = max(1, min(8, (os.cpu_count() or 1) // 2))
    yield Part("tests", [*pytest, "-n", workers, "--dist=loadscope", f"--basetemp={scratch / 'tests'}"], 150)
    alone = [*pytest, "-n", 1, "--last-failed", f"--basetemp={scratch / 'tests-alone'}"]
    yield Part("tests-alone", alone, 50, repeats="tests")

    yield Part("cost/lasting", ["benchmarks/lasting_cost.py"], 100)
    monitor_rounds, window_steps = (2, 3) if device == "cpu" else (16, 40)
    yield Part("cost/monitor", ["benchmarks/monitor_cost.py", device, 10_000, monitor_rounds], 55)
    yield Part("cost/window", ["benchmarks/window_cost.py", device, window_steps, 1], 45)

    samples = SAMPLES if device == "cpu" else (*SAMPLES[:2], *DEVICE_SAMPLES[:2], *SAMPLES[2:], *DEVICE_SAMPLES[2:])
    for name in samples:
        yield Part(f"samples/{name}", ["-m", "benchmarks.gpu.samples", name, device, scratch / "samples" / name])
