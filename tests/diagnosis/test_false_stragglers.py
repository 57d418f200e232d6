"""A rank is blamed neither for code that its peers run too, nor for what its core does."""

import pytest
from support import event, label, op, report_of, step, write
from support.steplog import AUGMENT, BACKWARD, LOAD, USUAL, plus, write_job

from stepscope.runfolder.steplog import Name

pytestmark = pytest.mark.heavy

CONVOLVE = ("forward", Name("Net.forward", "model.py", 31, "torch.nn.functional.conv2d"))
SLEEP = ("forward", Name("poll", "model.py", 9, None, "time.sleep"))
UNSURE = ("forward", Name("Net.forward", "model.py", 33, None, "expression"))


def trace_pauses(folder, pauses_us):
    """Steps of 26 ms, in whose forward each rank pauses twice for as long."""
    for rank, pause in enumerate(pauses_us):
        events = []
        for number in range(3):
            at = 26_000 * number
            events += [step(number + 5, at, 26_000), label("forward", at, 26_000), op("aten::mm", at, 5000)]
            events += [op("aten::relu", at + 5000 + pause, 5000), op("aten::sum", at + 10_000 + 2 * pause, 1000)]
            events += [op("aten::mm", at + 11_000 + 2 * pause, 15_000 - 2 * pause)]
        write(folder / f"trace{rank}.json", events, rank, len(pauses_us))


def found(folder):
    return [(each["kind"], each["ranks"]) for each in report_of(folder)["findings"]]


def test_a_stray_sample_or_two_do_not_name_short_pauses(tmp_path):
    def step_of(rank, n):
        stray = {UNSURE: 26} if rank == 0 and n in (20, 50) else None
        return {"places": plus(CONVOLVE, 6), "shares": stray or (plus(CONVOLVE, 6) if n % 3 else {})}

    write_job(tmp_path, 56, step_of, 2)
    trace_pauses(tmp_path, [3000, 3000])
    assert found(tmp_path) == []


@pytest.mark.parametrize(("peer_us", "finding"), [(3000, ("slow_host_code", [0, 1])), (600, ("straggler", [0]))])
def test_a_peer_whose_trace_has_the_same_pause_shares_the_finding(tmp_path, peer_us, finding):
    write_job(tmp_path, 100, lambda rank, n: {"places": plus(SLEEP, 6), "shares": USUAL if rank else None}, 2)
    trace_pauses(tmp_path, [3000, peer_us])
    assert found(tmp_path) == [finding]


@pytest.mark.parametrize(("peer_us", "finding"), [(7000, ("slow_host_code", [0, 1])), (3000, ("straggler", [0]))])
def test_peers_are_compared_by_their_traces_and_not_by_what_the_log_allows_of_them(tmp_path, peer_us, finding):
    usual = {CONVOLVE: 4, BACKWARD: 8}
    write_job(tmp_path, 400, lambda rank, n: {"places": plus(SLEEP, 5, usual), "shares": usual if rank else None}, 2)
    trace_pauses(tmp_path, [7000, peer_us])
    assert found(tmp_path) == [finding]


@pytest.mark.parametrize(
    ("function", "more", "advice"),
    [
        ("forward", "aten::mm", "Rank 0 runs that code"),
        ("forward", "aten::svd", "Only rank 1"),
        ("check", "aten::mm", "Only rank 1"),
    ],
)
def test_code_is_shared_only_if_both_the_function_and_its_slow_operator_are(tmp_path, function, more, advice):
    for rank in range(2):
        events, own = [], 20_000 + 30_000 * rank
        for number, at in enumerate(range(0, 360_000, 60_000)):
            events += [step(number + 5, at, 60_000), label("forward", at, own), op("aten::mm", at + 2, 8000)]
            events += [op("aten::conv2d", at + 8010, 11_980)]
            events += [event("python_function", "model.py(30): forward", at + 1, own - 2)]
            if rank and function == "check":
                events += [event("python_function", "model.py(30): check", at + 19_999, 29_995)]
            events += [op(more, at + 20_000, 20_000), op("aten::norm", at + 40_010, 9970)] * rank
            events += [op("c10d::allreduce_", at + own, 50), op("aten::add_", at + 55_100, 4900)]
            events += [label("gloo:all_reduce", at + own + 20, 55_000 - own, tid=11)]
        write(tmp_path / f"trace{rank}.json", events, rank, 2)
    (finding,) = report_of(tmp_path)["findings"]
    assert finding["where"] == f"{function} (model.py:30)" and finding["advice"].startswith(advice)


