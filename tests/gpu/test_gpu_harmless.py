"""On a real device, a job behaves under stepscope as it does alone: `pytest -m gpu`."""

import sys

import pytest
import torch
from support import captures, execute, kinds, report_of
from support.harmless import Behaviours, Frameworks

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA or ROCm device")]


class TestBehaviours(Behaviours):
    device, seeds = "cuda", ("0", "1")
    singles = ("move@9", "move@11", "fork@15", "join_all@13", "warn_in_backward@3", "evaluate@11")
    more_mb = 1000  # CUPTI's own


class TestFrameworks(Frameworks):
    device = "cuda"


CONTEXTS = """
import sys, torch, stepscope
with stepscope.Profiler(sys.argv[1], "1:3") as profiler:
    for _ in range(4):
        torch.ones(8, device=sys.argv[2]).neg()
        profiler.step()
print([index for index in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(index)])
"""


@pytest.mark.parametrize("index", [None, 1])
def test_no_context_is_made_on_a_device_that_the_job_does_not_use(tmp_path, index):
    if (index or 0) >= torch.cuda.device_count():
        pytest.skip("needs two devices")
    result = execute(sys.executable, "-c", CONTEXTS, tmp_path, "cpu" if index is None else f"cuda:{index}")
    assert result.stdout == ("[]\n" if index is None else f"[{index}]\n"), result.stderr


MANY_LAUNCHES = """
import sys, torch, stepscope
x = torch.ones(8, device="cuda")
with stepscope.Profiler(sys.argv[1], "1:") as profiler:
    for _ in range(4):
        for _ in range(60_000):
            x.neg_()
        profiler.step()
"""


@pytest.mark.skipif(not hasattr(torch.autograd, "_is_kineto_stopped"), reason="this torch does not tell")
def test_a_trace_whose_buffers_fill_up_is_cut_short(tmp_path):
    (tmp_path / "kineto.conf").write_text("ACTIVITIES_MAX_GPU_BUFFER_SIZE_MB=1\n")
    execute(sys.executable, "-c", MANY_LAUNCHES, tmp_path / "run", env={"KINETO_CONFIG": str(tmp_path / "kineto.conf")})
    assert captures(tmp_path / "run")[0][0] == "cut_short"
    assert "launch_bound" not in kinds(report_of(tmp_path / "run"), "findings")
