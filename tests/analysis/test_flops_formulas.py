"""Formulas for operators that need other hardware, and the table of peaks."""

import itertools
import json

import pytest
from support import backward, op, step, write
from support.flops import BF16, call

import stepscope
from stepscope.analysis.flops.attention import Mask, _twice_pairs
from stepscope.analysis.flops.calls import Call, parse_inputs
from stepscope.analysis.flops.catalogue import entry_of
from stepscope.analysis.flops.peaks import _rows, find_peak, known_devices
from stepscope.analysis.flops.tree import evaluate

Q, LONG, QT, KT = [2, 4, 16, 8], [2, 4, 64, 8], [2, 16, 4, 8], [2, 16, 2, 8]
LT, PACKED, OFFSETS = [2, 64, 4, 8], [32, 4, 8], ("int", [5])
SDPA = "aten::_scaled_dot_product_"


def work(name, *inputs, dtype=BF16):
    """A list is a tensor's shape, a tuple is its type and shape, and a string is a scalar."""
    shapes = [each if isinstance(each, list) else each[1] if isinstance(each, tuple) else [] for each in inputs]
    types = [dtype if isinstance(each, list) else each[0] if isinstance(each, tuple) else "" for each in inputs]
    values = [each if isinstance(each, str) else "" for each in inputs]
    parsed = parse_inputs(json.dumps(shapes), json.dumps(types), None, json.dumps(values))
    return evaluate(entry_of(name).formula, Call(name, parsed))


@pytest.mark.parametrize(
    ("name", "inputs", "flops"),
    [
        (f"{SDPA}flash_attention", (Q, Q, Q, "0.", "False", "False"), 65536),
        (f"{SDPA}flash_attention", (Q, LONG, LONG, "0.", "True", "False"), 229376),
        (f"{SDPA}efficient_attention", (Q, Q, Q, "", "True", "0.1", "False"), 65536),
        (f"{SDPA}cudnn_attention", (Q, Q, Q, "", "False", "0.", "True", "False"), 32768),
        (f"{SDPA}flash_attention_backward", (Q, Q, Q, Q, Q, [2, 4, 16], "", "", "16", "16", "0.", "True"), 81920),
        (f"{SDPA}efficient_attention_backward", (Q, Q, Q, Q, "", Q, "", "0.", "[True, True]", "False"), 163840),
        (f"{SDPA}flash_attention", (Q, Q, [2, 4, 16, 24], "0.", "False"), 131072),
        (f"{SDPA}efficient_attention", (Q, LONG, LONG, "", "True", "0.", "True"), 32768),
        (f"{SDPA}flash_attention_for_cpu", (LONG, Q, Q, "0.", "True"), 229376),
        ("aten::_efficient_attention_forward", (QT, LT, LT, "", "", "", "", "", "0.", "1", "True"), 32768),
        ("aten::_efficient_attention_forward", (QT, LT, LT, "", "", "", "", "", "0.", "2", "True"), 229376),
        ("flash_attn_3::fwd", (QT, KT, KT, *[""] * 21, "True", "-1", "-1", "0", "0.", "True"), 32768),
        ("flash_attn_3::fwd", (QT, KT, KT, *[""] * 8, ("int", [2]), *[""] * 12, "True", "-1", "-1"), None),
        ("flash_attn_3::bwd", (QT, QT, KT, KT, QT, *[""] * 10, "0.3", "False", "-1", "-1", "0.", "False"), 163840),
        ("aiter::fmha_v3_fwd", (QT, KT, KT, "0.", "0.3", "True", "-1", "-1", "True", "False"), 32768),
        ("aiter::mha_bwd", (QT, QT, KT, KT, QT, [2, 4, 16], "0.", "0.3", "True", "-1", "-1", "False"), 81920),
        ("aten::_efficient_attention_forward", (QT, QT, QT, "", "", "", "", "", "0.", "1", "True"), 32768),
        ("xformers_flash::flash_fwd", (QT, KT, KT, "", "", "", "16", "16", "0.", "0.3", "True", "-1", "-1"), 32768),
        ("xformers_flash::flash_bwd", ("False", QT, QT, QT, QT, QT, "16", "0.", "0.3", "False", "-1", "-1"), 163840),
        ("xformers::efficient_attention_forward_cutlass", (QT, QT, QT, "", "0.", "True", "0"), 65536),
        ("xformers::efficient_attention_backward_cutlass", (QT, QT, QT, QT, "16", "0.", "7", "9", "0"), 163840),
        ("flash_attn::_flash_attn_forward", (QT, KT, KT, "0.", "0.3", "True", "3", "0"), 8 * 58 * 32),
        ("aten::_efficient_attention_forward", (QT, QT, QT, "", ("int", [5]), ("int", [5]), "0.", "0"), None),
        ("aten::_flash_attention_forward", ([32, 4, 8], [32, 4, 8], [32, 4, 8], "0.", "True"), None),
        ("aten::_grouped_mm", ([64, 16], [4, 16, 32], ("int", [4])), 2 * 64 * 16 * 32),
        ("aten::_grouped_mm", ([4, 8, 16], [4, 16, 32]), 2 * 4 * 8 * 16 * 32),
        ("mkldnn::_linear_pointwise", ([2, 3, 16], [2, 3, 8], [8, 16], [8]), 2 * 6 * 16 * 8),
        ("aten::cudnn_convolution", ([1, 3, 9, 9], [4, 3, 3, 3], "[1, 1]", "[2, 2]", "[1, 1]", "1"), 2 * 100 * 27),
        ("aten::convolution", ([1, 3, 9, 9], [4, 3, 3, 3], "", "", "", ""), None),
        ("aten::mm", ([4, 5], [6, 7]), 0),
        ("aten::mm", ([2**40, 2**40], [2**40, 2]), None),
        ("triton_tem_fused_addmm_relu_t_3", ([48], [2, 32, 16], [48, 16], [2, 32, 48]), 2 * 64 * 16 * 48),
        ("triton_tem_fused_bmm_0", ([3, 8, 16], [3, 16, 32], [3, 8, 32]), 2 * 3 * 8 * 16 * 32),
        ("triton_tem_fused_mm_1", ([64, 16], [48, 16], [64, 7]), None),
        ("triton_tem_fused_flex_attention_0", (Q, Q, Q, Q), None),
    ],
)
def test_flops(name, inputs, flops):
    found = work(name, *inputs)
    assert (found and found.flops) == flops


