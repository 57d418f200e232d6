import pytest

from stepscope.diagnosis.claims import settle
from stepscope.diagnosis.finding import Claim, Finding, Verdict


def finding(kind, ranks, phase, cost_ms):
    return Finding(kind, kind, ranks, phase, "there", cost_ms, cost_ms / 100, "Seen.", "Fix it.")


def costs(*findings, claims=None):
    verdicts = [
        Verdict([each], [], (claims and each.kind in claims and [claims[each.kind]]) or None) for each in findings
    ]
    return {each.kind: round(each.cost_ms, 6) for each in settle(verdicts)}


@pytest.mark.parametrize(
    ("winner", "loser"),
    [
        ("slowdown", "input_bound"),
        ("input_bound", "straggler"),
        ("gc_pause", "imbalance"),
        ("gc_pause", "slow_host_code"),
        ("recompile", "straggler"),
        ("slow_host_code", "straggler"),
        ("host_sync", "straggler"),
        ("slow_copy", "straggler"),
        ("slow_host_code", "launch_bound"),
    ],
)
def test_two_views_of_one_cause_are_one_finding(winner, loser):
    assert costs(finding(loser, [1], "data", 44), finding(winner, [1], "data", 40)) == {winner: 40}


@pytest.mark.parametrize(
    "other", [("straggler", [0], "data"), ("slow_host_code", [1], "forward"), ("exposed_comm", [1], "data")]
)
def test_another_rank_phase_or_cause_is_other_time(other):
    assert costs(finding("input_bound", [1], "data", 40), finding(*other, 30)) == {"input_bound": 40, other[0]: 30}


def test_a_broader_finding_keeps_the_rest_and_says_so():
    both = [finding("launch_bound", [0], "forward", 50), finding("gc_pause", [0], "forward", 20)]
    _, rest = settle([Verdict([each], []) for each in both])
    assert (rest.cost_ms, rest.cost_share) == pytest.approx((30, 0.3))
    assert rest.evidence.endswith("20.0 ms under gc_pause.")


def test_a_claim_on_any_phase_is_taken_off_once():
    claims = {
        "gc_pause": [Claim(None, None, "host/code/gc", 10)],
        "launch_bound": [Claim([0], phase, "host", 25) for phase in ("forward", "backward")],
    }
    both = finding("gc_pause", [0], "other", 10), finding("launch_bound", [0], "forward", 50)
    assert costs(*both, claims=claims) == {"gc_pause": 10, "launch_bound": 40}


def test_findings_that_cost_no_time_are_left_alone():
    assert costs(finding("slowdown", [], "other", 9), finding("hang", [0], "other", 0)) == {"slowdown": 9, "hang": 0}


def test_what_one_rank_loses_explains_its_lateness_and_what_all_lose_does_not():
    late = finding("straggler", [1], "other", 30)
    assert costs(finding("recompile", [1], "forward", 28), late) == {"recompile": 28}
    assert costs(finding("input_bound", [0, 1], "data", 40), late) == {"input_bound": 40, "straggler": 30}


def test_two_rules_that_find_one_straggler_give_one_finding():
    assert costs(finding("straggler", [1], "forward", 30), finding("straggler", [1], "other", 33)) == {"straggler": 30}
