"""What holds up each rank's host, from its traces and its step log together.

A trace measures a few steps exactly, and sees the device. The log sees all steps, and its samples give the function.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean

from stepscope.analysis.hostcode.figures import CODE, COMPILE, GC, Habit, Habits, Pause, Rhythm
from stepscope.analysis.job import Job
from stepscope.analysis.ranks import RankFigures
from stepscope.analysis.steplog.stretch import GIL_NS, Stretch
from stepscope.diagnosis import shared_pauses
from stepscope.diagnosis.cause import FAR_MORE, SURE_HITS, Cause, Group
from stepscope.diagnosis.logged_steps import as_traced
from stepscope.diagnosis.loop_causes import measure_loop
from stepscope.diagnosis.older_causes import date_causes

_LETS_GO = re.compile(r"time\.sleep|(os|posix|select|socket)\.\w+|\.(read\w*|write\w*|flush|recv\w*|sendall)")
"""Calls that release the GIL, so that samples miss none of them."""
_DUE_HITS = 3
"""Where this many samples are to be expected, none is chance in one run of twenty."""
_LEAST_UNNAMED_NS = 5e6
"""Without a name, a shorter stretch may be the framework's own Python, or another process's turn on the core."""


def find_causes(job: Job) -> Group:
    """For each rank that could be checked."""
    traced = {figures.rank: figures for figures in job.ranks if _pauses(figures) is not None}
    logs = as_traced(job)
    logged = {rank.rank: rank.habits for rank in logs if rank.habits}
    on_device = {rank.rank for rank in job.log.ranks if not rank.on_cpu} if job.log else set()
    on_device |= {each.rank for each in job.ranks if each.device != "cpu" or each.device_time}
    usual = {rank.rank: rank.usual for rank in logs}
    causes = {
        rank: _collected(list(_of_rank(rank, traced.get(rank), logged.get(rank), usual.get(rank), rank in on_device)))
        for rank in sorted(traced.keys() | logged.keys())
    }
    return date_causes(job, causes)


def _pauses(figures: RankFigures) -> list[Pause] | None:
    """Those of the window with the most steps that count; of equals, the last."""
    windows = [step.window for step in figures.complete_steps if step.window in figures.pauses]
    return figures.pauses[max(reversed(dict.fromkeys(windows)), key=windows.count)] if windows else None


def _of_rank(
    rank: int, figures: RankFigures | None, habits: Habits | None, usual: Stretch | None, on_device: bool
) -> Iterator[Cause]:
    pauses = list(_pauses(figures) or ()) if figures else []
    traced_ns = fmean(step.duration_ns for step in figures.complete_steps) if figures else 0
    blank = Cause(rank, CODE, "other", 0.0, habits.usual_ns if habits else traced_ns, on_device, logged=bool(habits))
    waiting = sorted(habits.found if habits else (), key=_precedence)
    for loop in [each for each in pauses if each.calls]:
        pauses.remove(loop)
        yield measure_loop(replace(blank, phase=loop.phase, ns=loop.ns, pause=loop), loop, usual, waiting, traced_ns)
    pauses = shared_pauses.without_collector(pauses, waiting)
    while waiting:
        habit = waiting.pop(0)
        cause = replace(blank, cause=habit.cause, phase=habit.phase, ns=habit.ns, habit=habit)
        if habits and habit.rhythm:
            cause = replace(cause, step_ns=habit.step_ns or habits.step_ns)
        pause = _take_pause(habit, pauses)
        if habits and pause and not habit.rhythm:
            stray = _is_brief(pause) and not habit.sure and habit.hits < SURE_HITS
            cause = replace(cause, pause=pause, doubt="brief" if stray else None)
            sharing = [habit, *shared_pauses.sharers(habit, pause, waiting, pauses)]
            waiting = [each for each in waiting if each not in sharing]
            yield from _divided(_refined(cause, shared_pauses.together(sharing), pause, habits, traced_ns), sharing)
        elif habits and pause and _only_varies(habit, pause):
            ns = max(min(pause.ns, habits.phase_ns[habit.phase]), habit.ns)
            yield replace(blank, phase=habit.phase, ns=ns, habit=replace(habit, ns=ns, rhythm=None), pause=pause)
        elif habit.sure:
            yield from _logged(cause, habit, traced=figures is not None)
    for pause in pauses:
        cause = replace(blank, cause=pause.cause, phase=pause.phase, ns=pause.ns, pause=pause)
        yield from _traced(cause, pause, habits, usual)


def _precedence(habit: Habit) -> tuple[bool, bool, float]:
    """Of the functions that share a pause, the first gives it its name."""
    return not habit.sure, bool(habit.rhythm), -shared_pauses.whole_ns(habit)


def _divided(cause: Cause, habits: list[Habit]) -> list[Cause]:
    if len(habits) == 1:
        return [cause]
    parts = zip(habits, shared_pauses.divide(cause.ns, habits, on_device=cause.on_device), strict=True)
    return [replace(cause, habit=habit, ns=ns, part=ns / cause.ns) for habit, ns in parts if ns]


def _take_pause(habit: Habit, pauses: list[Pause]) -> Pause | None:
    """Without marks, a trace's forward begins at its first operator, and what comes before is in `other`."""
    alike = [each for each in pauses if each.cause in (CODE, habit.cause) and (habit.rhythm or not each.rhythm)]
    if habit.rhythm:
        alike = [each for each in alike if _may_be(each, habit.rhythm, sure=habit.sure)]
    near = [each for each in alike if each.phase == habit.phase]
    near = near or [each for each in alike if habit.sure and "other" in (each.phase, habit.phase)]
    # A few stray samples are no name for a long pause.
    near = [each for each in near if habit.rhythm or habit.ns + 2 * habit.error_ns >= each.ns / 4 or each.inflated]
    if not near:
        return None
    pause = max(near, key=lambda each: (each.cause == habit.cause, shared_pauses.is_named_for(each, habit), each.ns))
    pauses.remove(pause)
    return pause


