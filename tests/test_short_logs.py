"""One rank's log stops early, as when its storage fills up. Times are milliseconds."""

import pytest
from lockstep_support import SAVE, SLEEP, by_kind, notes_of, write_cpu_traces, write_logs
from pytest import approx
from steplog_support import AUGMENT, LOAD, MODEL
from support import report_of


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


@pytest.mark.parametrize("place", [MODEL, LOAD])
@pytest.mark.parametrize("short", [0, 2, 3])
def test_the_whole_logs_refute_what_only_the_traced_steps_show(tmp_path, place, short):
    def more(rank, number):
        return {place: 15 * ((rank == 1 or place == LOAD) and 10 <= number < 13)}

    write_logs(tmp_path, 4, 500, more, {short: 40})
    assert by_kind(write_cpu_traces(tmp_path, 4, 10, more)) == {}


@pytest.mark.parametrize("short", [0, 2, 3])
def test_the_whole_logs_correct_the_cost_of_a_late_rank(tmp_path, short):
    def more(rank, number):
        return {MODEL: (rank == 1) * (20 if 10 <= number < 13 else 12)}

    write_logs(tmp_path, 4, 500, more, {short: 40})
    found = by_kind(write_cpu_traces(tmp_path, 4, 10, more))["straggler"]
    assert (found["ranks"], found["cost_ms"]) == ([1], approx(12, rel=0.05))


@pytest.mark.parametrize(("lasting", "cost"), [(True, {"straggler": 30}), (False, {})])
def test_the_lateness_of_the_rank_with_the_short_log_must_fit_the_others_steps(tmp_path, lasting, cost):
    def more(rank, number):
        return {MODEL: 30 * (rank == 1 and (lasting or 10 <= number < 13))}

    write_logs(tmp_path, 4, 500, more, {1: 40})
    found = by_kind(write_cpu_traces(tmp_path, 4, 10, more))
    assert {kind: each["cost_ms"] for kind, each in found.items()} == approx(cost, rel=0.05)


def test_a_rank_with_a_short_log_still_bounds_what_faster_loading_returns(tmp_path):
    write_logs(tmp_path, 4, 500, lambda rank, n: {LOAD: 30 * (rank == 1), MODEL: 20 * (rank == 2)}, {2: 100})
    assert by_kind(tmp_path)["input_bound"]["cost_ms"] == approx(11, rel=0.1)


def test_a_short_log_of_a_slow_start_hides_no_wait_for_data(tmp_path):
    write_logs(tmp_path, 4, 4000, lambda rank, n: {LOAD: 15, MODEL: 30 * (n < 100)}, {2: 100})
    assert by_kind(tmp_path)["input_bound"]["cost_ms"] == approx(16, rel=0.1)
