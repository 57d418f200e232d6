"""One cause gives one finding, and no time is claimed twice. Rules need not know of one another."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from stepscope.diagnosis.finding import Claim, Finding, Verdict

CAUSES = {
    "slowdown": "",
    "recompile": "host/code/compile",
    "gc_pause": "host/code/gc",
    "input_bound": "host",
    "slow_host_code": "host/code",
    "memory_leak": "host/paging",
    "host_sync": "host/sync",
    "slow_copy": "device/copy",
    "straggler": "",
    "imbalance": "",
    "launch_bound": "host",
    "inefficient_op": "device/compute",
    "exposed_comm": "device/transfer",
}
"""Each kind's usual cause. Where claims overlap, the time goes to the earlier kind, which says more of what to fix.

`host` is the host's time that holds the step up: with a device, its idle time.
"""

_LEAST_KEPT, _LEAST_SHARE = 1 / 3, 0.05
"""Of a finding's cost, and of the step. Two rules measure one cause differently, and the difference is no finding."""


@dataclass
class _Held:
    kind: str
    rule: int
    claim: Claim
    unmatched_ms: dict[int, float]
    """By a later rule: how much of this claim has not been taken off that rule's findings yet."""


def settle(verdicts: Iterable[Verdict]) -> list[Finding]:
    """Of two rules that find one kind, the earlier keeps the time.

    One rule's findings are apart already, but for a slowdown, which may be another view of any of them."""
    claimed = [
        (rule, *pair)
        for rule, verdict in enumerate(verdicts)
        for pair in zip(verdict.findings, verdict.claims or map(_usual_claims, verdict.findings), strict=True)
    ]
    settled = [finding for _, finding, _ in claimed if finding.kind not in CAUSES]
    timed = [each for each in claimed if each[1].kind in CAUSES]
    held: list[_Held] = []
    for rule, finding, claims in sorted(timed, key=lambda e: ([*CAUSES].index(e[1].kind), e[0], -e[1].cost_ms)):
        lost: dict[str, float] = {}
        earlier = [each for each in held if each.rule != rule or each.kind == "slowdown" != finding.kind]
        rest = [_take_off(claim, finding.kind, rule, earlier, lost) for claim in claims]
        if (kept := _reduced(finding, lost)) is not None:
            settled.append(kept)
            held += [_Held(finding.kind, rule, claim, {}) for claim in rest]
    return settled


def _usual_claims(finding: Finding) -> list[Claim]:
    return [Claim(finding.ranks or None, finding.phase, CAUSES.get(finding.kind, ""), finding.cost_ms)]


def _take_off(claim: Claim, kind: str, rule: int, earlier: list[_Held], lost: dict[str, float]) -> Claim:
    left = claim.cost_ms
    overlap = _explains_lateness if kind == "straggler" and not claim.cause else _overlap
    for held in earlier:
        unmatched = held.unmatched_ms.get(rule, held.claim.cost_ms)
        apart = held.kind in claim.apart_from or kind in held.claim.apart_from
        if not apart and overlap(held.claim, claim) and (taken := min(left, unmatched)) > 0:
            held.unmatched_ms[rule] = unmatched - taken
            lost[held.kind] = lost.get(held.kind, 0) + taken
            left -= taken
    return replace(claim, cost_ms=left)


def _overlap(one: Claim, other: Claim) -> bool:
    return (
        (one.ranks is None or other.ranks is None or not set(one.ranks).isdisjoint(other.ranks))
        and (one.phase is None or other.phase is None or one.phase == other.phase)
        and (one.cause.startswith(other.cause) or other.cause.startswith(one.cause))
    )


def _explains_lateness(cause: Claim, lateness: Claim) -> bool:
    """What only the late ranks lose makes them late, whichever phase a trace puts it in.

    What others lose too may do so in its own phase, as the late ranks may lose more of it."""
    theirs = cause.ranks is None or set(cause.ranks) <= set(lateness.ranks or ())
    elsewhere = lateness.in_operators and cause.cause.startswith("host")
    return theirs or (cause.phase is not None and _overlap(cause, lateness) and not elsewhere)


def _reduced(finding: Finding, lost: dict[str, float]) -> Finding | None:
    if not lost or not finding.cost_ms:
        return finding
    kept = 1 - sum(lost.values()) / finding.cost_ms
    if kept < _LEAST_KEPT or kept * finding.cost_share < _LEAST_SHARE:
        return None
    parts = " and ".join(f"{ms:,.1f} ms under {kind}" for kind, ms in lost.items())
    return replace(
        finding,
        cost_ms=kept * finding.cost_ms,
        cost_share=kept * finding.cost_share,
        evidence=f"{finding.evidence} The cost leaves out what is counted already: {parts}.",
    )
