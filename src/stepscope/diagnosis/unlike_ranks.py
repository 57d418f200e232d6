"""Ranks that lose time in different code: which of it is whose, and how much of one's loss the others hide."""

from __future__ import annotations

import math
from dataclasses import replace
from statistics import fmean, median
from typing import NamedTuple

from stepscope.analysis.hostcode.figures import CODE, Habits
from stepscope.analysis.hostcode.habits import MOST_FUNCTIONS
from stepscope.analysis.hostcode.sorts import function_name, is_within, same_function
from stepscope.analysis.job import Job
from stepscope.analysis.pairing import pair_steps
from stepscope.diagnosis.cause import ALIKE, Cause, Group, is_well_sampled
from stepscope.diagnosis.logged_steps import as_traced

_SCATTER = 0.2
"""Of a step's work. Ranks that do the same differ by this much in a few steps."""


class Rival(NamedTuple):
    """What another rank loses in each step, and the rank of a finding does not."""

    rank: int
    ns: float
    where: str | None
    """None is the wait for data."""


class UnlikeRanks:
    def __init__(self, job: Job, causes: Group) -> None:
        self._job, self._causes = job, causes
        self._traced = {figures.rank for figures in job.ranks if figures.pauses}
        self._habits: dict[int, list[Habits]] = {}
        for log in (job.log.after + job.log.before or job.log.ranks) if job.log else ():
            self._habits.setdefault(log.rank, []).extend([log.habits] if log.habits else [])

    def divide(self, group: Group) -> list[Group]:
        """Into what some ranks run on top, and what all run. Any other difference leaves the group whole.

        Functions that run side by side on different ranks hide one another, so only a fix of all returns the time."""
        functions: dict[str, Group] = {}
        for rank, own in group.items():
            for cause in (each for each in own if each.has_name):
                functions.setdefault(function_name(cause.where), {}).setdefault(rank, []).append(cause)
        only_some = [runs for runs in functions.values() if self._is_of_some(runs, group)]
        if not only_some or any(runs.keys() != only_some[0].keys() for runs in only_some):
            return [group]
        moved = {id(cause) for runs in only_some for own in runs.values() for cause in own}
        extra = {rank: [each for each in group[rank] if id(each) in moved] for rank in only_some[0]}
        rest = {rank: [each for each in own if id(each) not in moved] for rank, own in group.items()}
        totals = {rank: sum(each.ns for each in own) for rank, own in rest.items()}
        usual = median(ns for rank, ns in totals.items() if rank not in extra)
        for rank, own in extra.items():
            hidden_ns = max(usual - totals[rank], 0)
            if 2 * hidden_ns > sum(each.ns for each in own) or not totals[rank] >= ALIKE * usual > 0:
                return [group]
            own[0] = replace(own[0], hidden_ns=hidden_ns)
        return [extra, rest]

    def _is_of_some(self, runs: Group, group: Group) -> bool:
        """Among many ranks, a few have no samples of a function by chance."""
        causes = [own[0] for own in runs.values()]
        lacking = sum(self._lacks(rank, causes[0]) for rank in group.keys() - runs.keys())
        return 4 * lacking >= len(group) and is_well_sampled(causes)

    def _lacks(self, rank: int, cause: Cause) -> bool:
        """Whether that rank's data would show another's cause, and does not."""
        alike = [each for each in self._causes[rank] if each.phase == cause.phase and not each.rhythm]
        if 2 * sum(each.ns for each in alike if not each.has_name) >= cause.ns:
            return False
        if cause.calls:  # only a trace shows a loop
            return rank in self._traced and not any(each.calls for each in alike)
        if cause.habit is None:  # frames may give all of the time to the function's caller
            related = sum(each.ns for each in alike if _may_call(each, cause) or _may_call(cause, each))
            return 2 * related < cause.ns and not any(same_function(each.where, cause.where) for each in alike)
        own, theirs = (self._habits.get(each, []) for each in (rank, cause.rank))
        if not own or any(sum(habit.cause == CODE for habit in each.found) >= MOST_FUNCTIONS for each in own):
            return False
        if any(same_function(habit.where, cause.where) for each in own for habit in each.found):
            return False
        return 2 * sum(each.samples for each in own) >= sum(each.samples for each in theirs)

    def without(self, cause: Cause, ranks: list[int]) -> list[int]:
        """Those of `ranks` that are known not to have it."""
        known = cause.has_name and is_well_sampled([cause])
        return [rank for rank in ranks if known and rank != cause.rank and self._lacks(rank, cause)]

    def rival(self, own: Cause, ns: float, faulty: list[int]) -> Rival | None:
        """The largest steady loss of a rank without `own`, if `own`'s rank does not have it and it is `ns` / 4."""
        unlike = (self._causes.keys() - set(faulty)) | set(self.without(own, faulty))
        stalls = {
            figures.rank: median(step.breakdown.input_stall_ns for step in figures.complete_steps)
            for figures in self._job.ranks
            if figures.complete_steps
        }
        least = stalls.get(own.rank, math.inf) + ns / 4
        rivals = [Rival(rank, stall, None) for rank, stall in stalls.items() if rank in unlike and stall >= least]
        for cause in (each for rank in sorted(unlike) for each in self._causes[rank]):
            steady = cause.has_name and not (cause.doubt or cause.rhythm or cause.phase == "data")
            if steady and cause.ns >= ns / 4 and is_well_sampled([cause]) and self._lacks(own.rank, cause):
                rivals.append(Rival(cause.rank, cause.ns, cause.where))
        return max(rivals, key=lambda each: each.ns, default=None)

    def slack(self, rank: int, phase: str, ns: float, faulty: set[int]) -> float:
        """How much of a rank's lost time the others' own work would hide anyway."""
        busy: list[dict[int, float]] = [
            {each: own.busy_ns for each, own in step.items()}
            for step in pair_steps(self._job.ranks)
            if rank in step and not step.keys() <= faulty
        ]
        if not busy and self._job.log is not None and phase != "backward":
            logged = {each.rank: each.usual.unhindered_ns for each in as_traced(self._job)}
            busy = [logged] if rank in logged and not logged.keys() <= faulty else []
        if not busy:
            return 0.0
        others = [max(work for each, work in step.items() if each not in faulty) for step in busy]
        lead = max(step[rank] - other for step, other in zip(busy, others, strict=True))
        return ns - max(lead, 0) if ns - lead > _SCATTER * fmean(others) + 0.25 * ns else 0.0


def _may_call(caller: Cause, callee: Cause) -> bool:
    """Or is the same function. A place leaves out a caller that is a module's own code."""
    return caller.where.startswith("<module>") or is_within(callee.where, caller.where)
