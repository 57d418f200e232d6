"""Where the step's time has moved. Each kind of cause is another view of the same time, so kinds do not add up."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from stepscope.analysis.comparison.machine import same_work, unexplained
from stepscope.analysis.comparison.pace import LOG
from stepscope.analysis.comparison.side import Side, mean_phases
from stepscope.analysis.comparison.verdict import Outcome
from stepscope.analysis.comparison.work import Table
from stepscope.runfolder.steplog import PHASES
from stepscope.trace.kernels import WHOLE_GRAPH

KINDS = ("phase", "mark", "function", "module", "operator", "family", "kernel")

_MOST_OF_A_KIND = 5
_LEAST_OF_STEP, _LEAST_OF_ITSELF = 0.01, 0.1
_LEAST_OF_TRACED = 0.4
"""For the host in a window, which is a few slowed steps beside all those of the log."""
_LEAST_OF_CHANGE = 0.05
_SAMPLING_SIGMAS = 3
_SAME_CHANGE = 0.2


@dataclass(frozen=True)
class Cause:
    """Times are for one step of one rank."""

    kind: str
    name: str
    before_ms: float
    after_ms: float
    change_ms: float
    """Without what the machine's speed may explain."""
    measure: str
    """host time, traced host time, device time, device idle, or sampled."""


def find_causes(before: Side, after: Side, outcome: Outcome) -> list[Cause]:
    """Phases first. Within a kind, those in the direction of the change come first, and the largest of them."""
    first, second = before.work.tables, after.work.tables
    least = before.mean_ns * max(_LEAST_OF_STEP, _LEAST_OF_CHANGE * abs(outcome.change))
    speed = math.log1p(outcome.machine or 0)
    on_device = bool(first["kernel"].ns and second["kernel"].ns)
    side, measure = ("device", "device time") if on_device else ("host", "host time")
    # A window is a short stretch of the run, in which the machine had a speed of its own.
    traced_speed = _common_speed(first["host_operator"], second["host_operator"])
    apart = before.paces[0].source == LOG
    if on_device or not (same_work(before, after) and (apart or outcome.machine is not None)):
        traced_speed = 0
    host = "traced host time" if apart else "host time"
    measure = measure if on_device else host

    def moved(kind: str, how: str, one: Mapping[str, float], other: Mapping[str, float], by: float) -> list[Cause]:
        causes = []
        for name in one.keys() | other.keys():
            was, now = one.get(name, 0), other.get(name, 0)
            noise = 0 if kind == "phase" else _LEAST_OF_TRACED if how == "traced host time" else _LEAST_OF_ITSELF
            if abs(change := unexplained(was, now, by)) >= max(least, noise * was):
                causes.append(Cause(kind, name, was / 1e6, now / 1e6, change / 1e6, how))
        return causes

    def in_table(kind: str, how: str, table: str, by: float) -> list[Cause]:
        both = first[table].ns and second[table].ns
        return moved(kind, how, first[table].ns, second[table].ns, by) if both else []

    phases, by = [mean_phases(each.paces) for each in (before, after)], speed
    # Where a device runs, the host's phases mostly show where it waited.
    if before.traced and after.traced and (on_device or phases[0].keys() != phases[1].keys() or len(phases[0]) < 2):
        phases, by = [mean_phases(each.traced) for each in (before, after)], traced_speed
    causes = [
        _as_on_device(cause) if "compute" in phases[0] else cause
        for cause in moved("phase", "host time", phases[0], phases[1], by)
    ]
    causes = causes if len(phases[0]) > 1 and ("compute" in phases[0]) == ("compute" in phases[1]) else []
    causes += [cause for cause in in_table("mark", "host time", "mark", speed) if cause.name not in PHASES]
    sampled = [each for each in in_table("function", "sampled", "sampled", speed) if _is_sure(each, before, after)]
    lines = before.work.lines | after.work.lines
    for cause in sampled or _innermost(in_table("function", host, "function", traced_speed)):
        causes.append(replace(cause, name=lines.get(cause.name, cause.name)))
    if _moved_into_graphs(first["launch"], second["launch"]) < least:
        causes += in_table("module", measure, f"{side}_module", traced_speed)
        causes += in_table("operator", measure, f"{side}_operator", traced_speed)
    if _shows_kernels(before) == _shows_kernels(after):
        causes += in_table("family", measure, "family", 0)
        causes += in_table("kernel", measure, "kernel", 0)
    causes.sort(key=lambda each: (each.change_ms * outcome.change < 0, -abs(each.change_ms), each.name))
    return [cause for kind in KINDS for cause in [each for each in causes if each.kind == kind][:_MOST_OF_A_KIND]]


def _moved_into_graphs(before: Table, after: Table) -> float:
    """Or out of them. A replayed graph's kernels have no operator or module, so those would seem to have changed."""
    replayed, launched = (after.ns.get(way, 0) - before.ns.get(way, 0) for way in ("graph", "direct"))
    return min(abs(replayed), abs(launched)) if replayed * launched < 0 else 0


def _shows_kernels(side: Side) -> bool:
    return not any(name.startswith(WHOLE_GRAPH) for name in side.work.tables["kernel"].ns)


def _as_on_device(cause: Cause) -> Cause:
    return replace(cause, measure="device idle" if cause.name in PHASES else "device time")


def _common_speed(before: Table, after: Table) -> float:
    """The median, by time, of how the operators have changed."""
    ratios = sorted((after.ns[name] / ns, ns) for name, ns in before.ns.items() if ns and after.ns.get(name))
    half = sum(ns for _, ns in ratios) / 2
    for ratio, ns in ratios:
        if (half := half - ns) <= 0:
            return math.log(ratio)
    return 0


def _is_sure(cause: Cause, before: Side, after: Side) -> bool:
    """Whether the samples of a function differ by more than chance."""
    variance = 0.0
    for side, ms in ((before, cause.before_ms), (after, cause.after_ms)):
        table = side.work.tables["sampled"]
        ms_per_sample = sum(table.ns.values()) / 1e6 / max(sum(table.calls.values()) * len(side.runs), 1)
        share = ms * 1e6 / max(sum(table.ns.values()), 1)
        variance += ms_per_sample * max(ms * (1 - share), ms_per_sample)
    return abs(cause.change_ms) > _SAMPLING_SIGMAS * math.sqrt(variance)


def _innermost(functions: list[Cause]) -> list[Cause]:
    """Every caller of a function that has changed shows the same change."""
    kept: list[Cause] = []
    for cause in sorted(functions, key=lambda each: each.before_ms + each.after_ms):
        if not any(math.isclose(cause.change_ms, inner.change_ms, rel_tol=_SAME_CHANGE) for inner in kept):
            kept.append(cause)
    return kept
