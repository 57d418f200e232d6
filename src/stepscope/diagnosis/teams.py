"""What the rules across ranks share: whom to compare, and what is worth saying."""

from __future__ import annotations

from statistics import fmean

from stepscope.analysis.collectives.job import Waiting
from stepscope.analysis.collectives.lateness import Team
from stepscope.analysis.collectives.logged import LEAST_STEPS, Logs, most_logs_of
from stepscope.analysis.job import Job
from stepscope.diagnosis.device_costs import ms
from stepscope.diagnosis.finding import Unavailable
from stepscope.diagnosis.logged_steps import as_traced
from stepscope.diagnosis.savings import reaches

_THRESHOLDS = ((0.25, 0.1e6), (0.10, 2e6), (0.05, 10e6))
_SAME_STEP = 0.02


def has_several_ranks(job: Job) -> bool:
    """Ranks that were traced without a collective do not wait for one another."""
    if len(job.ranks) > 1:
        return job.across is not None
    return job.log is not None and len(job.log.ranks) > 1


def matters(ns: float, step_ns: float) -> bool:
    return reaches(ns, step_ns, _THRESHOLDS)


def whole_captures(job: Job) -> list[Waiting]:
    captures = job.across.captures if job.across else []
    if not all(own.calls.trusted for own in captures):
        raise Unavailable("the trace is not whole (see the warnings)")
    return captures


def comparable(job: Job) -> list[tuple[Team | None, Logs | None]]:
    """Each set of peers, by its traces, its step logs, or both."""
    logs = as_traced(job)
    found: list[tuple[Team | None, Logs | None]] = [(team, most_logs_of(logs, team.ranks)) for team in job.teams]
    if len(job.ranks) > 1:
        if found:
            return found
        if sum(own.sure for own in whole_captures(job)) < 2:
            raise Unavailable("too few collectives could be matched between the ranks")
        if job.across and job.across.peers:
            raise Unavailable("the ranks have no complete step in common")
        raise Unavailable("no two of these ranks do the same work")
    if (everyone := most_logs_of(logs, [own.rank for own in logs])) is None:
        if len(logs) < 2 and job.log and job.log.short_ranks:
            raise Unavailable("the step logs differ in length too much")
        raise Unavailable(f"the step logs have fewer than {LEAST_STEPS} undisturbed steps in common")
    if not (everyone.on_cpu and Logs({own.rank: own for own in logs}).in_lockstep):
        raise Unavailable("that takes traces of several ranks")
    return [(None, everyone)]


def compared_by_rank(job: Job) -> dict[int, list[tuple[Waiting, int]]]:
    """Each complete step of a capture with collectives, as that capture and an index into its steps."""
    steps: dict[int, list[tuple[Waiting, int]]] = {}
    for own in job.across.captures if job.across else ():
        for index, number in enumerate(own.calls.work.numbers.tolist()):
            if (own.calls.rank, own.calls.window, number) in job.compared_steps:
                steps.setdefault(own.calls.rank, []).append((own, index))
    return steps


def step_words(job: Job, ns: float) -> str:
    """A traced step as these rules see it, and why if that is not the report's step time."""
    headline = fmean([step.duration_ns for figures in job.ranks for step in figures.complete_steps] or [ns])
    if abs(ns - headline) <= _SAME_STEP * headline:
        return f"{ms(headline)} step"
    lagging = ns > headline and any(figures.device_time for figures in job.ranks)
    return f"{ms(ns)} step ({'until the device has done its work' if lagging else 'of those compared'})"


def traced_steps(team: Team | None) -> int | None:
    return None if team is None else len(team.numbers)


def caveats(job: Job, steps: int | None, logs: Logs | None = None) -> str:
    """`steps` is how many traced ones it rests on, or None if it rests on `logs`."""
    text = " This rests on a single traced step." if steps == 1 else ""
    logged = len(job.log.ranks) - len(job.log.short_ranks) if job.log else 0
    lacking = steps is None and logs is not None and not logs.whole
    if lacking or (logged if steps is None else len(job.ranks)) < (job.world_size or 0):
        text += " Ranks that were not recorded may be later still, and a fix would then return less."
    if any(notice.kind == "guessed_ranks" for notice in job.notices):
        text += " The ranks' numbers are guessed from the order of their GPUs, as nsys gives none."
    return text
