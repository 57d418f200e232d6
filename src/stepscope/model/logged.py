"""Where a trace and a step log meet. The trace has the order of things, and the log their usual length."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace

import numpy as np

from stepscope.analysis.hostcode.figures import CODE
from stepscope.analysis.steplog.ranks import RankLog
from stepscope.model.ledger import CATEGORIES, HOST, Entries, Ledger, Links, Sampled, Site
from stepscope.model.replay import Floats
from stepscope.trace.schema import PHASES

_MOST_RECORDED = 0.8
"""Of an entry, the share that may be the profiler's."""
_MOST_UNDERRATED = 6
"""Recording may cost this many times its estimate, as with shapes on a slow host."""


def ledger_without_a_trace(rank: int) -> Ledger:
    """One step of one segment, for `with_log` to fill."""
    none = np.zeros(0, np.int64)
    entries = Entries(none, none, none, none, np.zeros(0), np.zeros(0))
    waits = np.zeros(len(PHASES), np.bool_)
    loop = [Site(-1, "loop", "")]
    return Ledger(
        rank,
        [range(2)],
        np.ones((1, 1), int),
        np.ones(1, bool),
        np.zeros(1, int),
        loop,
        entries,
        Links(none, none, none, none),
        none,
        none,
        waits,
    )


def without_recording(entries: Entries, times: float) -> Floats:
    """The entries' lengths, if recording cost that many times its estimate."""
    return entries.ns - np.minimum(times * entries.recording_ns, _MOST_RECORDED * entries.ns)


def with_log(ledger: Ledger, log: RankLog) -> Ledger:
    """Give each phase in which the host does not wait its length in the log.

    What the trace has more is first taken for the cost of recording, and what it has less for work that it missed,
    such as a checkpoint in every twentieth step. The other phases lose the same cost for each recorded range.
    """
    entries, (lane, step), usual = ledger.entries, ledger.steps_of_entries(), log.usual
    counted, steps = (lane == HOST) & ledger.counted[step], int(ledger.counted.sum())
    known = {
        PHASES.index(name): ns for name, ns in usual.phases.items() if name not in usual.estimated or not len(step)
    }
    parts = [([phase], ns) for phase, ns in known.items() if PHASES[phase] != "other" or not len(step)]
    if len(step):  # the log's `other` holds whatever it did not time
        rest = [phase for phase in range(len(PHASES)) if all(phase not in each for each, _ in parts)]
        if usual.estimated and ledger.waits_in[rest].any():  # only samples can tell the work in that from the wait
            parts += [([phase], usual.phases.get(PHASES[phase], 0)) for phase in rest]
        else:
            parts.append((rest, usual.mean_ns - sum(ns for _, ns in parts)))
    free = [(phases, ns) for phases, ns in parts if not ledger.waits_in[phases].any()]

    def per_step(lengths: Floats, phases: list[int]) -> float:
        return float(lengths[counted & np.isin(entries.phase, phases)].sum()) / steps

    tried = np.linspace(_MOST_UNDERRATED, 0, 4 * _MOST_UNDERRATED + 1)
    totals = [per_step(without_recording(entries, times), [p for each, _ in free for p in each]) for times in tried]
    ns = without_recording(entries, float(np.interp(sum(ns for _, ns in free), totals, tried)) if free else 1)
    missed = np.zeros(len(PHASES))
    for phases, logged_ns in free:
        if (traced_ns := per_step(ns, phases)) > logged_ns:
            ns[(lane == HOST) & np.isin(entries.phase, phases)] *= max(logged_ns, 0) / traced_ns
        else:
            missed[max(phases, key=lambda each: usual.phases.get(PHASES[each], 0) - per_step(ns, [each]))] = (
                logged_ns - traced_ns
            )
    entries = entries._replace(ns=ns, recording_ns=np.zeros(len(ns)))
    return replace(ledger, entries=_with_missed(ledger, entries, missed), sampled=_sampled(log))


def _with_missed(ledger: Ledger, entries: Entries, missed: Floats) -> Entries:
    """In each step, it goes where its phase has most time."""
    lane, step = ledger.steps_of_entries()
    rows = []
    for phase in np.flatnonzero(missed).tolist():
        for index, end in enumerate(ledger.step_ends[HOST].tolist()):
            own = np.flatnonzero((lane == HOST) & (step == index) & (entries.phase == phase))
            moment = entries.moment[own[entries.ns[own].argmax()]] if len(own) else end
            rows.append((moment, phase, CATEGORIES.index("unknown"), 0, missed[phase], 0.0))
    return (
        Entries(*(np.r_[old, new] for old, new in zip(entries, zip(*rows, strict=True), strict=True)))
        if rows
        else entries
    )


def _sampled(log: RankLog) -> list[Sampled]:
    """Where a phase was timed, its samples only share it out."""
    usual, found = log.usual, []
    missed, in_phase = usual.missed(), Counter[str]()
    for place, each in usual.places.items():
        in_phase[place.phase] += int(each.ns + missed.get(place, 0))
    for place, each in usual.places.items():
        if place.name is None or not each.ns:
            continue
        own_ns, whole_ns = each.ns + missed.get(place, 0), usual.mean_ns
        if place.phase not in usual.estimated and not (place.phase == "other" and usual.estimated):
            whole_ns = usual.phases.get(place.phase, 0)
            own_ns *= whole_ns / max(in_phase[place.phase], 1)
        doubt = math.sqrt(max(1 - own_ns / max(whole_ns, 1), 1 / (each.hits + 2)) / max(each.hits, 1))
        for caller, ns in each.by_caller:
            share, above = ns / each.ns, caller and caller.rpartition(" (")[0]
            error_ns = doubt * own_ns * math.sqrt(share)
            found.append(Sampled(place.name.text, above, PHASES.index(place.phase), own_ns * share, error_ns))
    for habit in log.habits.found if log.habits else ():
        if habit.cause != CODE:
            found.append(Sampled(habit.cause, None, PHASES.index(habit.phase), habit.ns, habit.error_ns))
    return found
