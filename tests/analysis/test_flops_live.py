"""Counts on real torch, against arithmetic and against torch's own counter."""

import functools

import pytest
import torch
from support.flops import convolutional, transformer
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import stepscope

pytestmark = pytest.mark.heavy

STEPS = 2


def record(folder, work, model=None, **options):
    with stepscope.Profiler(
        folder, schedule=(1, 1 + STEPS), model=model, backend=stepscope.TorchBackend(**options)
    ) as profiler:
        for _ in range(1 + STEPS):
            work()
            profiler.step()
    return stepscope.load(folder)


def ones(*shape):
    return torch.ones(shape, requires_grad=True)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("reentrant", [None, True, False])
@pytest.mark.parametrize("build", [transformer, convolutional])
def test_counts_are_exact(tmp_path, build, reentrant, autocast):
    model, batch, expected, recomputed = build(reentrant)

    def work():
        with torch.autocast("cpu", enabled=autocast):
            loss = model(batch).float().sum()
        loss.backward()

    summary = record(tmp_path, work, model if autocast else None).summary(peak_tflops=10)
    flops = summary.flops
    assert (flops.model, flops.executed, flops.coverage) == (STEPS * expected, STEPS * (expected + recomputed), 1)
    assert list(flops.by_dtype) == ["bf16" if autocast else "fp32"]
    assert sum(row["flops"] or 0 for row in summary.operators) == flops.executed
    assert flops.hfu / flops.mfu == pytest.approx(flops.executed / flops.model)
    assert flops.mfu + sum(flops.lost.values()) == pytest.approx(1) and min(flops.lost.values()) >= 0
    assert (flops.lost["recomputation"] > 0) == (reentrant is not None)


def test_all_sorts_of_products_and_convolutions_match_torchs_counter(tmp_path):
    layers = [
        (nn.Conv1d(4, 6, 3, padding="same"), ones(2, 4, 9)),
        (nn.Conv1d(4, 6, 4, stride=3), ones(4, 20)),
        (nn.Conv3d(2, 4, (1, 2, 3), stride=(1, 2, 1)), ones(1, 2, 4, 6, 8)),
        (nn.ConvTranspose1d(4, 2, 3, stride=2, output_padding=1), ones(2, 4, 5)),
        (nn.ConvTranspose3d(2, 3, 2, stride=2), ones(1, 2, 3, 3, 3)),
        (nn.Conv2d(3, 4, 3).requires_grad_(False), ones(2, 3, 8, 8)),
        (nn.Conv2d(3, 4, 3, dilation=2).double(), ones(2, 3, 8, 8).double().detach()),
        (nn.GRU(8, 8), ones(3, 2, 8)),
    ]

    def work():
        outputs = [layer(x) for layer, x in layers]
        outputs += [torch.einsum("bij,bjk->bik", ones(3, 4, 5), ones(3, 5, 6)), ones(2, 1, 4, 5) @ ones(3, 5, 6)]
        outputs += [torch.baddbmm(ones(1), ones(2, 30, 40).mT, ones(2, 30, 50)), ones(7, 3, 4) @ ones(4, 9)]
        with sdpa_kernel(SDPBackend.MATH):
            outputs.append(functional.scaled_dot_product_attention(*[ones(1, 2, 8, 4)] * 3, is_causal=True))
        sum((each[0] if isinstance(each, tuple) else each).sum() for each in outputs).backward()

    with FlopCounterMode(display=False) as counter:
        work()
    flops = record(tmp_path, work).report().flops
    assert (flops.executed, flops.model, flops.coverage) == (*[STEPS * counter.get_total_flops()] * 2, 1)