@pytest.mark.parametrize(
    ("name", "inputs", "least", "most"),
    [
        # Four sequences share 32 tokens: 8 each at the least, and 20 + 12 at the most. A score is 4 * 32 FLOPs.
        (
            "flash_attn::_flash_attn_varlen_forward",
            (PACKED, PACKED, PACKED, OFFSETS, OFFSETS, "20", "20", "0.", "0.3", "False", "-1", "-1"),
            4 * 8**2 * 128,
            (20**2 + 12**2) * 128,
        ),
        (
            "aiter::fmha_v3_varlen_bwd",
            (*[PACKED] * 5, [4, 32], OFFSETS, OFFSETS, "8", "8", "0.", "0.3", "False", "True", "-1", "-1"),
            4 * 8**2 * 64 * 5 // 2,
            4 * 8**2 * 64 * 5 // 2,
        ),
        (
            "aten::_efficient_attention_forward",
            (*[[1, *PACKED]] * 3, "", OFFSETS, OFFSETS, "", "", "0.", "1", "True"),
            4 * 8**2 * 64,
            32**2 * 64,
        ),
        (f"{SDPA}flash_attention", (Q, Q, Q, "", ""), 32768, 65536),
        ("FusedAttnFunc", ("True", "16", "16", ("int", [3]), ("int", [3]), *[[16, 2, 4, 8]] * 3, "0.3"), 32768, 65536),
        ("FusedAttnFunc", ("True", "16", "16", ("int", [3]), ("int", [3]), QT, KT, KT, "0.3"), 32768, 65536),
        ("FusedAttnFunc", ("True", "8", "8", OFFSETS, OFFSETS, PACKED, PACKED, PACKED), 4 * 8**2 * 64, 4 * 8**2 * 128),
        (
            "triton_tem_fused_flex_attention_0",
            (*[[1, 2, 512, 8]] * 3, ("float", [1, 2, 512]), ("int", [1, 1, 4]), ("int", [1, 1, 4, 4]), [1, 2, 512, 8]),
            sum(min(query + 1, 64) for query in range(512)) * 64,
            512**2 * 64,
        ),
        (
            "triton_tem_fused_zeros_1",
            (*[[1, 2, 512, 8]] * 3, ("float", [1, 2, 512]), ("int", [1, 1, 1, 1]), *[[1, 2, 512, 8]] * 4),
            512**2 * 160,
            512**2 * 160,
        ),
    ],
)
def test_attention_without_its_mask_or_lengths_has_bounds(name, inputs, least, most):
    found = work(name, *inputs)
    assert (found.flops, found.flops + found.unsure) == (least, most)


