"""An export of some steps or ranks opens again with right figures, and says what it lacks."""

import json

import pytest
from support import event, kernel, label, launch, op, shared, step, write
from support.export import comparable, counter, query, tables_of, training

import stepscope

pytestmark = pytest.mark.heavy

TRACES, needs_traces = shared("traces")


def warnings(run):
    """Less those about FLOPs, which the input has too."""
    return [each for each in run.report().warnings if each.kind not in ("unknown_device", "no_shapes")]


def messages(run, kind=None):
    return [each.message for each in warnings(run) if kind in (None, each.kind)]


def selection(path):
    return json.loads(query(path, "SELECT value FROM meta WHERE key = 'selection'")[0]["value"])


def figures(rank, *numbers):
    return comparable(each for each in rank.steps if each.step in numbers)


def lagging(steps, lag):
    """Steps of 100 us, whose two kernels keep the device busy for 100 us from `lag` us after their start."""
    events = []
    for number in steps:
        at = 100 * number
        events += [step(number, at, 100), op("aten::mm", at + 1, 9)]
        for half in (0, 1):
            events += [
                launch(2 * number + half, at + 2 + half),
                kernel("k", at + lag + 50 * half, 50, 2 * number + half),
            ]
    return events


@pytest.mark.parametrize("name", ["out.db", "out.json"])
def test_steps_left_out_are_neither_idle_time_nor_an_overlap(tmp_path, name):
    events = [*training([1, 2, 3, 4, 5, 6, 7]), label("validation", 250, 400, tid=12), counter("rate", 110, 3)]
    events += [
        event("python_function", "train.py(1): main", 0, 900),
        event("python_function", "poll", 350, 300, tid=13),
    ]
    run = stepscope.load(write(tmp_path / "t.json", events))
    again = stepscope.load(run.export(tmp_path / name, steps="1:3,6").path)
    rank, tables = again.report().ranks[0], tables_of(again)

    assert [(row["capture"], row["step"]) for row in tables["steps"]] == [(0, 1), (0, 2), (1, 6)]
    assert figures(rank, 1, 2, 6) == figures(run.report().ranks[0], 1, 2, 6)
    # From the first gemm to the allreduce of step 2, and from the allreduce of step 5 to that of step 6.
    assert (rank.device_time.span_ms, rank.device_time.busy_ms) == pytest.approx((0.196993 + 0.105, 0.08))
    for table in ("host_events", "device_events", "memory_events", "counters"):
        assert len({row["id"] for row in tables[table]}) == len(tables[table])
    assert {row["name"]: row["capture"] for row in tables["host_events"] if not row["finished"]} == {
        "train.py(1): main": 0,
        "validation": 0,
        "poll": 1,
    }
    assert [each.kind for each in warnings(again)] == ["partial_export", "ranges_cut", "cut_off_ranges"]
    assert messages(again, "ranges_cut")[0].startswith("Cut 3 host ranges")


def test_steps_are_adjacent_by_their_place_and_not_by_their_numbers(tmp_path):
    events = [each for index in range(3) for each in (step(10 * index, 100 * index, 100), op("a", 100 * index, 5))]
    path = stepscope.load(write(tmp_path / "t.json", events)).export(tmp_path / "out.db", steps=[0, 10]).path
    assert [row["capture"] for row in query(path, "SELECT * FROM steps")] == [0, 0]


def test_a_device_that_lags_by_several_steps_never_looks_idle(tmp_path):
    run = stepscope.load(write(tmp_path / "t.json", lagging(range(12), lag=250)))
    alone = stepscope.load(run.export(tmp_path / "out.db", steps=5).path)
    assert (alone.report().ranks[0].device_time.span_ms, alone.report().ranks[0].device_time.idle_ms) == (0.35, 0)
    assert messages(alone) == [
        "This export holds only step 5. Of its 0.350 ms of device work, 0.250 ms (5 events) is of other steps. "
        "That work ran meanwhile, and the device and kernel totals include it."
    ]

    written = run.export(tmp_path / "out.db", steps=[3, 5, 10])
    again = stepscope.load(written.path)
    rank = again.report().ranks[0]
    assert written.steps == [3, 4, 5, 10]
    assert figures(rank, 3, 4, 5, 10) == figures(run.report().ranks[0], 3, 4, 5, 10)
    assert (rank.device_time.span_ms, rank.device_time.idle_ms) == (0.9, 0)
    assert [each.kind for each in warnings(again)] == ["partial_export", "steps_added"]

    narrower = stepscope.load(again.export(tmp_path / "narrower.db", steps=10).path)
    (message,) = messages(narrower)
    assert "only step 10. Of its 0.350 ms of device work, 0.250 ms (5 events) is of no known step." in message


def test_an_export_names_the_ranks_left_out_and_doubles_none(tmp_path):
    for rank in range(4):
        write(tmp_path / "job" / f"rank{rank}.json", training([1, 2]))
    run = stepscope.load(tmp_path / "job")
    whole, some = run.export(tmp_path / "all.db").path, run.export(tmp_path / "some.json", ranks=[1, 2]).path

    assert messages(stepscope.load(some)) == ["This export leaves out ranks 0, 3, which the input held."]
    assert stepscope.load(some, whole).sql("SELECT count(*) FROM steps GROUP BY rank") == [(2,)] * 4
    assert selection(whole) == {"steps": None, "ranks": None, "python": True}
    fewer = stepscope.load(some).export(tmp_path / "fewer.db", steps=2, python=False).path
    assert selection(fewer) == {"steps": [2], "ranks": [1, 2], "python": False}


def test_other_events_at_the_same_times_are_another_recording(tmp_path):
    for name in "ab":
        stepscope.load(write(tmp_path / f"{name}.json", [op(name, 0, 5)])).export(tmp_path / f"{name}.db")
    both = stepscope.load(tmp_path / "a.db", tmp_path / "b.db")
    assert both.sql("SELECT name FROM host_events ORDER BY name") == [("a",), ("b",)]


@needs_traces
def test_a_real_trace_whose_host_runs_a_step_ahead(tmp_path):
    run = stepscope.load(TRACES / "v100-ns-annotations")
    again = stepscope.load(run.export(tmp_path / "gap.db", steps="101,105").path)
    rank = again.report().ranks[0]

    assert figures(rank, 101, 105) == figures(run.report().ranks[0], 101, 105)
    assert rank.device_time.idle_ms == pytest.approx(5.171, abs=0.001)
    (message,) = messages(again)
    assert "Of its 277.6 ms of device work, 88.7 ms (1,022 events) is of other steps" in message
