"""Memory on a real device: `pytest -m gpu`."""

import json
import sys

import pytest
import torch
from support import JOBS, execute
from support.memory import MIB, check, memory_of, sizes

from stepscope import MemoryBackend, Profiler

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA or ROCm device")]

HEALTHY = ("healthy", "zero_first", "first_steps", "growing_batches", "bounded", "other_thread", "snapshot")
LEAKS = ("leak", "leak_snapshot")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "memory"
    result = execute(sys.executable, JOBS / "memory.py", folder, *HEALTHY, *LEAKS)
    assert result.returncode == 0, result.stderr
    return {case: (*memory_of(folder / case), real) for case, real in json.loads(result.stdout).items()}


@pytest.mark.parametrize("case", [*HEALTHY, *LEAKS])
def test_sizes_and_leaks(runs, case):
    report, memory, real = runs[case]
    most = sizes(memory, "most_bytes")
    assert (memory["device"], memory["basis"], check(report, "memory_leak")["unavailable"]) == ("0", "allocator", None)
    for name in ("parameters", "gradients", "optimizer"):
        assert most[name] == pytest.approx(real[name], rel=0.02), name
    assert sum(sizes(memory).values()) == memory["peak_bytes"]
    found = [each["cost_bytes"] for each in report["findings"] if each["cost_bytes"]]
    assert found == pytest.approx([300_000] * (case in LEAKS), rel=0.02)


def test_a_snapshot_has_its_steps_and_the_line_of_its_leak(runs):
    report, memory, _ = runs["leak_snapshot"]
    assert [(each["step"], each["growth_bytes"]) for each in memory["steps"]] == [(n, 300_000) for n in (10, 11, 12)]
    assert report["findings"][0]["where"].startswith("hoard (")


@pytest.mark.parametrize("keep_history", [False, True])
def test_a_dump_gives_its_cause_with_or_without_history(tmp_path, keep_history):
    held = torch.nn.Parameter(torch.empty(64 * MIB, device="cuda"))
    backend = MemoryBackend(keep_history=keep_history)
    with pytest.raises(torch.cuda.OutOfMemoryError), Profiler(tmp_path, None, backend=backend):
        torch.empty(1 << 42, dtype=torch.uint8, device="cuda")
    _, memory = memory_of(tmp_path)
    refusal = memory["out_of_memory"]
    assert (refusal["cause"], refusal["requested_bytes"], refusal["count"]) == ("size", 1 << 42, 1)
    assert refusal["allocated_bytes"] == torch.cuda.memory_allocated() and sizes(memory)["parameters"] >= held.nbytes
