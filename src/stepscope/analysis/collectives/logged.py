"""Compares the step logs of ranks that do the same work. They hold every step, but no collective."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from stepscope.analysis.steplog.log import Floats
from stepscope.analysis.steplog.ranks import RankLog
from stepscope.analysis.steplog.stretch import COLLECTIVE, Place, Sampled

LEAST_STEPS = 10

_MAY_WAIT = re.compile(rf"{COLLECTIVE.pattern}|backward|synchronize|torch\.futures|deepspeed|DataLoaderDispatcher")
_PASSES = re.compile(r"\.(i?send|i?recv|batch_isend_irecv)$|pipelin")
_SIGMAS = 2.0
SHARED = 0.25
"""A peer that spends this much of a rank's time in some code runs it too."""


class Spot(NamedTuple):
    """A function in which one rank spends more than another."""

    place: Place
    """Its line that differs most."""
    ns: float
    hits: int
    shared: bool
    """The other rank spends a good part of as much at that line."""


@dataclass(frozen=True, eq=False)
class Logs:
    """The arrays are ranks by the steps that all have."""

    logs: dict[int, RankLog]
    whole: bool = True
    """False if it lacks some of the ranks that were asked for."""

    @cached_property
    def steps(self) -> np.ndarray:
        return reduce(np.intersect1d, (log.efforts.steps for log in self.logs.values()))

    @cached_property
    def on_cpu(self) -> bool:
        return all(log.on_cpu for log in self.logs.values())

    @cached_property
    def step_ns(self) -> float:
        return float(np.mean([log.steady.mean_ns for log in self.logs.values()]))

    @property
    def mean_of(self) -> int:
        """How many steps the means are of, which may be more than `steps`."""
        return min(log.steady.steps for log in self.logs.values())

    @property
    def in_lockstep(self) -> bool:
        """Whether they look like replicas that wait for one another, where no trace tells."""
        means = [log.steady.mean_ns for log in self.logs.values()]
        calls = [place.name.call or "" for log in self.logs.values() for place in log.steady.places if place.name]
        return max(means) < 1.05 * min(means) and not any(map(_PASSES.search, calls))

    def series(self, name: str) -> Floats | None:
        efforts = [log.efforts for log in self.logs.values()]
        table = np.array([getattr(each, name)[np.searchsorted(each.steps, self.steps)] for each in efforts])
        return table if table.size and np.isfinite(table).all() and (table >= 0).all() and table.any() else None

    def timed_ns(self, rank: int) -> dict[str, float]:
        """The phases that hooks timed, without their share of samples in a wait. Backward holds a wait unseen."""
        steady, own = self.logs[rank].steady, {}
        if steady.estimated or "backward" not in steady.phases:
            return {
                phase: ns for phase, ns in steady.phases.items() if phase == "data" and phase not in steady.estimated
            }
        for phase, ns in steady.phases.items():
            sampled = {place: each.ns for place, each in steady.places.items() if place.phase == phase}
            waiting = sum(ns for place, ns in sampled.items() if may_wait(place))
            own[phase] = 0.0 if phase == "backward" else ns * (1 - waiting / max(sum(sampled.values()), 1))
        return own

    def sampled_ns(self, rank: int) -> float:
        """All that the samples show to be no wait."""
        return sum(each.ns for place, each in self.logs[rank].steady.places.items() if not may_wait(place))

    def usual_peer(self, ranks: list[int], traced: int | None = None) -> int:
        """Of the ranks other than these, which must not be all. The one that the traces chose, if it has a log."""
        if traced is not None and traced in self.logs:
            return traced
        others = sorted(self.logs.keys() - set(ranks), key=self.sampled_ns)
        return others[(len(others) - 1) // 2]

    def spot(self, rank: int, peer: int, phase: str | None = None) -> Spot | None:
        """None unless the samples differ by more than chance."""
        mine, theirs = (_by_function(self.logs[each]) for each in (rank, peer))
        best = None
        for function, lines in mine.items():
            other = theirs.get(function, {})
            ns, hits = (sum(s[at] for s in lines.values()) - sum(s[at] for s in other.values()) for at in (0, 1))  # type: ignore[misc]
            chance = _SIGMAS * math.sqrt(sum(each.hits for each in (*lines.values(), *other.values())))
            if hits >= chance and phase in (None, function[0]) and (best is None or ns > best.ns):
                gains = {place: each.ns - other.get(place, Sampled(0, 0)).ns for place, each in lines.items()}
                line = max(gains, key=gains.__getitem__)
                best = Spot(line, ns, int(hits), gains[line] <= (1 - SHARED) * lines[line].ns)
        return best

    def would_show(self, rank: int, ns: float) -> bool:
        """Whether there are enough samples to see a function that takes this long in each step."""
        steady = self.logs[rank].steady
        return sum(each.hits for each in steady.places.values()) * ns / steady.mean_ns >= 3 * _SIGMAS**2


def logs_of(logs: list[RankLog], ranks: list[int]) -> Logs | None:
    """None unless all these ranks logged enough of the same steps."""
    wanted = set(ranks)
    found = Logs({log.rank: log for log in logs if log.rank in wanted})
    return found if len(found.logs) >= max(len(ranks), 2) and len(found.steps) >= LEAST_STEPS else None


def most_logs_of(logs: list[RankLog], ranks: list[int]) -> Logs | None:
    """Failing all, those that share steps with the one that got furthest, if they are most of these ranks."""
    if (found := logs_of(logs, ranks)) is not None:
        return found
    wanted = set(ranks)
    steps = {log.rank: log.efforts.steps for log in logs if log.rank in wanted and len(log.efforts.steps)}
    furthest = max(steps.values(), key=lambda own: own[-1], default=np.array([]))
    sharing = [rank for rank, own in steps.items() if np.isin(own, furthest).sum() >= LEAST_STEPS]
    found = logs_of(logs, sharing) if 2 * len(sharing) > len(ranks) else None
    return found and replace(found, whole=False)


def shares_of_lateness(efforts: Floats) -> Floats:
    """For each rank. A step counts by the square of its lead, so that jitter counts for little."""
    ordered = np.sort(efforts, 0)
    lead = (ordered[-1] - ordered[(len(ordered) - 1) // 2]) ** 2
    return np.asarray(np.bincount(efforts.argmax(0), lead, len(efforts)) / max(lead.sum(), 1e-9), np.float64)


def may_wait(place: Place) -> bool:
    return place.name is None or bool(_MAY_WAIT.search(place.name.call or ""))


def _by_function(log: RankLog) -> dict[tuple[str, str, str | None], dict[Place, Sampled]]:
    functions: dict[tuple[str, str, str | None], dict[Place, Sampled]] = defaultdict(dict)
    for place, sampled in log.steady.places.items():
        if place.name and not may_wait(place):
            functions[place.phase, place.name.text, place.name.file][place] = sampled
    return functions
