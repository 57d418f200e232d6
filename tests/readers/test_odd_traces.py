"""Damaged and misleading traces, against the model-labelled results that come with them."""

import pytest
from support import kinds, operators_of, report_of, shared, sql

import stepscope

ODD, needs_them = shared("odd-traces")
pytestmark = [pytest.mark.heavy, needs_them]


def odd(number):
    (path,) = ODD.glob(f"{number:02}_*")
    return path


def durations(rank):
    return [round(step["duration_ms"] * 1000) for step in rank["steps"] if step["complete"]]


@pytest.mark.parametrize(
    ("number", "name", "warnings"),
    [
        (0, "LABEL", []),
        (1, 'load "train" set', ["repaired"]),
        (2, '{"a": "b", "c": "d"}(3): f', ["repaired"]),
        (3, r"proj\model\net.py(4): f", ["repaired"]),
        (4, "a\tb\x1b[0m", ["repaired"]),
        (5, "a\ufffd\ufffdb", ["repaired"]),
        (6, "LABEL", []),
        (7, "LABEL", []),
        (8, "LABEL", ["repaired"]),
        (9, "a\ufffdb", ["repaired"]),
        (10, "LABEL", ["repaired"]),
        (14, "LABEL", []),
        (15, "LABEL", []),
        (16, "LABEL", ["trailing_bytes"]),
    ],
)
def test_all_three_events_survive(number, name, warnings):
    rows = sql(odd(number), "SELECT name, duration_ns // 1000 FROM host_events ORDER BY id")
    assert rows == [("ProfilerStep#1", 100), (name, 20), ("aten::mm", 30)]
    assert kinds(report_of(odd(number))) == warnings


@pytest.mark.parametrize(
    ("number", "steps", "warnings"),
    [
        (11, [[100]], ["truncated"]),
        (17, [[]], ["no_events"]),
        (18, [[60]], ["no_steps"]),
        (19, [[1000, 1000]], ["empty_steps"]),
        (20, [[100]], ["cut_off_ranges"]),
        (21, [[100]], ["erased_names"]),
        (24, [[100]], ["most_kernels_missing"]),
        (25, [[100]], ["no_device_events"]),
        (29, [[100]], ["bad_durations", "overlong_kernels"]),
        (35, [[1000] * 3] * 2, ["missing_ranks"]),
        (36, [[100, 300]], ["missing_ranks"]),
    ],
)
def test_what_is_missing_is_said(number, steps, warnings):
    report = report_of(odd(number))
    assert ([durations(rank) for rank in report["ranks"]], kinds(report)) == (steps, warnings)


def test_a_cut_gzip_file_gives_a_prefix():
    report = report_of(odd(12))
    steps = durations(report["ranks"][0])
    assert 0 < len(steps) < 200 and set(steps) == {100}
    assert kinds(report) == ["truncated"]


def test_an_empty_file_is_named():
    with pytest.raises(stepscope.StepscopeError, match=r"13_zero_bytes\.json: the file is empty"):
        stepscope.load(odd(13))


@pytest.mark.parametrize(
    ("number", "figures"),
    [
        (22, {"busy_ms": 0.04}),
        (23, {"busy_ms": 0.07, "comm_ms": 0.04, "exposed_comm_ms": 0.02}),
        (24, {"idle_ms": None}),
        (26, {"busy_ms": 0.03}),
    ],
)
def test_device_time(number, figures):
    assert figures.items() <= report_of(odd(number))["ranks"][0]["device_time"].items()


@pytest.mark.parametrize(("number", "work"), [(26, [[0.03]]), (27, [[0.03, 0.01]]), (37, [[0.02], [0.06]])])
def test_who_owns_device_work(number, work):
    assert [[step["device_work_ms"] for step in rank["steps"]] for rank in report_of(odd(number))["ranks"]] == work


def test_operator_figures():
    assert operators_of(odd(28))["backward"]["device_total_ms"] == 0.04
    assert [operators_of(odd(30))["fwd"][key] for key in ("host_total_ms", "host_self_ms")] == [0.05, 0.02]
    assert operators_of(odd(20))["io"]["host_mean_ms"] is None
