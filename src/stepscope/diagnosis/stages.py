"""One stage of a pipeline sets the pace. Stages are meant to differ, so only what an even split would return counts."""

from __future__ import annotations

from statistics import fmean, median
from typing import NamedTuple

from stepscope.analysis.collectives.job import Waiting
from stepscope.analysis.collectives.logged import logs_of
from stepscope.analysis.job import Job
from stepscope.diagnosis import imbalance
from stepscope.diagnosis.device_costs import ms
from stepscope.diagnosis.finding import Claim, Finding, Verdict
from stepscope.diagnosis.logged_steps import as_traced
from stepscope.diagnosis.teams import caveats, compared_by_rank, step_words
from stepscope.trace.notices import counted, numbered

_LEAST_SHARE, _LEAST_ON_CPU_NS = 0.15, 10e6
_LEAST_NOTED = 0.10
_MOST_LONE = 0.2


class _Stage(NamedTuple):
    """One rank's usual step."""

    work: float
    least_work: float
    in_sends: float
    wait: float
    """For other ranks. It includes the transfers that were not matched."""
    step: float
    steps: int


def is_pipeline(job: Job) -> bool:
    """Where sends match as a group's collectives do, the ranks are peers, and the rules on those see their waits."""
    senders = {own.calls.rank for own in (job.across.captures if job.across else ()) if own.calls.sends}
    seen = any(senders <= set(team.ranks) and 2 * team.group_wait.sum() > team.wait.sum() for team in job.teams)
    return len(senders) > 1 and not seen


def diagnose(job: Job) -> Verdict | None:
    assert job.across is not None
    cells = {rank: own for rank, own in compared_by_rank(job).items() if own[0][0].calls.sends}
    if len(cells) < 2 or not all(own.calls.trusted for each in cells.values() for own, _ in each):
        return None
    stages = {rank: _stage(own) for rank, own in cells.items()}
    rank = max(stages, key=lambda rank: stages[rank].work)
    busiest, mean, step = stages[rank], fmean(s.work for s in stages.values()), fmean(s.step for s in stages.values())
    lead = busiest.work - mean
    ranks = sorted(rank for rank, stage in stages.items() if stage.work - mean >= lead / 2)
    others = [stage for rank, stage in stages.items() if rank not in ranks]
    if lead < _LEAST_NOTED * step or busiest.least_work - mean < lead / 2 or not others:
        return Verdict([], [])
    if (waited := fmean(stage.in_sends for stage in others)) < lead / 2:
        return Verdict([], [])
    evidence = (
        f"Rank {rank} works for {ms(busiest.work)} of a {step_words(job, step)}, against a mean of {ms(mean)} on all "
        f"ranks that send and receive, and the others are held up there for {ms(waited)}."
    )
    on_device = cells[rank][0][0].calls.on_device
    if not on_device and (logged := _logged_lead(job, list(cells), rank)) is not None:
        lead, step = min(lead, logged[0]), logged[1]
        if lead < _LEAST_NOTED * step:
            return Verdict([], [])
        evidence += f" The step log's CPU times bear out a lead of {ms(lead)}, in a step of {ms(step)}."
    if _lacks_stages(job, [own for each in cells.values() for own, _ in each]):
        return Verdict([], [f"{evidence} If these are a pipeline's stages, record all of them for what a fix returns."])
    # With m micro-batches, the busiest stage waits for 1/m of the others' work. That gives m.
    in_turn = busiest.wait / max(max(job.across.depth, 2) * mean - busiest.work, 1)
    cost = lead * min(max(1 - in_turn, 0), 1)
    if cost < _LEAST_SHARE * step or not (on_device or (cost >= _LEAST_ON_CPU_NS and busiest.steps > 1)):
        mend = "take turns, so use more micro-batches first" if in_turn > 0.5 else "could be split more evenly"
        return Verdict([], [f"{evidence} If these are a pipeline's stages, they {mend}."])
    finding = Finding(
        kind=imbalance.KIND,
        title="One stage of the pipeline sets the pace",
        ranks=ranks,
        phase="forward",
        where=f"the stage on {numbered('rank', ranks)}",
        cost_ms=cost / 1e6,
        cost_share=cost / step,
        evidence=f"{evidence} The cost is what an even split would return, as far as the stages run side by side "
        f"(the median of {counted(busiest.steps, 'step')}).{caveats(job, busiest.steps)}",
        advice="Move layers off that stage, or give the embedding and the loss a stage with fewer layers. If it has "
        "no more to do than the others, check its device and host.",
    )
    return Verdict([finding], [], [[Claim(ranks, None, "", finding.cost_ms)]])


def _logged_lead(job: Job, ranks: list[int], rank: int) -> tuple[float, float] | None:
    """Over the mean, and the log's step. Ranks that share cores differ by chance, but not in CPU time."""
    logs = logs_of(as_traced(job), ranks)
    if logs is None or (cpu := logs.series("cpu")) is None:
        return None
    return float(cpu[list(logs.logs).index(rank)].mean() - cpu.mean()), logs.step_ns


def _lacks_stages(job: Job, captures: list[Waiting]) -> bool:
    """One without a trace may be as slow, and then no split of the others helps."""
    return len(job.ranks) < (job.world_size or 0) and any(own.lone_sends > _MOST_LONE for own in captures)


def _stage(cells: list[tuple[Waiting, int]]) -> _Stage:
    work = [int(own.work[at]) for own, at in cells]
    in_sends = median(int(own.in_sends[at]) for own, at in cells)
    wait = median(int(own.wait[at] + own.unmatched[at]) for own, at in cells)
    return _Stage(median(work), min(work), in_sends, wait, median(own.step_ns(at) for own, at in cells), len(cells))
