"""Which of a log's steps the rules judge by. A mean across a change of pace is a pace that the job never had."""

from __future__ import annotations

from dataclasses import replace

from stepscope.analysis.hostcode.figures import CODE, Habit, Habits
from stepscope.analysis.hostcode.habits import MOST_FUNCTIONS
from stepscope.analysis.hostcode.sorts import same_function
from stepscope.analysis.job import Job
from stepscope.analysis.steplog.job import JobLog
from stepscope.analysis.steplog.ranks import RankLog
from stepscope.diagnosis import slowdown
from stepscope.diagnosis.cause import SURE_HITS
from stepscope.diagnosis.finding import Finding

_LEAST_PERIOD = 3
"""Steps. What comes more often may move the median, and so be the slowdown itself."""
_PERIODS_TO_TELL = 3


def as_traced(job: Job) -> list[RankLog]:
    """On the side of a slowdown that the traces are of. Without traces, before it, so that it does not count twice."""
    if (log := job.log) is None:
        return []
    if (finding := slowdown.found(job)) is None:
        return _whole(log, _without_slowdown(log))
    if slowdown.is_traced(job, finding.first_step or 0):
        return _whole(log, log.after)
    later = {rank.rank: rank.habits for rank in log.after}
    return [replace(own, habits=_still(own.habits, later.get(own.rank), finding)) for own in _whole(log, log.before)]


def latest(job: Job, least_steps: int) -> list[RankLog]:
    """At the job's present pace, or failing that the one before. Only ranks with that many undisturbed steps of it."""
    if (log := job.log) is None:
        return []
    choices = [log.after, log.before] if slowdown.found(job) else [_without_slowdown(log)]
    enough = ([own for own in _whole(log, ranks) if own.calm_steps >= least_steps] for ranks in choices)
    return next(filter(None, enough), [])


def _whole(log: JobLog, ranks: list[RankLog]) -> list[RankLog]:
    return [own for own in ranks if own.rank not in log.short_ranks]


def _without_slowdown(log: JobLog) -> list[RankLog]:
    """Beside a spell that has ended, the longer side. A turn that is no finding may be the machine's, and cuts less."""
    if log.turn is None:
        return log.ranks
    if log.turn.change.ended:
        return max(log.after, log.before, key=lambda side: sum(own.calm_steps for own in side))
    later = {own.rank: own.habits for own in log.after}
    return [replace(own, habits=later.get(own.rank, own.habits)) for own in log.ranks]


def _still(earlier: Habits | None, later: Habits | None, finding: Finding) -> Habits | None:
    """The earlier habits that have lasted, with what comes now and then as it does since."""
    if earlier is None or later is None:
        return earlier
    steady = [each for each in earlier.found if not each.rhythm]
    periodic = [
        replace(each, step_ns=later.step_ns)
        for each in later.found
        if each.rhythm and (each.rhythm.period or 0) >= _LEAST_PERIOD and not _among(each, steady)
        if _among(each, earlier.found) or not same_function(each.where, finding.where)
    ]
    kept = [each for each in earlier.found if not _among(each, periodic)]
    lasting = [each if _among(each, later.found) or not _would_show(each, later) else _stopped(each) for each in kept]
    return replace(earlier, found=[*filter(None, lasting), *periodic])


def _among(habit: Habit, others: list[Habit]) -> bool:
    return any(
        each.cause == habit.cause and (habit.cause != CODE or same_function(each.where, habit.where)) for each in others
    )


def _would_show(habit: Habit, later: Habits) -> bool:
    if habit.cause == CODE and sum(each.cause == CODE for each in later.found) >= MOST_FUNCTIONS:
        return False
    if habit.rhythm and later.steps < _PERIODS_TO_TELL * (habit.rhythm.period or 0):
        return False
    return habit.cause != CODE or later.samples * habit.ns / later.step_ns >= 2 * SURE_HITS


def _stopped(habit: Habit) -> Habit | None:
    return replace(habit, ns=0.0, rhythm=replace(habit.rhythm, period=None, since=None)) if habit.rhythm else None
