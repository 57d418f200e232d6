"""No finding rests on a mean of steps that differ in pace, or that the ranks do not share. Times are milliseconds."""

import pytest
from lockstep_support import by_kind, notes_of, write_cpu_traces, write_logs
from pytest import approx
from steplog_support import AUGMENT, LOAD, MODEL
from support import kinds, report_of

from stepscope.runfolder.steplog import Name

DECODE, FETCH = (("data", Name(name, "data.py", 20, None, "time.sleep")) for name in ("decode", "fetch"))
SAVE = ("other", Name("log_images", "train.py", 80, None, "time.sleep"))
SLEEP = ("forward", Name("augment", "model.py", 8, None, "time.sleep"))


def test_an_older_straggler_does_not_hold_a_later_slowdown(tmp_path):
    def more(rank, number):
        return {MODEL: 10, AUGMENT: 30 * (number >= 60)} if rank == 1 else {}

    found = by_kind(write_cpu_traces(write_logs(tmp_path, 4, 300, more), 4, 10, more))
    assert {kind: each["cost_ms"] for kind, each in found.items()} == approx(
        {"slowdown": 30, "straggler": 10}, rel=0.05
    )
    assert found["straggler"]["where"] == "aten::mm" and "augment" in found["slowdown"]["where"]


@pytest.mark.parametrize("place", [AUGMENT, SLEEP, LOAD, MODEL])
@pytest.mark.parametrize("steps", [450, 700])
def test_a_slowdown_that_has_ended_is_only_a_note(tmp_path, place, steps):
    report = report_of(write_logs(tmp_path, 4, steps, lambda rank, n: {place: 40 * (rank == 1 and 100 <= n < 400)}))
    assert report["findings"] == [] and "the job recovered" in notes_of(report)


def test_a_window_within_a_slowdown_that_has_ended_is_left_out(tmp_path):
    def more(rank, number):
        return {LOAD: 40 * (rank == 1 and 100 <= number < 400)}

    write_cpu_traces(write_logs(tmp_path, 2, 700, more), 2, 10, more)
    report = report_of(write_cpu_traces(tmp_path, 2, 150, more))
    assert report["findings"] == [] and "earlier_steps" in kinds(report)
    assert report["step_time"]["mean_ms"] == approx(20.3)


def test_a_log_that_stops_within_a_slowdown_does_not_make_it_last(tmp_path):
    write_logs(tmp_path, 4, 1000, lambda rank, n: {AUGMENT: 40 * (rank == 1 and 100 <= n < 200)}, {3: 180})
    report = report_of(tmp_path)
    assert report["findings"] == [] and "the job recovered" in notes_of(report)


@pytest.mark.parametrize(("place", "traced"), [(MODEL, True), (LOAD, False), (SLEEP, False)])
def test_a_short_log_of_a_slow_start_gets_its_rank_no_blame(tmp_path, place, traced):
    def more(rank, number):
        return {place: 30 * (number < 100)}

    write_logs(tmp_path, 4, 500 if traced else 4000, more, {2: 120})
    report = report_of(write_cpu_traces(tmp_path, 4, 10, more) if traced else tmp_path)
    assert report["findings"] == []
    assert "The log of rank 2 is much shorter, and is not compared with the rest." in report["step_log"]["notes"]


def test_ranks_are_not_late_for_a_pause_that_a_short_log_cannot_show(tmp_path):
    def more(rank, number):
        return {SAVE: 500 * (number % 50 == 49)}

    found = by_kind(write_cpu_traces(write_logs(tmp_path, 4, 500, more, {2: 40}), 4, 10, more))
    assert found.keys() == {"slow_host_code"} and found["slow_host_code"]["cost_ms"] == approx(10, rel=0.1)


def test_lateness_is_not_judged_against_a_short_log(tmp_path):
    checks = report_of(write_logs(tmp_path, 2, 300, lambda rank, n: {}, {1: 50}))["checks"]
    assert "differ in length" in next(each["unavailable"] for each in checks if each["kind"] == "straggler")


@pytest.mark.parametrize("traced", [False, True])
def test_a_pause_that_first_comes_after_a_slowdown_is_found(tmp_path, traced):
    def more(rank, number):
        return {SAVE: 3000 * (number % 100 == 99), AUGMENT: 6 * (number >= 80)}

    write_logs(tmp_path, 1, 1000, more)
    found = by_kind(write_cpu_traces(tmp_path, 1, 10, more) if traced else tmp_path)
    assert found.keys() == {"slowdown", "slow_host_code"}
    assert (found["slow_host_code"]["cost_ms"], found["slow_host_code"]["cost_share"]) == approx((30, 30 / 56), rel=0.1)


@pytest.mark.parametrize("pause", [lambda n: 200 * (n % 10 == 9), lambda n: 10], ids=["periodic", "steady"])
def test_what_stopped_before_a_slowdown_is_no_finding(tmp_path, pause):
    write_logs(tmp_path, 1, 1000, lambda rank, n: {SAVE: pause(n)} if n < 200 else {AUGMENT: 40})
    assert by_kind(tmp_path).keys() == {"slowdown"}


def test_a_pause_too_rare_to_have_come_since_a_slowdown_still_counts(tmp_path):
    write_logs(tmp_path, 1, 590, lambda rank, n: {SAVE: 3000 * (n % 100 == 99), AUGMENT: 40 * (n >= 520)})
    assert by_kind(tmp_path)["slow_host_code"]["cost_ms"] == approx(30, rel=0.1)


def test_an_older_wait_for_data_keeps_its_own_function(tmp_path):
    def more(rank, number):
        return {DECODE: 15, FETCH: 60 * (number >= 60)}

    found = by_kind(write_cpu_traces(write_logs(tmp_path, 1, 300, more), 1, 10, more))
    assert found["input_bound"]["where"].startswith("decode") and found["slowdown"]["where"].startswith("fetch")


def test_a_wait_for_data_is_placed_on_the_rank_that_waits_longest(tmp_path):
    def more(rank, number):
        return {FETCH: 60} if rank else {DECODE: 15}

    found = by_kind(write_cpu_traces(write_logs(tmp_path, 2, 100, more), 2, 10, more))
    assert found["input_bound"]["ranks"] == [0, 1] and found["input_bound"]["where"].startswith("fetch")


@pytest.mark.parametrize("ranks", [1, 4])
def test_one_long_stall_does_not_hide_a_steady_wait_for_data(tmp_path, ranks):
    write_logs(tmp_path, ranks, 300, lambda rank, n: {LOAD: 15 + 120_000 * (n == 50 and rank == 0)})
    found = by_kind(tmp_path)["input_bound"]
    assert (found["cost_ms"], found["cost_share"]) == approx((16, 16 / 35), rel=0.05)
