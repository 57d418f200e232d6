"""Collectives hold up much of the step, and the traces of some of their ranks are missing."""

from __future__ import annotations

from statistics import median

from stepscope.analysis.collectives import words
from stepscope.analysis.collectives.table import Row
from stepscope.analysis.job import Job
from stepscope.diagnosis.device_costs import ms
from stepscope.diagnosis.finding import Claim, Finding, Verdict
from stepscope.diagnosis.teams import compared_by_rank, step_words
from stepscope.trace.notices import sized

_LEAST_SHARE = 0.3
_FAR_FASTER = 4

_UNTOLD = (
    "To tell transfer from waiting for a late rank, it takes the same steps of all ranks, and a trace that says how "
    "many those are."
)
_RECORD = (
    "Record the same three or more steps on all ranks: the report then names a late one, or shows the true transfer."
)
_IF_TRANSFER = " If it is transfer, overlap it with computation, or send fewer bytes."


def diagnose(job: Job, kind: str, held: float, step: float, *, on_device: bool, steps: int) -> Verdict:
    """`held` is the least exposed rank's time in a step, without its waits for the ranks that were traced."""
    assert job.across is not None
    traced = [figures.rank for figures in job.ranks]
    complete = job.world_size is not None and len(traced) >= job.world_size
    measured = f"Collectives hold up each {step_words(job, step)} for {ms(held)}"
    measured += " on the least exposed rank, apart from its waits for those traced." if len(traced) > 1 else "."
    # A stage waits in its sends by design, and CPUs that share a host wait for one another's turns.
    grouped = [row for row in job.across.table if row.operation not in words.PAIRWISE]
    cost = held * sum(row.held_ns for row in grouped) / max(sum(row.held_ns for row in job.across.table), 1)
    for cells in compared_by_rank(job).values():
        cost = min(cost, median(int(own.wait[at] + own.transfer[at] - own.in_sends[at]) for own, at in cells))
    if cost < _LEAST_SHARE * step or complete or not on_device:
        return Verdict([], [f"{measured} {_UNTOLD}"])
    worst, evidence = max(grouped, key=lambda row: row.held_ns), f"{measured} "
    if cost < 0.99 * held:
        evidence += f"The cost leaves out {ms(held - cost)} in sends and receives. "
    if faster := _outpaced_by(worst, job.across.table):
        evidence += (
            f"The costliest {worst.operation} takes {_each(worst)}, and another only {_each(faster)}. "
            "So the first is probably not moving data, but waiting for a rank that has no trace here."
        )
    else:
        evidence += "Without the traces of all ranks, that may be transfer or a wait for a late one."
    if steps == 1:
        evidence += " This rests on a single step, in which ranks may also wait for one that began recording later."
    finding = Finding(
        kind=kind,
        title="The step stands still in collectives",
        ranks=[],
        phase=worst.phase,
        where=f"{worst.operation} in {worst.phase}" + (f", group {worst.group}" if worst.group else ""),
        cost_ms=cost / 1e6,
        cost_share=cost / step,
        evidence=evidence,
        advice=_RECORD + ("" if faster else _IF_TRANSFER),
    )
    # A step log may show what makes one of the other ranks late.
    logged = {each.rank for each in job.log.ranks} if job.log else set()
    return Verdict([finding], [], [[Claim(logged - set(traced), None, "", finding.cost_ms)]])


def _outpaced_by(row: Row, table: list[Row]) -> Row | None:
    """A like collective that moves at least as much in far less time."""
    like = [
        other
        for other in table
        if (other.operation, other.group, other.ranks) == (row.operation, row.group, row.ranks)
        and row.bytes
        and (other.bytes or 0) / other.calls >= row.bytes / row.calls
        and _FAR_FASTER * _transfer(other) < _transfer(row)
    ]
    return max(like, key=lambda other: other.algorithm_bandwidth or 0, default=None)


def _transfer(row: Row) -> float:
    return (row.ns - row.wait_ns) / row.calls


def _each(row: Row) -> str:
    return f"{ms(_transfer(row))} for {sized((row.bytes or 0) // row.calls)}"
