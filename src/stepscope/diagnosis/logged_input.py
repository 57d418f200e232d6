"""`input_bound` from the step log, which also sees waits that fall outside the traced steps."""

from __future__ import annotations

import contextlib
import re
from dataclasses import replace
from statistics import fmean

from stepscope.analysis.job import Job
from stepscope.analysis.ranks import RankFigures
from stepscope.analysis.steplog.blame import surely_loads
from stepscope.analysis.steplog.job import JobLog
from stepscope.analysis.steplog.stretch import Place, Stretch, follower
from stepscope.diagnosis import input_bound, slowdown
from stepscope.diagnosis.device_costs import ms
from stepscope.diagnosis.finding import Finding, Unavailable, Verdict
from stepscope.diagnosis.logged import describe, function_at, functions, too_short
from stepscope.diagnosis.logged_steps import as_traced, latest
from stepscope.trace.notices import counted

_LEAST_STEPS = 30
_AS_LONG, _LIKE_PACE = 0.9, 1.1
_LEAST_HITS, _LEAST_NAMING_HITS = 20, 3
_IN_THE_LOADER = re.compile(r"torch\.(utils\.data|_ops|autograd\.profiler)|paddle\.io")
_SURELY_EXPOSED = 0.5
"""The share of a step from which a wait on the host is reported though the log cannot see the device's work."""


def diagnose(job: Job) -> Verdict:
    if job.log is None:
        return input_bound.diagnose(job)
    if not job.ranks:
        return _from_log(job, job.log, traced=False)
    try:
        traced = input_bound.diagnose(job)
    except Unavailable as reason:
        try:
            return _from_log(job, job.log, traced=False)
        except Unavailable:
            raise reason from None
    with contextlib.suppress(Unavailable):
        if not traced.findings:
            logged = _from_log(job, job.log, traced=True)
            return Verdict(logged.findings, traced.notes + logged.notes)
    findings = (_corrected(job, _with_function(job, finding)) for finding in traced.findings)
    return Verdict([finding for finding in findings if finding], traced.notes)


def _with_function(job: Job, finding: Finding) -> Finding:
    """A trace without stacks knows at most which functions the loader calls. Samples show the slow one."""
    worst = max((figures for figures in job.ranks if figures.rank in finding.ranks), key=_traced_stall)
    loading, usual = worst.loading, next((rank.usual for rank in as_traced(job) if rank.rank == worst.rank), None)
    if usual is None or loading is None or loading.mode == "workers" or not (places := _slow_places(usual)):
        return finding
    name = places[0].name
    if len(places) == 1 and name and re.fullmatch(rf"{re.escape(name.text)} \([^()]*\)", finding.where):
        return finding
    return replace(finding, where=_either(places, usual))


def _traced_stall(figures: RankFigures) -> float:
    return fmean(step.breakdown.input_stall_ns for step in figures.complete_steps)


def _slow_places(usual: Stretch) -> list[Place]:
    """The heaviest line of the function that holds most of the data phase, unless that is only the loop.

    A second is of a function that runs Python, and is the slower one if the samples that it misses are in the first.
    """
    missed = {place: ns for place, ns in usual.missed().items() if place.phase == "data"}
    found = functions(
        _evened(usual, missed),
        lambda place: place.phase == "data" and place.name and not _IN_THE_LOADER.match(place.name.call or ""),
    )
    whole = sum(sampled.ns for place, sampled in usual.places.items() if place.phase == "data")
    if not found or found[0][2] < _LEAST_NAMING_HITS or 3 * found[0][1] < whole:
        return []
    (first, most, _), *others = found
    least = most if first in missed else most - sum(missed.values())
    return [first, *[line for line, ns, _ in others if line in missed and ns > least][:1]]


def _evened(usual: Stretch, missed: dict[Place, float]) -> Stretch:
    """Python gets its missed samples. They must not count twice if a call in the same function has had them."""
    times = {place: each.ns + missed.get(place, 0) for place, each in usual.places.items()}
    for run, ns in missed.items():
        call = follower(ns, {place: times[place] for place in times if place.phase == "data" and place not in missed})
        if call and function_at(call) == function_at(run):
            times[call] = max(times[call] - ns, 0)
    heaviest = sorted(times, key=times.__getitem__, reverse=True)
    return replace(usual, places={place: usual.places[place]._replace(ns=times[place]) for place in heaviest})


def _either(places: list[Place], usual: Stretch) -> str:
    return "; or ".join(describe(place, usual) for place in places)


def _corrected(job: Job, finding: Finding) -> Finding | None:
    """On a CPU nothing hides a wait, so the log's many steps say more than the few traced ones."""
    habits = {rank.rank: rank.habits for rank in as_traced(job)}
    traced = [each for each in job.ranks if each.rank in finding.ranks and each.device == "cpu"]
    logged = {each.rank: own for each in traced if (own := habits.get(each.rank)) and own.data_ns is not None}
    seen = max((_traced_stall(each) for each in traced if each.rank in logged), default=0)
    if len(traced) < len(finding.ranks) or not logged or seen < _AS_LONG * max(map(_traced_stall, traced)):
        return finding
    stall = max(_on_short_ranks(job, finding.ranks), *(own.data_ns or 0 for own in logged.values()))
    cost, step_ns = min(finding.cost_ms * 1e6 + max(stall - seen, 0), stall), next(iter(logged.values())).step_ns
    if abs(cost / 1e6 - finding.cost_ms) < 0.05 * finding.cost_ms:
        return finding
    if not input_bound.is_worth_reporting(cost, step_ns):
        return None
    more = f" The cost goes by the step log, where the mean wait is {ms(stall)} of a {ms(step_ns)} step."
    return replace(finding, cost_ms=cost / 1e6, cost_share=min(cost / step_ns, 1), evidence=finding.evidence + more)


