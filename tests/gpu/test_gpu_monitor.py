"""The step log on a real device: `pytest -m gpu`."""

import sys
import time

import pytest
import torch
from support import execute
from support.monitor import log_of

from stepscope import Profiler
from stepscope.runfolder.steplog import UNKNOWN

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA or ROCm device")]

ON_THE_HOST = """
import sys, torch, stepscope
with stepscope.Profiler(sys.argv[1], None) as profiler:
    profiler.step()
    awake = torch.cuda.is_initialized()
    torch.cuda.init()
    profiler.step()
print(awake, torch._C._cuda_hasPrimaryContext(0))
"""


def test_device_time_matches_events_and_the_host_runs_ahead(tmp_path):
    matrix = torch.ones(8192, 8192, device="cuda")
    began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    matrix @ matrix, torch.cuda.synchronize()
    with Profiler(tmp_path, None) as profiler:
        began.record()
        for _ in range(20):
            matrix @ matrix, matrix @ matrix
            profiler.step()
        ended.record()
        assert not ended.query()
        torch.cuda.synchronize()
    rows = log_of(tmp_path).rows()
    assert sum(row.device_ns for row in rows) / 1e6 == pytest.approx(began.elapsed_time(ended), rel=0.05)
    assert sum(row.duration_ns for row in rows) < sum(row.device_ns for row in rows) / 2


def test_device_memory_is_the_allocators(tmp_path):
    kept, expected = [torch.ones(1, device="cuda")], []
    with Profiler(tmp_path, None) as profiler:
        for _ in range(3):
            kept.append(torch.ones(2**20, device="cuda")), time.sleep(0.11)
            expected.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
            profiler.step()
    assert [(row.device_bytes, row.reserved_bytes) for row in log_of(tmp_path).rows()] == expected


def test_a_step_that_ends_inside_a_graphs_capture_does_not_spoil_it(tmp_path):
    graph, total = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
    with Profiler(tmp_path, None) as profiler:
        profiler.step()
        with torch.cuda.graph(graph):
            total += 1
            profiler.step(), profiler.metrics(), time.sleep(0.6)
        for _ in range(3):
            graph.replay(), profiler.step()
        assert total.item() == 3
    assert [row.device_ns == UNKNOWN for row in log_of(tmp_path).rows()] == [False, True, True, False, False]


def test_a_job_on_the_host_gets_no_context(tmp_path):
    assert execute(sys.executable, "-c", ON_THE_HOST, tmp_path).stdout == "False False\n"
