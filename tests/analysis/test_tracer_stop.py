"""A trace whose device tracer stopped early never reads as an idle device. Times are microseconds."""

import gzip
import json

import pytest
from support import kinds, report_of, shared, write
from support.device import steps_of

TRACES, needs_them = shared("traces")
ON_THE_DEVICES_TRACER = ("kernel", "cuda_runtime", "cuda_driver", "gpu_memcpy", "gpu_memset", "gpu_user_annotation")


def stopped(events, share):
    """Launches go with their kernels."""
    launches = sorted((each for each in events if each.get("cat") == "cuda_runtime"), key=lambda each: each["ts"])
    kept = {each["args"]["correlation"] for each in launches[: round(share * len(launches))]}
    return [e for e in events if e.get("cat") not in ON_THE_DEVICES_TRACER or e["args"].get("correlation") in kept]


def busy(line):
    for _ in range(50):
        line.run(200, 190)


@pytest.mark.parametrize(("share", "whole"), [(0.1, []), (0.6, [1, 2]), (0.9, [1, 2, 3])])
@pytest.mark.heavy
def test_only_the_steps_before_the_stop_count(tmp_path, share, whole):
    report = report_of(write(tmp_path / "t.json", stopped(steps_of(busy), share)))
    (rank,) = report["ranks"]
    assert "device_trace_cut_short" in kinds(report) and not report["findings"]
    assert [step["step"] for step in rank["steps"] if step["complete"]] == whole
    assert rank["device_time"]["idle_ms"] < 0.02 * rank["device_time"]["span_ms"]


def test_work_on_the_host_after_the_last_launch_is_no_such_stop(tmp_path):
    def body(line):
        busy(line)
        for _ in range(100):
            line.think(20, "aten::add")

    assert "device_trace_cut_short" not in kinds(report_of(write(tmp_path / "t.json", steps_of(body))))


@needs_them
@pytest.mark.heavy
def test_a_real_trace_is_told_from_the_same_one_cut_short(tmp_path):
    source = next((TRACES / "a100-ddp-nccl-args").glob("*.gz"))
    trace = json.loads(gzip.decompress(source.read_bytes()))
    cut = write(tmp_path / "t.json", stopped(trace.pop("traceEvents"), 0.5), **trace)
    assert ["device_trace_cut_short" in kinds(report_of(each)) for each in (source, cut)] == [False, True]
