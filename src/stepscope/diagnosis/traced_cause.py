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
    rises = _rises_ms(job)
    new = [each for each in traced if rises is None or rises[each.kind] >= min(each.cost_ms, slowed.cost_ms) / 2]
    enough = [each for each in new if each.cost_ms >= ALIKE * slowed.cost_ms]
    if not enough:
        kinds = " or ".join(dict.fromkeys(each.kind for each in new))
        more = f" What is found under {kinds} may be a part of this." if new else ""
        claim = Claim(None, slowed.phase, "", slowed.cost_ms, _KINDS)
        return Verdict([replace(slowed, evidence=slowed.evidence + more)], verdict.notes, [[claim]])
    cause = min(enough, key=lambda each: abs(each.cost_ms - slowed.cost_ms))
    doubt = "likely, as no earlier trace shows whether it is new" if rises is None else "new since the earlier traces"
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


def _rises_ms(job: Job) -> dict[str, float] | None:
    """Since the traces before the slowdown: the busiest rank's lead, and the least of the ranks' waits."""
    sides = []
    for state in ("earlier", "complete"):
        spans = [[step.span for step in figures.steps if step.state == state] for figures in job.ranks]
        busy = [fmean(each.busy_ns for each in own) for own in spans if own]
        waits = [fmean(each.ns - each.busy_ns for each in own) for own in spans if own]
        if len(busy) < len(job.ranks):
            return None
        sides.append((max(busy) - median(sorted(busy)[:-1] or busy), min(waits)))
    return {kind: (after - before) / 1e6 for kind, before, after in zip(_KINDS, *sides, strict=True)}
