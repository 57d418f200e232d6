"""Divides a traced pause among functions. A trace without stacks sees one pause where samples see several."""

from __future__ import annotations

import math
from dataclasses import replace

from stepscope.analysis.hostcode.figures import CODE, GC, Habit, Pause
from stepscope.analysis.hostcode.sorts import same_function
from stepscope.analysis.steplog.stretch import missed_of_run

_LEAST_HITS = 3
_LEAST_PART = 0.1
"""Of the pause."""


def is_named_for(pause: Pause, habit: Habit) -> bool:
    return pause.named and same_function(pause.where, habit.where)


def whole_ns(habit: Habit) -> float:
    """With what samples miss of a run of Python."""
    steady_python = _is_steady(habit) and not habit.doing
    return habit.ns + steady_python * missed_of_run(habit.ns, habit.hits)


def _is_steady(habit: Habit) -> bool:
    return habit.cause == CODE and habit.sure and not habit.rhythm


def _fits(habit: Habit, pause: Pause, room: float) -> bool:
    return _is_steady(habit) and habit.hits >= _LEAST_HITS and _LEAST_PART * pause.ns <= habit.ns <= 2 * room


def without_collector(pauses: list[Pause], habits: list[Habit]) -> list[Pause]:
    """The log times collections exactly, so they come off a pause that they share with a function."""
    collector = next((each for each in habits if each.cause == GC and each.is_placed and not each.rhythm), None)
    if collector is None or any(each.cause == GC for each in pauses):
        return pauses
    steady = [each for each in pauses if (each.cause, each.phase, each.rhythm) == (CODE, collector.phase, None)]
    pause = max(steady, key=lambda each: (is_named_for(each, collector), each.ns), default=None)
    if pause is None or (pause.named and not is_named_for(pause, collector)):
        return pauses
    room = pause.ns - collector.ns
    beside = [each for each in habits if each.phase == collector.phase and _fits(each, pause, room)]
    # A device may hide the collection, which is then no part of the pause.
    if not any(each.ns - 2 * each.error_ns <= 1.1 * room for each in beside):
        return pauses
    parts = replace(pause, cause=GC, ns=collector.ns), replace(pause, ns=pause.ns - collector.ns)
    return [*(each for each in pauses if each is not pause), *parts]


def sharers(first: Habit, pause: Pause, others: list[Habit], free: list[Pause]) -> list[Habit]:
    """Those of `others` for which the pause has room beside `first`, and that have none of the `free` ones."""
    if not _is_steady(first):
        return []
    found, room = [], pause.ns - first.ns + first.error_ns
    for habit in others:
        has_own = any(each.cause == CODE and is_named_for(each, habit) for each in free)
        if habit.phase == first.phase and _fits(habit, pause, room) and not has_own:
            found.append(habit)
            room -= habit.ns
    return found


def together(habits: list[Habit]) -> Habit:
    """As if they were one function. It is in one call only if they all are."""
    first = habits[0]
    return replace(
        first,
        ns=sum(each.ns for each in habits),
        hits=sum(each.hits for each in habits),
        error_ns=math.hypot(*(each.error_ns for each in habits)),
        doing=first.doing if all(each.doing == first.doing for each in habits) else None,
    )


def divide(ns: float, habits: list[Habit], *, on_device: bool) -> list[float]:
    """A device hides as much of the rest after the longest is gone, so there that one returns all of its time."""
    times = [whole_ns(each) for each in habits]
    if not on_device or ns >= sum(times):
        return [ns * each / sum(times) for each in times]
    return [min(each, max(ns - sum(times[:index]), 0)) for index, each in enumerate(times)]
