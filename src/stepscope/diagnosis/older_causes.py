"""Tells which of the causes that are measured after a slowdown were there before it, and so are no part of it."""

from __future__ import annotations

import math
from dataclasses import replace

from stepscope.analysis.hostcode.figures import CODE, Habit
from stepscope.analysis.hostcode.sorts import function_name, same_function
from stepscope.analysis.job import Job
from stepscope.diagnosis import slowdown
from stepscope.diagnosis.cause import Cause, Group, is_well_sampled

_Key = tuple[str, str, str]


def date_causes(job: Job, causes: Group) -> Group:
    """For all ranks at once, since one rank's samples from before may miss a function by chance."""
    finding = slowdown.found(job)
    if job.log is None or finding is None or not slowdown.is_traced(job, finding.first_step or 0):
        return causes
    now: dict[_Key, list[Cause]] = {}
    for cause in (each for own in causes.values() for each in own):
        if cause.habit and not same_function(cause.where, finding.where):
            now.setdefault(_key(cause.habit), []).append(cause)
    before: dict[_Key, dict[int, Habit]] = {}
    for log in job.log.before:
        for habit in log.habits.found if log.habits else ():
            before.setdefault(_key(habit), {})[log.rank] = habit
    limits = {
        id(each): ns
        for key, own in now.items()
        for each, ns in zip(own, _limits(own, before.get(key, {})), strict=False)
    }
    return {
        rank: [_as_before(each, limits[id(each)], before) if id(each) in limits else each for each in own]
        for rank, own in causes.items()
    }


def _as_before(cause: Cause, limit: float, before: dict[_Key, dict[int, Habit]]) -> Cause:
    """A function that calls for collections may have begun to make objects only with the slowdown."""
    maker = before.get((CODE, cause.phase, function_name(cause.where)), {}).get(cause.rank)
    beside_ns = min(cause.beside_ns, maker.ns + 2 * maker.error_ns if maker else 0)
    return replace(cause, ns=min(cause.ns - cause.beside_ns, limit) + beside_ns, beside_ns=beside_ns, older=True)


def _key(habit: Habit) -> _Key:
    return (CODE, habit.phase, function_name(habit.where or "")) if habit.cause == CODE else (habit.cause, "", "")


def _limits(causes: list[Cause], before: dict[int, Habit]) -> list[float]:
    """The most that each can have been before; the rest is the slowdown's. Empty if that may be over half of all.

    As in the habits, a collector's time here is without the making of the objects."""
    habits = {each.rank: before[each.rank] for each in causes if each.rank in before}
    total = sum(each.ns for each in habits.values())
    most = total + 2 * math.hypot(*(each.error_ns for each in habits.values()))
    if not (0 < sum(each.ns - each.beside_ns for each in causes) <= 2 * most and is_well_sampled(causes)):
        return []
    own = {rank: habit.ns + 2 * habit.error_ns for rank, habit in habits.items()}
    return [own.get(each.rank, total / len(causes)) for each in causes]
