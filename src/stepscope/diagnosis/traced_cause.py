"""Gives a slowdown in which all ranks only wait longer the cause that traces of its slow steps show.

The hosts wait wherever they next need a result, so the log's phase says nothing about a slow device or link.
"""

from __future__ import annotations

from dataclasses import replace
from statistics import fmean, median

from stepscope.analysis.job import Job
from stepscope.diagnosis import exposed_comm, slowdown, straggler
from stepscope.diagnosis.cause import ALIKE
from stepscope.diagnosis.finding import Claim, Finding, Verdict

_KINDS = (straggler.KIND, exposed_comm.KIND)


def with_traced_cause(job: Job, verdicts: list[Verdict]) -> list[Verdict]:
    traced = [finding for verdict in verdicts for finding in verdict.findings if finding.kind in _KINDS]
    return [_explained(job, each, traced) if traced and _is_open(job, each) else each for each in verdicts]


def _is_open(job: Job, verdict: Verdict) -> bool:
    return any(
        each.kind == slowdown.KIND and not each.ranks and slowdown.is_traced(job, each.first_step or 0)
        for each in verdict.findings
    )


def _explained(job: Job, verdict: Verdict, traced: list[Finding]) -> Verdict:
    (slowed,) = verdict.findings
    dated = any(step.state == "earlier" for figures in job.ranks for step in figures.steps)
    new, enough = [], []
    for each in traced:
        rise = _rise_ms(job, each)
        if rise is not None and rise < min(each.cost_ms, slowed.cost_ms) / 2:
            continue
        new.append(each)
        # Without an earlier trace, only its size speaks for it.
        fits = rise is not None if dated else ALIKE * each.cost_ms <= slowed.cost_ms
        if fits and each.cost_ms >= ALIKE * slowed.cost_ms:
            enough.append(each)
    if not enough:
        kinds = " or ".join(dict.fromkeys(each.kind for each in new))
        more = f" What is found under {kinds} may overlap with this." if new else ""
        claim = Claim(None, slowed.phase, "", slowed.cost_ms, _KINDS)
        return Verdict([replace(slowed, evidence=slowed.evidence + more)], verdict.notes, [[claim]])
    cause = min(enough, key=lambda each: abs(each.cost_ms - slowed.cost_ms))
    doubt = "new since the earlier traces" if dated else "likely, as no earlier trace shows whether it is new"
    named = replace(
        slowed,
        ranks=cause.ranks,
        phase=cause.phase,
        where=cause.where,
        evidence=f"{slowed.evidence} Traces of the slow steps show a cause, which is {doubt}: {cause.evidence}",
        advice=cause.advice,
    )
    if cause.kind == straggler.KIND:
        claim = Claim(cause.ranks, cause.phase, "", slowed.cost_ms, [exposed_comm.KIND])
    else:
        claim = Claim(None, None, "device/transfer", slowed.cost_ms, [straggler.KIND])
    return Verdict([named], verdict.notes, [[claim]])


def _rise_ms(job: Job, finding: Finding) -> float | None:
    """Since the traces before the slowdown: the busiest rank's lead, or the least of the ranks' waits.

    A late rank that was not traced both times shows in the others' waits. None if no rank can tell."""
    states = "earlier", "complete"
    ranks = [figures for figures in job.ranks if {step.state for step in figures.steps}.issuperset(states)]
    late = finding.kind == straggler.KIND
    if late and not set(finding.ranks) < {figures.rank for figures in ranks}:
        late, ranks = False, [figures for figures in ranks if figures.rank not in finding.ranks]
    if not ranks:
        return None
    sides = []
    for state in states:
        steps = [[step for step in figures.steps if step.state == state] for figures in ranks]
        busy = sorted(fmean(each.busy_ns for each in own) for own in steps)
        waits = [fmean(each.breakdown.waiting_ns for each in own) for own in steps]
        sides.append(busy[-1] - median(busy[:-1]) if late else min(waits))
    return (sides[1] - sides[0]) / 1e6