def test_a_window_counts_the_scores_inside_it():
    for queries, keys, left, right, first in itertools.product((1, 4, 7), (4, 7), (0, 2, 5), (None, 0, 1), (0, 1)):
        offsets = [key - query - (0 if first else keys - queries) for query in range(queries) for key in range(keys)]
        inside = sum(offset >= -left and (right is None or offset <= right) for offset in offsets)
        if left < (queries if first else keys) - 1:  # a whole triangle counts as half its square
            assert _twice_pairs(queries, keys, Mask(False, first, left, right)) == 2 * inside


@pytest.mark.parametrize(
    ("name", "inputs", "moved"),
    [
        ("aten::add", ([8, 16], [16], "1"), 2 * (128 + 16 + 128)),
        ("aten::mul_", ([8, 16], ("float", [8, 16])), 128 * (2 + 4 + 2)),
        ("aten::gt", ([8, 16], "0"), 128 * 3),
        ("aten::native_layer_norm", ([8, 16], "[16]", [16], [16], "1e-05"), 2 * (128 + 32 + 128)),
        ("aten::copy_", ([8, 16], ("float", [8, 16]), "False"), 128 * 6),
        ("triton_poi_fused_addmm_relu_0", ([8, 16], [16], "128"), 2 * 144),
    ],
)
def test_bytes(name, inputs, moved):
    assert (work(name, *inputs).flops, work(name, *inputs).bytes) == (None, moved)


def test_matrix_work_is_told_by_whole_words():
    matrix = [
        "mylib::attn",
        "aten::_cudnn_rnn",
        "flash_attn::_flash_attn_varlen_forward",
        "FusedLinearCE",
        "te_gemm_ts",
    ]
    others = ["record_param_comms", "aten::flatten", "aten::upsample_bilinear2d", "fbgemm::offsets_range", "convert"]
    assert [bool(entry_of(name).level) for name in matrix + others] == [True] * 5 + [False] * 5


def test_a_convolution_without_scalars_is_recovered_from_its_backward(tmp_path):
    images, weight, output, unseen = [2, 3, 8, 8], [4, 3, 3, 3], [2, 4, 4, 4], [2, 4, 9, 9]
    events = [
        step(1, 0, 100),
        call("aten::convolution", 0, 10, [images, weight, None]),
        call("aten::convolution", 10, 10, [unseen, [4, 4, 3, 3], None]),
        backward("ConvolutionBackward0", 20, 30, 1),
        call("aten::convolution_backward", 21, 20, [output, images, weight, None]),
        call("torch::autograd::AccumulateGrad", 60, 5, [weight]),
    ]
    flops = stepscope.load(write(tmp_path / "t.json", events)).report().flops
    assert (flops.executed, flops.coverage) == (2 * (2 * 128 * 27), 0.75)