def test_products_that_torchs_counter_lacks(tmp_path):
    def work():
        small, one = torch.ones(32, 32, dtype=torch.int8), torch.tensor(1.0)
        torch._int_mm(small, small)
        eighth = torch.ones(16, 32).to(torch.float8_e4m3fn)
        torch._scaled_mm(eighth, eighth.t(), one, one, out_dtype=torch.bfloat16)
        torch.ones(5, 7) @ torch.ones(7)
        torch.ones(7) @ torch.ones(7)
        torch.addbmm(one, torch.ones(3, 4, 5), torch.ones(3, 5, 6))
        torch._addmm_activation(torch.ones(6), torch.ones(4, 5), torch.ones(5, 6))

    flops = record(tmp_path, work).report().flops
    expected = {"int8": 2 * 32**3, "fp8": 2 * 16 * 32 * 16, "fp32": 70 + 14 + 720 + 240}
    assert {dtype: row.executed // STEPS for dtype, row in flops.by_dtype.items()} == expected


@pytest.mark.parametrize("how", ["selective", "create_graph", "function_in_backward", "compiled"])
def test_only_what_runs_again_is_recomputation(tmp_path, how):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(context, a, b):
            context.save_for_backward(a, b)
            return a @ b

        @staticmethod
        def backward(context, gradient):
            a, b = context.saved_tensors
            return Product.apply(gradient, b.t()), Product.apply(a.t(), gradient)

    x, weight = ones(32, 32), ones(32, 32)

    def forward(x):
        return (Product.apply(x, weight) if how == "function_in_backward" else x @ weight).sin()

    keeping = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    run = {
        "selective": functools.partial(checkpoint, forward, use_reentrant=False, context_fn=keeping),
        "compiled": torch.compile(forward, backend="aot_eager") if how == "compiled" else None,
    }.get(how, forward)

    def work():
        torch.autograd.grad(run(x).sum(), [x, weight], create_graph=how == "create_graph")

    flops = record(tmp_path, work).report().flops
    assert flops.executed == flops.model == STEPS * 3 * 2 * 32**3
    assert any("compiled graph" in note for note in flops.notes) == (how == "compiled")


def test_recomputation_inside_a_compiled_graph(tmp_path):
    model, batch, expected, recomputed = transformer(False)
    compiled = torch.compile(model, backend="aot_eager")
    flops = record(tmp_path, lambda: compiled(batch).sum().backward()).report().flops
    assert (flops.model, flops.coverage) == (STEPS * expected, 1) and flops.executed >= STEPS * (expected + recomputed)


def test_work_without_a_formula_lowers_the_coverage(tmp_path):
    lstm, sparse = nn.LSTM(64, 64), torch.eye(64).to_sparse()

    def work():
        lstm(torch.ones(50, 8, 64))
        sparse @ torch.ones(64, 64)
        torch.ones(4, 4) @ torch.ones(4, 4)

    report = record(tmp_path, work).report(peak_tflops=1)
    assert (report.flops.executed, report.flops.lower_bound, report.flops.mfu) == (STEPS * 128, True, None)
    assert "aten::mkldnn_rnn_layer" in report.flops.uncounted_ms and "at least" in report.to_text().lower()
    assert "uncounted_flops" in [warning.kind for warning in report.warnings]


def test_a_cpu_gets_a_rate_and_then_an_mfu_on_request(tmp_path):
    model, batch, expected, _ = transformer(None)
    run = record(tmp_path, lambda: model(batch).sum().backward())
    report, measured = run.report(), run.report(peak_tflops="measure").flops
    assert (report.flops.mfu, report.flops.tflop_per_step, report.warnings) == (None, expected / 1e12, [])
    assert report.flops.tflops_per_s == pytest.approx(expected / report.step_time.mean_ms / 1e9)
    assert "--peak-tflops" in report.to_text()
    assert 0 < measured.mfu < 1 and "machine that ran this analysis" in measured.peak_source


def test_without_shapes_the_report_says_how_to_get_them(tmp_path):
    model, batch, _, _ = transformer(None)
    run = record(tmp_path, lambda: model(batch).sum().backward(), shapes=False)
    report = run.report()
    assert (report.flops, report.ranks[0].flops, [each.kind for each in report.warnings]) == (None, None, ["no_shapes"])
    assert "record_shapes=True" in report.to_text() and "TFLOP" not in report.to_text()
    assert {row["flops"] for row in run.summary().operators} == {None}
