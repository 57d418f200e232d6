"""`slow_host_code`, `gc_pause` and `recompile`: the host is busy, or asleep, and no operator runs."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

from stepscope.analysis.hostcode.figures import CODE, COMPILE, GC
from stepscope.analysis.hostcode.sorts import same_function
from stepscope.analysis.job import Job
from stepscope.diagnosis import host_words
from stepscope.diagnosis.cause import ALIKE, SURE_HITS, Cause, Group
from stepscope.diagnosis.claims import CAUSES
from stepscope.diagnosis.finding import Claim, Finding, Unavailable, Verdict
from stepscope.diagnosis.host_causes import find_causes
from stepscope.diagnosis.input_bound import is_worth_reporting
from stepscope.diagnosis.logged_steps import as_traced
from stepscope.diagnosis.unlike_ranks import UnlikeRanks

KINDS = {CODE: "slow_host_code", GC: "gc_pause", COMPILE: "recompile"}

_MOST_NOTES = 2
_LEAST_NOTED_NS = 50e6


def slow_host_code(job: Job) -> Verdict:
    return _diagnose(job, CODE)


def gc_pause(job: Job) -> Verdict | None:
    return _if_seen(job, GC)


def recompile(job: Job) -> Verdict | None:
    return _if_seen(job, COMPILE)


def _if_seen(job: Job, cause: str) -> Verdict | None:
    """Only some traces record these, so without a log their absence shows nothing."""
    try:
        verdict = _diagnose(job, cause)
    except Unavailable:
        return None
    logged = job.log is not None and any(rank.habits for rank in job.log.ranks)
    return verdict if logged or verdict.findings or verdict.notes else None


def _diagnose(job: Job, cause: str) -> Verdict:
    by_rank = find_causes(job)
    if not by_rank:
        raise Unavailable("that takes a whole trace of a complete step, with operators, or a step log of 5 steps")
    # input_bound answers for the data phase.
    causes = [c for own in by_rank.values() for c in own if c.cause == cause and (cause != CODE or c.phase != "data")]
    groups: dict[tuple[str, bool, bool] | None, Group] = {}
    for each in sorted(causes, key=lambda each: -each.ns):
        if each.doubt is None and each.ns > 0:
            key = (each.phase, each.rhythm is None, each.older) if cause == CODE else None
            groups.setdefault(key, {}).setdefault(each.rank, []).append(each)
    unnamed = [each for each in causes if each.doubt in ("brief", "unsampled", "off_core")]
    findings, claims, counted, unlike = [], [], set[int](), UnlikeRanks(job, by_rank)
    logged = {own.rank for own in as_traced(job) if own.habits} if groups else set()
    for sort, whole in groups.items():
        nameless = [each for each in unnamed if sort and sort[:2] == (each.phase, True)]
        parts = unlike.divide(whole) if sort and sort[1] else [whole]
        # A few traced steps cannot show that a rank is without what a log sees come and go.
        is_logged_rhythm = all(each.habit and each.rhythm for own in whole.values() for each in own)
        checked = logged if is_logged_rhythm else by_rank.keys()
        found = list(_findings(unlike, parts, nameless, checked))
        if not found and len(parts) > 1:  # each part may be too small alone
            found = list(_findings(unlike, [whole], nameless, checked))
        for finding, group, joined in found:
            findings.append(finding)
            counted.update(map(id, joined))
            phase, apart = finding.phase if cause == CODE else None, _other_kinds(group, by_rank)
            claims.append([Claim(finding.ranks, phase, CAUSES[KINDS[cause]], finding.cost_ms, apart)])
    rest = [each for each in causes if id(each) not in counted]
    return Verdict(findings, _notes(rest, several=len(by_rank) > 1), claims)


def _findings(
    unlike: UnlikeRanks, groups: list[Group], unnamed: list[Cause], checked: Collection[int]
) -> Iterator[tuple[Finding, Group, list[Cause]]]:
    """Each with its group, and those of `unnamed` that it counts."""
    for group in groups:
        joined = _join_alike(group, unnamed)
        if finding := _finding(unlike, group, checked):
            yield finding, group, joined


def _other_kinds(group: Group, by_rank: Group) -> list[str]:
    """Those whose time this is not.

    A function's own time, by samples or frames, holds no compiling, and no collection that is placed elsewhere."""
    own = max(group.values(), key=lambda own: sum(each.ns for each in own))
    worst, kinds = own[0], ["slowdown"] if own[0].older else []
    if worst.cause != CODE:
        outside = all(each.phase != "data" and (each.habit is None or each.habit.is_placed) for each in own)
        return [*kinds, "input_bound"] if outside else kinds
    if not (worst.calls or (worst.habit.sure and worst.habit.hits >= SURE_HITS if worst.habit else worst.has_name)):
        return kinds
    collectors = [each.habit for each in by_rank[worst.rank] if each.cause == GC and each.habit]
    # A loop's time includes the collections that its function sets off without calling for them.
    within = [each for each in collectors if worst.calls and not each.doing and same_function(each.where, worst.where)]
    apart = not within and all(each.is_placed for each in collectors)
    return [*kinds, KINDS[COMPILE], KINDS[GC]] if apart else [*kinds, KINDS[COMPILE]]