def _on_short_ranks(job: Job, ranks: list[int]) -> float:
    """The longest wait in the short logs of these ranks, if the others' steps still have room for it."""
    assert job.log is not None
    short = (own.steady_data_ns or 0 for own in job.log.ranks if own.rank in job.log.short_ranks and own.rank in ranks)
    steps = (own.steady for own in as_traced(job))
    room = min(each.mean_ns - max(each.cpu_ns or 0, each.unhindered_ns) + each.phases.get("data", 0) for each in steps)
    return max((ns for ns in short if _AS_LONG * ns <= room), default=0)


def _from_log(job: Job, log: JobLog, *, traced: bool) -> Verdict:
    """`traced` if traces were checked, and showed no such wait."""
    ranks = latest(job, _LEAST_STEPS)
    if not ranks:
        raise Unavailable(too_short(log, _LEAST_STEPS))
    stalls = {rank.rank: rank.steady_data_ns or 0 for rank in ranks}
    worst = max(ranks, key=lambda rank: stalls[rank.rank])
    if all(rank.steady_data_ns is None for rank in ranks):
        raise Unavailable('the step log shows no data phase; put stepscope.mark("data") around your loading')
    # The one longest wait, which the stalls leave out, is in the step of each rank that waited for it.
    longest = {rank.rank: rank.usual.phases.get("data", 0) - stalls[rank.rank] for rank in ranks}
    busy = {rank.rank: rank.usual.unhindered_ns - longest[rank.rank] for rank in ranks}
    own_step_ns, stall = max(worst.usual.mean_ns - max(longest.values()), busy[worst.rank]), stalls[worst.rank]
    step_ns = max(fmean(rank.usual.mean_ns for rank in ranks) - max(longest.values()), own_step_ns, *busy.values())
    cost = max(busy.values()) - max(busy[rank] - stalls[rank] for rank in busy)
    if not input_bound.is_worth_reporting(cost, step_ns):
        return Verdict([], [])
    cost = min(cost, max(busy.values()) - _left_on_short_ranks(log, step_ns, _LEAST_STEPS))
    places = {place: sampled for place, sampled in worst.usual.places.items() if place.phase == "data"}
    workers = any(figures.loading and figures.loading.mode == "workers" for figures in job.ranks)
    workers |= any("multiprocessing" in (place.name.call or "").lower() for place in places if place.name)
    if workers and cost < input_bound.HAND_OVER_NS:
        return Verdict([], [])
    estimated = "data" in worst.usual.estimated
    if estimated and sum(sampled.hits for sampled in places.values()) < _LEAST_HITS:
        raise Unavailable('the step log has too few stack samples; put stepscope.mark("data") around your loading')
    if (slowed := slowdown.found(job)) and slowed.phase == "data":
        return Verdict([], [])  # the wait is that finding's
    evidence = (
        f"{f'On rank {worst.rank}, the' if len(log.ranks) > 1 else 'The'} loop waited for a batch for "
        f"{'about ' if estimated else ''}{ms(stall)} of each {ms(own_step_ns)} step "
        f"(the step log's mean of {counted(worst.usual.steps, 'step')}{', from stack samples' if estimated else ''})."
    )
    if traced:
        evidence += " The traced steps show no such wait, so it may come only now and then."
    if not input_bound.is_worth_reporting(max(busy.values()) - _left_on_short_ranks(log, step_ns, 1), step_ns):
        return Verdict([], [f"{evidence} A rank with a short log was as busy in it, so a fix may return nothing."])
    if not worst.on_cpu:
        evidence += " The device's work may hide some of this, which a trace of such steps would show."
        loading_ns = sum(sampled.ns for place, sampled in places.items() if surely_loads(place))
        if traced or min(cost, loading_ns) < _SURELY_EXPOSED * step_ns:
            return Verdict([], [evidence])
    finding = Finding(
        kind=input_bound.KIND,
        title="The step waits for data",
        ranks=input_bound.waiting_ranks(stalls, step_ns),
        phase="data",
        where=_either(_slow_places(worst.usual) or [max(places, key=lambda each: places[each].ns)], worst.usual)
        if places
        else "the data phase",
        cost_ms=cost / 1e6,
        cost_share=cost / step_ns,
        evidence=evidence,
        advice=input_bound.ADVICE[None],
    )
    return Verdict([finding], [])


def _left_on_short_ranks(log: JobLog, step_ns: float, least_steps: int) -> float:
    """What they do besides loading. A log of steps at another pace, such as the warm-up's, says nothing of these."""
    short = (own.steady for own in log.ranks if own.rank in log.short_ranks)
    alike = (each for each in short if each.steps >= least_steps and each.mean_ns <= _LIKE_PACE * step_ns)
    return max((each.unhindered_ns - each.phases.get("data", 0) for each in alike), default=0.0)
