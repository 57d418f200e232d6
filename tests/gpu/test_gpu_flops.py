"""FLOPs on a real device: `pytest -m gpu`."""

import pytest
import torch
from support.flops import convolutional, transformer
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import stepscope

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA or ROCm device")]
STEPS = 2


def report(folder, work):
    with stepscope.Profiler(folder, schedule=(2, 2 + STEPS)) as profiler:
        for _ in range(2 + STEPS):
            work()
            torch.cuda.synchronize()
            profiler.step()
    return stepscope.load(folder).report()


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda", dtype=dtype, requires_grad=True)


@pytest.mark.parametrize("reentrant", [None, True, False])
@pytest.mark.parametrize("build", [transformer, convolutional])
def test_counts_are_exact(tmp_path, build, reentrant):
    model, batch, expected, recomputed = build(reentrant)
    model, batch = model.cuda(), batch.cuda()

    def work():
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(batch).float().sum()
        loss.backward()

    flops = report(tmp_path, work).flops
    assert (flops.model, flops.executed, flops.coverage) == (STEPS * expected, STEPS * (expected + recomputed), 1)
    assert list(flops.by_dtype) == ["bf16"]


@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_each_form_of_attention(tmp_path, backend):
    inputs = [normal(4, 16, 2048, 64) for _ in range(3)]

    def work():
        with sdpa_kernel(getattr(SDPBackend, backend)):
            scaled_dot_product_attention(*inputs, is_causal=True).sum().backward()

    flops = report(tmp_path, work).flops
    assert (flops.executed, flops.coverage) == (STEPS * 4 * 16 * 2048**2 * 128 * 7 // 2, 1)


def test_eight_bit_products(tmp_path):
    if torch.version.hip or torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("e4m3 products need an NVIDIA device of compute capability 8.9")
    whole, one = torch.ones(4096, 4096, device="cuda", dtype=torch.int8), torch.ones((), device="cuda")
    eighth = whole.to(torch.float8_e4m3fn)

    def work():
        torch._int_mm(whole, whole.t())
        torch._scaled_mm(eighth, eighth.t(), one, one, out_dtype=torch.bfloat16)

    flops = report(tmp_path, work).flops
    assert {dtype: row.executed for dtype, row in flops.by_dtype.items()} == dict.fromkeys(
        ["int8", "fp8"], STEPS * 2 * 4096**3
    )


def test_a_replayed_graph_is_not_counted(tmp_path):
    matrix, graph = normal(4096, 4096).detach(), torch.cuda.CUDAGraph()
    matrix @ matrix
    with torch.cuda.graph(graph):
        for _ in range(3):
            matrix @ matrix
    flops = report(tmp_path, lambda: (graph.replay(), matrix @ matrix)).flops
    assert (flops.coverage, flops.mfu) == (pytest.approx(0.25, abs=0.05), None)


@pytest.mark.parametrize("cause", ["fp32", "unaligned"])
def test_the_fix_returns_what_the_finding_says(tmp_path, monkeypatch, cause):
    def run(name, width):
        dtype = torch.float32 if cause == "fp32" else torch.bfloat16
        x, weight = normal(8192, 2048, dtype=dtype), normal(width, 2048, dtype=dtype)
        gradient = torch.ones(8192, width, device="cuda", dtype=dtype)
        return report(tmp_path / name, lambda: torch.autograd.grad(x @ weight.t(), [x, weight], gradient))

    before = run("before", 16384 if cause == "fp32" else 50257)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    after = run("after", 16384 if cause == "fp32" else 50304)

    (finding,) = before.findings
    assert (finding.kind, after.findings) == ("inefficient_op", [])
    assert finding.cost_ms == pytest.approx(before.step_time.mean_ms - after.step_time.mean_ms, rel=0.3)
    assert list(after.flops.by_dtype) == ["tf32" if cause == "fp32" else "bf16"]
    if {"unknown_device", "unknown_peak"}.isdisjoint(notice.kind for notice in after.warnings):
        assert 0.3 < after.flops.mfu < 1
    else:
        assert after.flops.mfu is None
