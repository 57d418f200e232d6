"""Faults planted on a real device, against what taking them out returns: `pytest -m gpu`."""

import time

import pytest
import torch
from support import report_of
from support.device import device_kinds, only

import stepscope

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA or ROCm device")]


def pace_ms(body):
    for count in (5, 20):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            body()
        torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1000 / count


def profiled(folder, body):
    with stepscope.Profiler(folder, "6:12") as profiler:
        for _ in range(13):
            body()
            profiler.step()
    torch.cuda.synchronize()
    return report_of(folder)


@pytest.fixture(scope="module")
def multiply():
    """Keeps the device busy for about so many milliseconds."""
    matrix = torch.randn(4096, 4096, device="cuda", dtype=torch.float16)
    each_ms = pace_ms(lambda: matrix @ matrix)

    def run(ms):
        for _ in range(max(round(ms / each_ms), 1)):
            torch.mm(matrix, matrix)

    return run


def test_a_busy_device_has_no_finding_though_the_host_waits(tmp_path, multiply):
    report = profiled(tmp_path, lambda: (multiply(40), torch.cuda.synchronize()))
    path = report["ranks"][0]["critical_path"]
    assert device_kinds(report) == [] and path["kinds_ms"]["compute"] > 0.9 * path["total_ms"]


def test_reading_a_value_after_each_layer_is_host_sync(tmp_path, multiply):
    value = torch.ones(1, device="cuda")

    def step(reads):
        for _ in range(10):
            multiply(4)
            if reads:
                value.item()
            until = time.perf_counter() + 0.002
            while time.perf_counter() < until:
                pass

    finding = only(profiled(tmp_path, lambda: step(True)), "host_sync")
    assert finding["where"].startswith("aten::item")
    assert finding["cost_ms"] == pytest.approx(pace_ms(lambda: step(True)) - pace_ms(lambda: step(False)), rel=0.2)


def test_a_blocking_upload_of_pageable_memory_is_slow_copy(tmp_path, multiply):
    pageable = torch.ones(32 << 20)
    pinned, side, target = pageable.pin_memory(), torch.cuda.Stream(), pageable.cuda()

    def faulty():
        target.copy_(pageable)
        multiply(40)

    def mended():
        with torch.cuda.stream(side):
            target.copy_(pinned, non_blocking=True)
        multiply(40)
        torch.cuda.synchronize()

    report = profiled(tmp_path / "faulty", faulty)
    finding = only(report, "slow_copy")
    assert device_kinds(report) == ["slow_copy"] and finding["where"].startswith("aten::copy_")
    assert finding["cost_ms"] == pytest.approx(pace_ms(faulty) - pace_ms(mended), rel=0.25)
    assert device_kinds(profiled(tmp_path / "mended", mended)) == []


def test_tiny_kernels_are_launch_bound_and_their_graph_is_not(tmp_path):
    values = torch.ones(1, 64, device="cuda")
    layers = torch.nn.Sequential(*(torch.nn.LayerNorm(64) for _ in range(1000))).cuda().requires_grad_(False)
    eager_ms, graph = pace_ms(lambda: layers(values)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        layers(values)

    report = profiled(tmp_path / "eager", lambda: layers(values))
    assert device_kinds(report) == ["launch_bound"] and report["ranks"][0]["launches"]["idle_share"] > 0.5
    # What recording adds to the host is only estimated.
    assert 0.5 < only(report, "launch_bound")["cost_ms"] / (eager_ms - pace_ms(graph.replay)) < 2.5
    assert "launch_bound" not in device_kinds(
        profiled(tmp_path / "graph", lambda: (graph.replay(), values.sum().item()))
    )