@pytest.mark.parametrize(("peer_ms", "advice"), [(30, "Rank 0 runs that code too"), (0, "Only rank 1 spends")])
def test_a_line_that_is_only_slower_on_the_late_rank_is_not_called_its_own(tmp_path, peer_ms, advice):
    def step_of(rank, n):
        if rank:
            return {"places": plus(CONVOLVE, peer_ms + 30)}
        every_other = {BACKWARD: 30} | ({CONVOLVE: 2 * peer_ms} if peer_ms and n % 2 else {})
        return {"places": plus(BACKWARD, 30, plus(CONVOLVE, peer_ms)), "idle": 30, "shares": USUAL | every_other}

    (finding,) = report_of(write_job(tmp_path, 100, step_of, 2))["findings"]
    assert (finding["kind"], finding["ranks"]) == ("straggler", [1]) and finding["advice"].startswith(advice)


@pytest.mark.parametrize(("turn", "tokens", "is_note"), [(10, False, True), (1, False, False), (10, True, False)])
def test_cores_that_change_their_speed_are_no_imbalance(tmp_path, turn, tokens, is_note):
    def step_of(rank, n):
        slow = n // turn % 2 == rank
        counts = {"tokens": 160 if slow else 100} if tokens else {}
        return {"places": plus(BACKWARD, 12), "idle": 0 if slow else 12} | counts

    report = report_of(write_job(tmp_path, 100, step_of, 2))
    assert [each["kind"] for each in report["findings"]] == ([] if is_note else ["imbalance"])
    assert ("cores change their speed" in str(report["checks"])) == is_note


@pytest.mark.parametrize(
    ("place", "more", "where"),
    [(AUGMENT, 200, "computation that varies"), (LOAD, 12, "batches that come late")],
)
def test_long_turns_that_no_core_could_cause_are_an_imbalance(tmp_path, place, more, where):
    def step_of(rank, n):
        slow = n // 10 % 2 == rank
        return {"places": plus(place if slow else BACKWARD, more), "idle": 0 if slow else more}

    findings = report_of(write_job(tmp_path, 200, step_of, 2))["findings"]
    (finding,) = (each for each in findings if each["kind"] == "imbalance")
    assert finding["phase"] == place[0] and finding["where"].startswith(where)
    assert finding["cost_ms"] == pytest.approx(more / 2, rel=0.1)
    if place == LOAD:  # with the mean wait, it is all the loading of the late rank
        assert sum(each["cost_ms"] for each in findings) == pytest.approx(more + USUAL[LOAD], rel=0.05)


@pytest.mark.parametrize(
    ("samples", "idle", "is_note"), [(5, 12, False), (20, 12, True), (20, 1, False), (56, 1, True)]
)
def test_a_nameless_pause_that_samples_should_have_met_is_a_note(tmp_path, samples, idle, is_note):
    def step_of(rank, n):
        return {"places": plus(CONVOLVE, 6), "idle": idle, "shares": {BACKWARD: 26} if n < samples else {}}

    write_job(tmp_path, 56, step_of)
    trace_pauses(tmp_path, [6000])
    assert found(tmp_path) == ([] if is_note else [("slow_host_code", [0])])
    checks = str(report_of(tmp_path)["checks"])
    assert ("too short to sample" in checks, "may have had the core" in checks) == (is_note, is_note and idle > 6)
