"""Custom autograd functions that launch their own products, as TransformerEngine's and Megatron's do."""

import pytest
from support import backward, kernel, launch
from support.flops import BF16, call, gpu_trace, launched

import stepscope

GEMM, FP8 = "nvjet_tst_128x256", "nvjet_qqtst_128x256"
NORM, SPLIT_K = "rmsnorm_fwd_tuned_kernel", "void cublasLt::splitKreduce_kernel<32, 16, float>(int)"
GATHER = "ncclDevKernel_AllGather_RING_LL"
MEGATRON = "LinearWithGradAccumulationAndAsyncCommunication"
X, WEIGHT, Y = [512, 2, 64], [256, 64], [512, 2, 256]
PRODUCT = 2 * 1024 * 256 * 64


def function(name, ts, shapes, kernels, sequence=7, dtype=BF16, values=None):
    is_backward = name.endswith("Backward")
    args = {"Sequence number": sequence, "Fwd thread id": int(is_backward)}
    events = [call(name, ts, 50, shapes, dtype, values, **args)]
    events += [backward(name, ts - 1, 52, sequence)] * is_backward
    for index, each in enumerate(kernels, ts + 20):
        events += [launch(index, index), kernel(each, 10 * ts + 100 * (index - ts - 20), 100, index)]
    return events


def flops_of(tmp_path, events):
    return stepscope.load(gpu_trace(tmp_path / "t.json", events)).report().flops


@pytest.mark.parametrize(
    ("name", "inputs", "gradient", "ahead", "back", "products"),
    [
        ("_Linear", [WEIGHT, X, [0]], Y, [GEMM], [GEMM, GEMM, SPLIT_K], 3),
        ("_Linear", [WEIGHT, X, [0]], Y, [GEMM], [GEMM, SPLIT_K], 2),
        ("_Linear", [WEIGHT, WEIGHT, [64, 256], X], Y, [GEMM], [GEMM, GEMM], 3),
        ("_LayerNormLinear", [X, [64], None, WEIGHT], Y, [NORM, GEMM], [GEMM, GEMM, NORM], 3),
        ("_LayerNormLinear", [[128, 2, 64], [64], None, WEIGHT], Y, [NORM, GATHER, GEMM], [GEMM, GEMM], 3),
        ("_Linear", [WEIGHT, X], [128, 2, 256], [GEMM, GATHER], [GEMM, GEMM], 3),
        ("_LayerNormMLP", [X, [64], None, WEIGHT, None, None, [64, 128]], X, [GEMM] * 2, [GEMM] * 4, 4.5),
        ("_GroupedLinear", [[1024, 64], None, WEIGHT, WEIGHT], [1024, 256], [GEMM] * 2, [GEMM] * 4, 3),
    ],
    ids=["plain", "frozen", "8-bit copies", "norm", "gathers", "scatters", "gated MLP", "grouped"],
)
@pytest.mark.heavy
def test_a_fused_layer_counts_the_products_that_it_launches(tmp_path, name, inputs, gradient, ahead, back, products):
    events = function(name, 100, inputs, ahead) + function(f"{name}Backward", 300, [gradient], back)
    flops = flops_of(tmp_path, events)
    assert (flops.executed, flops.model, flops.coverage) == (products * PRODUCT, products * PRODUCT, 1)
    assert flops.lost["memory_bound"] == pytest.approx(0.01 * (ahead + back).count(NORM))


def test_the_kernels_give_the_dtype(tmp_path):
    flops = flops_of(tmp_path, function("_Linear", 100, [WEIGHT, X], [FP8], dtype="float"))
    assert {dtype: row.executed for dtype, row in flops.by_dtype.items()} == {"fp8": PRODUCT}


def test_rows_that_a_collective_hides_are_not_guessed(tmp_path):
    assert flops_of(tmp_path, function("_LayerNormLinear", 100, [[128, 2, 64], [64], WEIGHT], [GATHER, GEMM])) is None


@pytest.mark.parametrize(("own", "products"), [([GEMM], 3), ([], 2)])
def test_megatrons_layer_adds_only_its_fused_weight_gradient(tmp_path, own, products):
    events = function(MEGATRON, 100, [X, WEIGHT], []) + function(f"{MEGATRON}Backward", 300, [Y], own)
    events += launched(call("aten::mm", 105, 4, [[1024, 64], [64, 256]], BF16), GEMM, 1000, 100)
    events += launched(call("aten::mm", 305, 4, [[1024, 256], [256, 64]], BF16), GEMM, 2900, 100)
    flops = flops_of(tmp_path, events)
    assert (flops.executed, flops.model, flops.coverage) == (products * PRODUCT, products * PRODUCT, 1)


def test_attention_with_an_unrecorded_mask_gives_a_range(tmp_path):
    shapes, types = [None] * 3 + [[3], [3]] + [[4096, 2, 16, 128]] * 3, ["Scalar"] * 3 + ["int"] * 2 + [BF16] * 3
    name, values = "cudnn_generated_fort_native_sdpa_sm90_flash_fprop", [True, 4096, 4096, *[""] * 5]
    events = function("FusedAttnFunc", 100, shapes, [name] * 5, dtype=types, values=values)
    events += function("FusedAttnFuncBackward", 300, [[4096, 2, 2048]], [name] * 10)
    report = stepscope.load(gpu_trace(tmp_path / "t.json", events)).report(peak_tflops=1000)
    flops, dense = report.flops, 4 * 2 * 16 * 4096**2 * 128 * 7 // 2
    assert (flops.executed, flops.executed_at_most, flops.lower_bound) == (dense // 2, dense, True)
    assert (flops.mfu, flops.mfu_at_most) == pytest.approx((dense / 2e13, dense / 1e13))
    assert "MFU 4.8% to 9.6%" in report.to_text() and not report.top_roofline


def test_shapes_without_types_take_the_dtype_of_their_kernels(tmp_path):
    product = call("aten::mm", 10, 4, [[1024, 64], [64, 256]])
    del product["args"]["Input type"]
    flops = flops_of(tmp_path, launched(product, GEMM, 100, 100))
    assert list(flops.by_dtype) == ["bf16"] and flops.mfu == pytest.approx(PRODUCT / 989.4e10)