def _join_alike(group: Group, unnamed: list[Cause]) -> list[Cause]:
    """Samples name a short pause on some ranks only. One whose trace has as much is not waiting for those."""
    most = max(sum(each.ns for each in own) for own in group.values())
    traced = max(sum(map(_traced_ns, own)) for own in group.values())
    joined = []
    for each in unnamed:
        known = sum(other.ns for other in group.get(each.rank, ()))
        if 3 * known < most and known + _traced_ns(each) >= ALIKE * traced:
            ns = min(each.ns, most - known - 1)  # so that the finding keeps its name
            group.setdefault(each.rank, []).append(replace(each, ns=ns, doubt=None))
            joined.append(each)
    return joined


def _traced_ns(cause: Cause) -> float:
    return max(cause.ns, cause.part * cause.pause.ns if cause.pause else 0)


def _finding(unlike: UnlikeRanks, group: Group, checked: Collection[int]) -> Finding | None:
    totals = {rank: sum(each.ns for each in own) for rank, own in group.items()}
    most = max(totals.values())
    ranks = sorted(rank for rank, ns in totals.items() if 3 * ns >= most)
    worst = group[max(totals, key=totals.__getitem__)]
    alone = len(ranks) < len(checked)
    cost, step_ns = most, worst[0].step_ns
    lesser = {rank: ns for rank, ns in totals.items() if 3 * ns < most and is_worth_reporting(ns, step_ns)}
    steady = worst[0].rhythm is None
    if alone and steady:
        hidden = most - max(totals[rank] - group[rank][0].hidden_ns for rank in ranks)
        cost -= max([unlike.slack(worst[0].rank, worst[0].phase, most, set(ranks)), hidden, *lesser.values()])
    if len(ranks) > 1:
        # The slowest sets the pace, but the largest of many estimates is too large.
        typical = sorted(totals[rank] for rank in ranks)[len(ranks) * 3 // 4]
        cost *= _apart([group[rank][0] for rank in ranks]) * typical / most
    if not is_worth_reporting(cost, step_ns):
        return None
    rival = unlike.rival(worst[0], most, [*ranks, *lesser]) if steady else None
    different = unlike.without(worst[0], ranks) if steady else []
    late = alone and worst[0].cause == CODE
    # A log that is too short for the rule on slowdowns can still show when one function began.
    since = worst[0].rhythm.since if worst[0].rhythm and worst[0].cause == CODE else None
    kind, title = "straggler" if late else KINDS[worst[0].cause], host_words.title(worst[0], ranks if late else None)
    return Finding(
        kind=kind if since is None else "slowdown",
        title=title if since is None else f"Steps are slower from about step {since}",
        first_step=since,
        ranks=ranks,
        phase=worst[0].phase,
        where=worst[0].where,
        cost_ms=cost / 1e6,
        cost_share=min(cost / step_ns, 1),
        evidence=host_words.evidence(worst, ranks, lesser, len(checked), cost, rival, different),
        advice=host_words.advice(worst[0], alone=alone),
    )


def _apart(causes: list[Cause]) -> float:
    """Pauses in different steps add up, as all ranks wait for each. Those in the same step overlap."""
    seen = [each.rhythm.at for each in causes if each.rhythm]
    if len(seen) < len(causes):
        return 1.0
    first, longest = max(min(at) for at in seen), dict[int, float]()
    seen = [{step: ns for step, ns in at.items() if step >= first} or at for at in seen]
    for at in seen:
        longest |= {step: max(ns, longest.get(step, 0)) for step, ns in at.items()}
    return max(sum(longest.values()) / max(sum(at.values()) for at in seen), 1)


def _notes(causes: list[Cause], *, several: bool) -> list[str]:
    def size(cause: Cause) -> float:
        return cause.rhythm.each_ns if cause.rhythm else cause.ns

    notes: dict[str, str] = {}
    for each in sorted(causes, key=size, reverse=True):
        least = max(_LEAST_NOTED_NS, each.step_ns) if each.rhythm else 0
        usual = each.doubt == "brief" or (each.cause == GC and each.doubt == "once")
        if each.doubt and not usual and size(each) >= least and is_worth_reporting(size(each), each.step_ns):
            notes.setdefault(each.where, host_words.note(each, several=several))
    return list(notes.values())[:_MOST_NOTES]
