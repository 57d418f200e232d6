"""Finds where a trace's steps run no operator for long. Ordinary Python overhead comes in far shorter pieces."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from stepscope.analysis.arrays import Arrays
from stepscope.analysis.hostcode.figures import CODE, COMPILE, GC, Pause
from stepscope.analysis.hostcode.frames import Frames, Holder
from stepscope.analysis.hostcode.loop_sites import as_loop, loop_sites
from stepscope.analysis.hostcode.ranges import Ranges, read_ranges
from stepscope.analysis.hostcode.rhythm import find_rhythm
from stepscope.analysis.hostcode.turns import Between, is_by_chance
from stepscope.analysis.steps import Step
from stepscope.analysis.timeline import HostActivity
from stepscope.trace.intervals import Ints, Spans, locate

_LONG_NS = 500_000
_LEAST_SHARE = 0.03
"""Of the steps. Less is not looked into."""
_MOST_SITES = 12
_LEAST_APART = 0.1
"""Of a site. So much outside the function that holds most of it is another pause."""
_DENSE_NS = 20_000
"""With a recorded call this often, recording is a good part of the time."""


def find_pauses(
    arrays: Arrays, host: HostActivity, steps: list[Step], idle: dict[str, Spans] | None
) -> list[Pause] | None:
    """`idle` is the device's idle time by cause, or None on a CPU. None if the trace has no operators."""
    complete = np.array([step.complete for step in steps], np.bool_)
    least = _LEAST_SHARE * sum(step.duration_ns for step in steps if step.complete)
    exposed = None if idle is None else idle["host_code"] | idle["gc"] | idle["compile"]
    if not least or (exposed is not None and exposed.total < least):
        return []
    ranges = read_ranges(arrays, on_cpu=idle is None)
    if not len(ranges.work_starts):
        return None
    starts, ends = arrays.steps.start[complete], arrays.steps.end[complete]
    numbers = np.array([step.number for step in steps])[complete]
    bounds = Spans.of(starts, ends) if exposed is None else Spans.of(starts, ends) & exposed
    bare = ~ranges.occupied - host.phases.get("data", Spans.of())
    long = bare.ends // 2 - bare.starts // 2 >= _LONG_NS // 2  # the outermost reach the ends of time
    by_cause = {CODE: Spans(bare.starts[long], bare.ends[long]), GC: ranges.gc, COMPILE: ranges.compile - ranges.gc}
    between = Between((bare - by_cause[CODE]) & bounds, by_cause[CODE] & bounds)
    sites = [
        (cause, phase, site)
        for cause, spans in by_cause.items()
        for phase, own in host.phases.items()
        if len(spans) and (part := spans & own & bounds).total >= least
        for site in (_sites(part, between, ranges, starts, ends) if cause == CODE else [part])
    ]
    loops = loop_sites(ranges, host, bounds, least, len(starts))
    if not sites and not loops:
        return []
    frames, pauses = Frames(arrays.host, ranges.threads), []
    for cause, phase, site in sorted(sites, key=lambda each: -each[2].total)[:_MOST_SITES]:
        for part, holder in _by_function(site, frames, least) if cause == CODE else [(site, frames.holder(site))]:
            pause = _measured(cause, phase, part, part.within(starts, ends), numbers)
            pauses += _named(pause, part, holder, ranges)
    for loop in loops:
        pause = _measured(CODE, loop.phase, loop.spans, loop.spans.within(starts, ends), numbers)
        if pause.rhythm is None:
            pauses.append(as_loop(pause, loop, frames, ranges, bounds))
    return _merged(pauses)


def _sites(spans: Spans, between: Between, ranges: Ranges, starts: Ints, ends: Ints) -> Iterator[Spans]:
    """Grouped by the operator that ends them. A busy machine pauses at another place in each step."""
    spans -= Spans.of(ends - 1, ends)
    following = ranges.following(spans.ends, ends[locate(starts, ends, spans.starts)])
    keys, key = np.unique(following, return_inverse=True)
    for index in np.argsort(-np.bincount(key, spans.ends - spans.starts, len(keys)))[:_MOST_SITES]:
        site = Spans(spans.starts[key == index], spans.ends[key == index])
        if not is_by_chance(site, ranges.work_starts[ranges.work_names == keys[index]], between, starts, ends):
            yield site


def _by_function(site: Spans, frames: Frames, least: float) -> Iterator[tuple[Spans, Holder | None]]:
    """Functions that follow one another with no operator between them make one site."""
    holder = frames.holder(site)
    while holder is not None and holder.spans is not None and site.total >= least:
        if (rest := site - holder.spans).total < _LEAST_APART * site.total or _is_dense(holder, site):
            break
        yield holder.spans, holder._replace(calls=frames.calls(holder.spans))
        site, holder = rest, frames.holder(rest)
    yield site, holder


def _is_dense(holder: Holder, site: Spans) -> bool:
    return holder.calls * _DENSE_NS > site.total


def _measured(cause: str, phase: str, site: Spans, times: Ints, numbers: Ints) -> Pause:
    lengths = np.sort(site.ends - site.starts)
    unbroken = float(lengths[np.searchsorted(np.cumsum(lengths), site.total / 2)])
    usual = float(np.sort(times)[(len(times) - 1) // 2])
    if usual and (times >= usual / 4).mean() >= 0.8:
        return Pause(cause, phase, float(np.minimum(times, 1.5 * usual).mean()), "", False, unbroken, len(times))
    seen = np.flatnonzero(times >= times.max() / 4)
    rhythm = find_rhythm(seen, times[seen], 0, len(times) - 1)
    rhythm = replace(rhythm, at={int(numbers[index]): ns for index, ns in rhythm.at.items()})
    return Pause(cause, phase, rhythm.ns, "", False, unbroken, len(times), rhythm)


def _named(pause: Pause, site: Spans, holder: Holder | None, ranges: Ranges) -> list[Pause]:
    """Nothing if stacks show that the time is the framework's own."""
    scalars = 2 * (site & ranges.scalar_loops).total > site.total
    if holder is None or holder.where is None:
        if holder is not None and pause.cause == CODE and not scalars:
            return []
        return [replace(pause, where=ranges.describe(site), inflated=scalars, doing="item" if scalars else None)]
    cause = GC if holder.doing == "collect" else pause.cause
    inflated = scalars or _is_dense(holder, site)
    doing = "item" if scalars else holder.doing if cause == CODE else None
    return [replace(pause, cause=cause, where=holder.where, named=True, inflated=inflated, doing=doing)]


def _merged(pauses: list[Pause]) -> list[Pause]:
    """Those of one function; without names, those of one phase. The first, which is the largest, speaks for all."""
    groups: dict[object, Pause] = {}
    for pause in pauses:
        key = id(pause) if pause.rhythm or pause.calls else (pause.cause, pause.phase, pause.named and pause.where)
        first = groups.get(key)
        groups[key] = pause if first is None else replace(first, ns=first.ns + pause.ns)
    return list(groups.values())
