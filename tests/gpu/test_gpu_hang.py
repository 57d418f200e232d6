"""The watchdog with NCCL's recorder, on one device."""

import sys

import pytest
import torch
from support import execute, report_of

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA or ROCm device")]

JOB = """
import sys, time, torch, stepscope
import torch.distributed as dist
dist.init_process_group("nccl", f"file://{sys.argv[1]}/store", world_size=1, rank=0)
tensor = torch.ones(4, device="cuda")
dist.all_reduce(tensor)
torch.cuda._sleep(1)
with stepscope.Profiler(sys.argv[1], schedule="900:901", monitor={"hang_seconds": 2}):
    for step in range(10):
        time.sleep(0.02)
        if step == 5:
            torch.cuda._sleep(15 * 10**9)
        dist.all_reduce(tensor)
        torch.cuda.synchronize()
        stepscope.step()
dist.destroy_process_group()
"""


def test_a_collective_behind_a_long_kernel_is_a_stall(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    result = execute(sys.executable, tmp_path / "job.py", tmp_path, env={"NCCL_SOCKET_IFNAME": "lo"})
    assert result.returncode == 0, result.stderr
    (hang,) = report_of(tmp_path)["hangs"]
    assert (hang["outcome"], hang["step"]) == ("recovered", 5)
    assert (hang["waits"][0]["collective"], hang["waits"][0]["number"]) == ("nccl:all_reduce", 7)
    assert "job.py(14)" in hang["standings"][0]["where"]
