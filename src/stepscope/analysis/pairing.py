"""Finds the same step on different ranks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from statistics import fmean

from stepscope.analysis.ranks import RankFigures
from stepscope.analysis.steps import Step

JobStep = dict[int, Step]
"""One step of the job, by rank."""


def pair_steps(ranks: Iterable[RankFigures]) -> list[JobStep]:
    """The complete steps of whole captures, keeping those that the most ranks have.

    Steps pair by number. Where a rank repeats a number, as each new torch.profiler does, they pair in order.
    """
    paired: dict[tuple[int, int], JobStep] = {}
    for figures in ranks:
        seen: Counter[int] = Counter()
        for step in figures.steps:
            seen[step.number] += 1
            if step.complete and step.trusted:
                paired.setdefault((seen[step.number], step.number), {})[figures.rank] = step
    most = max(map(len, paired.values()), default=0)
    return [paired[key] for key in sorted(paired) if len(paired[key]) == most]


def job_step_ns(steps: list[JobStep]) -> float:
    """The mean of all ranks, but at least the busiest one's work, as ranks need not wait for one another."""
    mean = fmean(own.duration_ns for step in steps for own in step.values())
    return max(mean, fmean(max(own.busy_ns for own in step.values()) for step in steps))