def _may_be(pause: Pause, rhythm: Rhythm, *, sure: bool) -> bool:
    """What varies much in length can seem periodic to the log, and steady in a few traced steps."""
    frequent = sure and (rhythm.period or pause.steps) < pause.steps and 2 * pause.unbroken_ns > rhythm.each_ns
    return bool(pause.rhythm or frequent) and pause.unbroken_ns < 3 * rhythm.each_ns


def _only_varies(habit: Habit, pause: Pause) -> bool:
    """Every traced step holds far more than what the log sees come and go, which is then only a part of it."""
    steady = habit.cause == CODE and not (pause.rhythm or pause.inflated)
    return steady and habit.rhythm is not None and pause.ns > FAR_MORE * habit.rhythm.each_ns


def _refined(cause: Cause, habit: Habit, pause: Pause, habits: Habits, traced_ns: float) -> Cause:
    """The trace's figure, within what the samples of all steps allow."""
    if habit.cause != CODE or (pause.inflated and habit.hits >= SURE_HITS):
        return replace(cause, ns=min(habit.ns, pause.ns) if cause.on_device else habit.ns)
    sampled, missed = habit.ns + 2 * habit.error_ns, min(GIL_NS / pause.unbroken_ns, 1) * pause.ns
    ns = min(pause.ns, sampled + missed, 1.05 * habits.phase_ns[habit.phase])
    if _LETS_GO.fullmatch(habit.doing or ""):
        # The rest of the pause is Python beside that call, unless the traced steps were longer by as much.
        ns = min(ns, max(sampled, pause.ns - (traced_ns - habits.usual_ns)))
    # Samples that are not sure may be of operators without a name, such as `a @ b`.
    return replace(cause, ns=max(ns, habit.ns - habit.error_ns) if habit.sure and not cause.on_device else ns)


def _logged(cause: Cause, habit: Habit, *, traced: bool) -> Iterator[Cause]:
    rhythm = habit.rhythm
    if rhythm and not cause.ns:
        yield replace(cause, doubt="once")
    elif rhythm:
        # Work that the device has queued hides at most a usual step.
        hidden = cause.on_device * (cause.step_ns - cause.ns) / rhythm.each_ns
        yield replace(cause, ns=cause.ns * max(1 - hidden, 0))
    elif cause.on_device:
        yield from [] if traced else [replace(cause, doubt="hidden")]
    elif habit.cause != CODE or (not traced and habit.hits >= SURE_HITS):
        yield cause


def _traced(cause: Cause, pause: Pause, habits: Habits | None, usual: Stretch | None) -> Iterator[Cause]:
    expected_hits = 0.0
    if habits is not None:
        # The log has seen far more steps, so what comes now and then is for it to tell.
        expected_hits = habits.samples * pause.ns / habits.step_ns
        refuted = expected_hits >= 2 * SURE_HITS and pause.unbroken_ns >= 2 * GIL_NS and not pause.inflated
        if pause.rhythm or pause.cause == COMPILE or refuted:
            return
        cause = replace(cause, ns=min(cause.ns, habits.phase_ns[pause.phase]))
    if _is_brief(pause):
        yield from [] if pause.rhythm else [replace(cause, doubt="brief")]
        return
    times = pause.rhythm.count if pause.rhythm else pause.steps
    # A first compilation looks the same, and so does a busy machine or the start of the recording.
    if times < (3 if pause.cause == COMPILE or (_is_anonymous(pause) and pause.rhythm) else 2) and not (
        pause.named and pause.cause == CODE and not pause.rhythm
    ):
        yield replace(cause, doubt="once")
    elif _is_anonymous(pause) and not cause.on_device and (doubt := _sampling_doubt(pause, expected_hits, usual)):
        yield replace(cause, doubt=doubt)
    else:
        yield cause if cause.ns else replace(cause, doubt="once")


def _sampling_doubt(pause: Pause, expected_hits: float, usual: Stretch | None) -> str | None:
    """A thread that wakes another, as DDP wakes gloo's, can lose its core at the same place in each step.

    One that keeps its core may be running Python, of which samples miss a part."""
    keeps_core = usual is not None and usual.cpu_ns is not None and usual.mean_ns - usual.cpu_ns < pause.ns / 2
    if expected_hits * (1 - keeps_core * GIL_NS / pause.unbroken_ns) < _DUE_HITS:
        return None
    return "unsampled" if keeps_core else "off_core"


def _is_anonymous(pause: Pause) -> bool:
    return pause.cause == CODE and not (pause.named or pause.inflated)


def _is_brief(pause: Pause) -> bool:
    return _is_anonymous(pause) and pause.unbroken_ns < _LEAST_UNNAMED_NS


def _collected(causes: list[Cause]) -> list[Cause]:
    """A function that makes much garbage is one cause, whose name is that of the larger part.

    A loop of operators is not why its function calls for a collection."""
    collector = next((each for each in causes if each.cause == GC and each.habit and not each.doubt), None)
    maker = next((each for each in causes if collector and each.cause == CODE and each.where == collector.where), None)
    if collector is None or maker is None or maker.doubt or (maker.calls and collector.doing):
        return causes
    ns, rest = collector.ns + maker.ns, [each for each in causes if each is not collector and each is not maker]
    return [*rest, replace(collector, ns=ns, beside_ns=maker.ns) if 3 * collector.ns >= ns else replace(maker, ns=ns)]
