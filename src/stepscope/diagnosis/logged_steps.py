"""Which of a log's steps the rules judge by. A mean across a change of pace is a pace that the job never had."""

from __future__ import annotations

from dataclasses import replace

from stepscope.analysis.hostcode.figures import CODE, Habit, Habits
from stepscope.analysis.hostcode.habits import MOST_FUNCTIONS
from stepscope.analysis.hostcode.sorts import same_function
from stepscope.analysis.job import Job
from stepscope.analysis.steplog.job import Contrast, JobLog
from stepscope.analysis.steplog.ranks import RankLog
from stepscope.diagnosis import slowdown
from stepscope.diagnosis.cause import SURE_HITS

_LEAST_PERIOD = 3
"""Steps. What comes more often may move the median, and so be the slowdown itself."""
_PERIODS_TO_TELL = 3
_ENOUGH_SINCE = 100
"""Steps after a recovery."""
_SAME_PACE = 0.1


def as_traced(job: Job) -> list[RankLog]:
    """On the side of a slowdown that the traces are of. Without traces, before it, so that it does not count twice."""
    if (log := job.log) is None:
        return []
    if (finding := slowdown.found(job)) is None:
        return _whole(log, _without_slowdown(log))
    if slowdown.is_traced(job, finding.first_step or 0):
        return _whole(log, _filled(log, log.after, log.before))
    return _whole(log, _filled(log, _earlier(log, finding.where), log.after))


def since_judged(job: Job) -> list[RankLog]:
    """The steps after a change of pace, if `as_traced` may hold those before it."""
    if (log := job.log) is None or log.turn is None:
        return []
    if finding := slowdown.found(job):
        return [] if slowdown.is_traced(job, finding.first_step or 0) else _whole(log, log.after)
    return _whole(log, log.after) if log.turn.change.ended else []


def latest(job: Job, least_steps: int) -> list[RankLog]:
    """For each rank with that many undisturbed steps at one pace, the latest such.

    What a slowdown adds to the wait for data is its own, so then only the steps before it count."""
    if (log := job.log) is None:
        return []

    def enough(ranks: list[RankLog]) -> list[RankLog]:
        return [own for own in _whole(log, ranks) if own.calm_steps >= least_steps]

    if slowdown.found(job) is None:
        return enough(_without_slowdown(log))
    if any(map(_loads_longer, log.contrasts)):
        return enough(log.before)
    return _filled(log, enough(log.after), enough(log.before))


def _loads_longer(contrast: Contrast) -> bool:
    before, after = (side.phases.get("data", 0) for side in (contrast.before, contrast.after))
    return after - before > max(0.1 * after, 0.02 * contrast.after.mean_ns)


def _filled(log: JobLog, side: list[RankLog], other: list[RankLog]) -> list[RankLog]:
    """A rank that waits for no other may have steps on one side only. A log that stopped is of another time."""
    running = (own for own in other if not side or own.rank not in log.stopped_ranks)
    by_rank = {own.rank: own for own in (*running, *side)}
    return [by_rank[rank] for rank in sorted(by_rank)]


def _whole(log: JobLog, ranks: list[RankLog]) -> list[RankLog]:
    return [own for own in ranks if own.rank not in log.short_ranks]


def _without_slowdown(log: JobLog) -> list[RankLog]:
    """A spell that has ended is left out. A turn that is no finding may be the machine's, and cuts less."""
    if log.turn is None:
        return log.ranks
    if log.turn.change.ended:
        return _beside_spell(log)
    later = {own.rank: own.habits for own in log.after}
    return [replace(own, habits=later.get(own.rank, own.habits)) for own in log.ranks]


def _beside_spell(log: JobLog) -> list[RankLog]:
    """Means are of both sides if they have one pace, as one side may hold too few of what comes seldom."""
    sides = (_recovered(log), log.before) if _has_settled(log) else (_earlier(log, None), log.after)
    ranks, paces = _filled(log, *sides), {own.rank: own.usual.median_ns for own in log.before}
    if any(abs(own.usual.median_ns / paces[own.rank] - 1) > _SAME_PACE for own in log.after if paces.get(own.rank)):
        return ranks
    around = {own.rank: own for own in log.around}
    return [replace(around[own.rank], habits=own.habits) for own in ranks]


def _has_settled(log: JobLog) -> bool:
    before, after = (max((own.calm_steps for own in side), default=0) for side in (log.before, log.after))
    return after >= min(before, _ENOUGH_SINCE)


def _earlier(log: JobLog, slowed_in: str | None) -> list[RankLog]:
    later = {own.rank: own.habits for own in log.after}
    return [replace(own, habits=_still(own.habits, later.get(own.rank), slowed_in)) for own in log.before]


def _recovered(log: JobLog) -> list[RankLog]:
    earlier = {own.rank: own.habits for own in log.before}
    return [replace(own, habits=_with_rare(own.habits, earlier.get(own.rank))) for own in log.after]


def _with_rare(later: Habits | None, earlier: Habits | None) -> Habits | None:
    """With the earlier habits that come too seldom to show their period since."""
    if earlier is None or later is None:
        return later or earlier
    rare = [replace(each, step_ns=earlier.step_ns) for each in earlier.found if _is_too_rare(each, later)]
    steady = [each for each in later.found if not each.rhythm]
    rare = [each for each in rare if not _among(each, steady)]
    return replace(later, found=[*(each for each in later.found if not _among(each, rare)), *rare])


def _still(earlier: Habits | None, later: Habits | None, slowed_in: str | None) -> Habits | None:
    """The earlier habits that have lasted, with what comes now and then as it does since."""
    if earlier is None or later is None:
        return earlier
    steady = [each for each in earlier.found if not each.rhythm]
    periodic = [
        replace(each, step_ns=later.step_ns)
        for each in later.found
        if each.rhythm and (each.rhythm.period or 0) >= _LEAST_PERIOD and not _among(each, steady)
        if _among(each, earlier.found) or not same_function(each.where, slowed_in)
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
    if _is_too_rare(habit, later):
        return False
    return habit.cause != CODE or later.samples * habit.ns / later.step_ns >= 2 * SURE_HITS


def _is_too_rare(habit: Habit, later: Habits) -> bool:
    return habit.rhythm is not None and later.steps < _PERIODS_TO_TELL * (habit.rhythm.period or 0)


def _stopped(habit: Habit) -> Habit | None:
    return replace(habit, ns=0.0, rhythm=replace(habit.rhythm, period=None, since=None)) if habit.rhythm else None
