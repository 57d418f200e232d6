"""What the rules on a device's idle time share: the steps to judge by, and what a fix returns to the job."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import fmean, median

from stepscope.analysis.gaps.figures import Gaps, Site, StepGaps
from stepscope.analysis.job import Job
from stepscope.analysis.pairing import JobStep, job_step_ns, pair_steps
from stepscope.analysis.steps import runs_ahead
from stepscope.diagnosis.finding import Claim, Finding, Unavailable
from stepscope.diagnosis.savings import reaches, returned
from stepscope.trace.notices import DEVICE_HOLES, counted

Part = Callable[[StepGaps], Mapping[str, int]]
"""Picks a step's lost time, by phase."""

_THRESHOLDS = ((0.10, 0.5e6), (0.05, 5e6))


@dataclass(frozen=True)
class Loss:
    """All per step, in nanoseconds. But for the first three, the figures are of the rank that loses most."""

    cost: float
    step: float
    ranks: list[int]
    rank: int
    own: float
    own_step: float
    ahead: bool
    """Its host runs ahead, so `own_step` is its device's."""
    phases: dict[str, float]
    """The shares of `own`."""
    steps: list[StepGaps]
    gaps: Gaps
    several_ranks: bool

    @property
    def matters(self) -> bool:
        return reaches(self.cost, self.step, _THRESHOLDS)

    def finding(self, kind: str, title: str, where: str, evidence: str, advice: str) -> Finding:
        """`evidence` is to follow "On rank 3, "."""
        evidence = f"On rank {self.rank}, {evidence}" if self.several_ranks else evidence[0].upper() + evidence[1:]
        if self.cost < 0.9 * self.own and self.several_ranks:
            evidence += " A fix returns less, since other ranks would then set the pace."
        if len(self.steps) == 1:
            evidence += " This rests on a single step."
        phase = max(self.phases, key=self.phases.__getitem__)
        return Finding(kind, title, self.ranks, phase, where, self.cost / 1e6, self.cost / self.step, evidence, advice)

    def claims(self, cause: str) -> list[Claim]:
        return [Claim(self.ranks, phase, cause, share * self.cost / 1e6) for phase, share in self.phases.items()]

    def in_words(self) -> str:
        step = f"{ms(self.own_step)} step{' on the device' if self.ahead else ''}"
        return f"{ms(self.own)} of {'its own' if self.several_ranks else 'each'} {step}"

    def calls(self, site: Site) -> str:
        each = site.calls / self.gaps.steps
        return f"{counted(round(each), 'call')} a step" if each >= 1 else f"in {each:.0%} of the steps"


def uses_device(job: Job) -> bool:
    return any(rank.device_time or any(each.kind in DEVICE_HOLES for each in rank.notices) for rank in job.ranks)


def measure(job: Job, part: Part, *, also_ends: str = "") -> Loss | None:
    """None if no time is lost. `also_ends` is a cause of idle time that the same fix ends, but that is not claimed."""
    steps = _usable_steps(job)
    lost = [{rank: sum(part(own.gaps).values()) for rank, own in step.items() if own.gaps} for step in steps]
    by_rank = {rank: _usual([step[rank] for step in lost if rank in step]) for rank in set().union(*lost)}
    worst = max(sorted(by_rank), key=by_rank.__getitem__)
    if not by_rank[worst]:
        return None
    own_steps = [gaps for step in steps if worst in step and (gaps := step[worst].gaps)]
    phases: Counter[str] = Counter()
    for gaps in own_steps:
        phases.update(part(gaps))
    windows = {step[worst].window for step in steps if worst in step}
    figures = next(figures for figures in job.ranks if figures.rank == worst)
    also: Counter[int] = Counter()
    for step in steps:
        also.update({rank: own.gaps.idle_ns(also_ends) // len(steps) for rank, own in step.items() if own.gaps})
    return Loss(
        cost=_usual([_saving(step, each, also_ends) for step, each in zip(steps, lost, strict=True)]),
        step=job_step_ns(steps),
        ranks=sorted(rank for rank, ns in by_rank.items() if ns + also[rank] >= by_rank[worst] / 2),
        rank=worst,
        own=by_rank[worst],
        own_step=fmean(step[worst].duration_ns for step in steps if worst in step),
        ahead=runs_ahead([step[worst] for step in steps if worst in step]),
        phases={phase: ns / phases.total() for phase, ns in phases.items()},
        steps=own_steps,
        gaps=max((gaps for gaps in figures.gaps if gaps.window in windows), key=lambda gaps: gaps.steps),
        several_ranks=len(job.ranks) > 1,
    )


def ms(ns: float) -> str:
    return f"{ns / 1e6:,.{1 if ns >= 1e6 else 2}f} ms"


def phase_words(phase: str) -> str:
    return {"other": "the rest of the loop", "data": "loading", "optimizer": "the optimizer"}.get(phase, phase)


def place(site: Site) -> str:
    what = site.operator or site.name
    return f"{what} in {site.source}" if site.source else what


def how_to_find(gaps: Gaps) -> str:
    return "" if gaps.has_stacks else " Record with Python stacks to see the function."


def _usable_steps(job: Job) -> list[JobStep]:
    if not any(figures.complete_steps for figures in job.ranks):
        raise Unavailable("there is no complete step")
    steps = [step for step in pair_steps(job.ranks) if any(own.gaps for own in step.values())]
    if not steps or any(gaps.doubted for figures in job.ranks for gaps in figures.gaps):
        raise Unavailable("the trace is not whole (see the warnings)")
    return steps


def _saving(step: JobStep, lost: dict[int, int], also_ends: str) -> int:
    busy = {rank: own.busy_ns - (own.gaps.idle_ns(also_ends) if own.gaps else 0) for rank, own in step.items()}
    return returned((ns, lost.get(rank, 0)) for rank, ns in busy.items())


def _usual(times: list[int]) -> float:
    """The mean, unless a few steps make much of it: the first after the profiler starts is often unlike the rest."""
    mean, middle = fmean(times), median(times)
    return middle if mean > 1.25 * middle else mean