def test_local_shapes_count_under_a_tensor_subclass_and_nothing_while_compiling(tmp_path):
    events = [
        step(1, 0, 100),
        call("aten::mm", 0, 30, [[8, 16], [16, 64]], BF16),
        op("PythonSubclass", 1, 28),
        call("aten::_scaled_mm", 5, 20, [[8, 16], [16, 32]], "c10::Float8_e4m3fn"),
        op("compile_fx (dynamo_timed)", 40, 50),
        call("aten::mm", 45, 30, [[8, 16], [16, 64]]),
    ]
    flops = stepscope.load(write(tmp_path / "t.json", events)).report().flops
    assert (flops.executed, list(flops.by_dtype), flops.coverage) == (8192, ["fp8"], 1)


def test_no_input_breaks_a_formula(tmp_path):
    names = [
        "aten::" + name for name in ("mm", "addmm", "linear", "_grouped_mm", "convolution", "conv2d", "add", "sum")
    ]
    names += ["aten::convolution_backward", f"{SDPA}flash_attention", "triton_tem_fused_bmm_0", "inductor::_mm_plus_mm"]
    shapes = [[], [0], [3], [0, 0], [3, 3], [1, 0, 3], [2, 2, 2], [0, 0, 0, 0], [2, 2, 2, 2], [[1]], [-1, 2]]
    scalars = [(), ("0.", "True"), ("", "[0]", "[x]", "[]", "False", "[1.5]", "0"), ("", *["[1]"] * 3, "True", "[0]")]
    for name, first, second, rest in itertools.product(names, shapes, shapes, scalars):
        found = work(name, first, second, second, *rest)
        assert found is None or min(found.flops or 0, found.bytes or 0) >= 0
    odd = op("aten::mm", 0, 5, args={"Input Dims": {"a": 1}, "Input type": 3, "Concrete Inputs": [[{}]]})
    assert stepscope.load(write(tmp_path / "t.json", [odd])).report().flops is None


@pytest.mark.parametrize(
    ("name", "bf16"),
    [
        *[("NVIDIA H20", 148), ("NVIDIA H200", 989), ("NVIDIA B200", 2250), ("NVIDIA GB200", 2500)],
        *[("NVIDIA A10", 125), ("NVIDIA A100-SXM4-40GB", 312), ("NVIDIA L4", 121), ("NVIDIA L40S", 362)],
        *[("NVIDIA H100 80GB HBM3", 989.4), ("NVIDIA H100 PCIe", 756), ("NVIDIA H100 NVL", 835.5)],
        *[("AMD Instinct MI250X/MI250", 191.5), ("Ascend910B3", 294.9), ("NVIDIA GeForce RTX 4090", 165.2)],
        *[("NVIDIA A10G", 70), ("NVIDIA L40", 181), ("NVIDIA H200 NVL", 835), ("NVIDIA GH200 480GB", 989)],
        *[("NVIDIA A800-SXM4-80GB", 312), ("NVIDIA A800 80GB PCIe", 312), ("NVIDIA GH200 144G HBM3e", 989)],
        *[("NVIDIA B300 SXM6 AC", 2250), ("NVIDIA GB300", 2500), ("NVIDIA A40", 149.7), ("NVIDIA RTX A6000", 154.8)],
        *[("NVIDIA GeForce RTX 3060", 25.6), ("NVIDIA GeForce RTX 5090", 209.5), ("AMD Instinct MI210", 181)],
        *[("AMD Instinct MI300X VF", 1307.4), ("AMD Instinct MI350X", 2309.6)],
        *[("Ascend910B2C", 353.9), ("Ascend910_9382", 354)],
        *[(f"NVIDIA {name}", None) for name in ("H800 PCIe", "H100", "A1000", "RTX A4000", "GeForce RTX 3060 Ti")],
        *[(f"NVIDIA GeForce RTX {name}", None) for name in ("4090 D", "3090 Ti", "4090 Laptop GPU")],
        *[("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None), ("AMD Instinct MI300A", None), ("", None)],
    ],
)
def test_a_name_must_match_as_a_whole(name, bf16):
    peak = find_peak(name)
    assert (peak and peak.of("bf16")) == bf16


def test_every_peak_has_a_source_and_answers_to_its_name():
    assert all(row["source"] and None not in row for row in _rows())
    assert [find_peak(name).device for name in known_devices()] == known_devices()
