"""Compares the traced steps of ranks that do the same work."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stepscope.analysis.collectives.job import Across, Waiting
from stepscope.analysis.steplog.log import Floats

_MANY_CALLS = 12


@dataclass(frozen=True, eq=False)
class Late:
    """Ranks that work longer than their peers."""

    ranks: list[int]
    """The worst first."""
    peer: int
    """The most usual of the others."""
    excess: Floats
    """By step, over the busiest of the others."""
    saving: Floats
    """By step, the part of that for which all the others were held up."""
    runner_up: int
    """The busiest of the others."""
    runner_up_excess: Floats
    """By step, over `peer`."""


@dataclass(frozen=True, eq=False)
class Team:
    """Peers, over the complete steps that all have. The arrays are ranks by steps."""

    ranks: list[int]
    cells: list[tuple[dict[int, Waiting], dict[int, int]]]
    """For each step, its window, and its index on each rank."""

    def _table(self, name: str, of_work: bool = False) -> Floats:
        def value(own: Waiting, index: int) -> object:
            return getattr(own.calls.work if of_work else own, name)[index]

        rows = [[value(window[rank], at[rank]) for window, at in self.cells] for rank in self.ranks]
        return np.array(rows, np.float64)

    @cached_property
    def work(self) -> Floats:
        return self._table("work")

    @cached_property
    def wait(self) -> Floats:
        return self._table("wait")

    @cached_property
    def group_wait(self) -> Floats:
        return self._table("group_wait")

    @cached_property
    def step_ns(self) -> float:
        return float((self.work + self.wait + self._table("transfer")).mean())

    @cached_property
    def numbers(self) -> list[int]:
        rank = self.ranks[0]
        return [int(window[rank].calls.work.numbers[at[rank]]) for window, at in self.cells]

    @cached_property
    def phases(self) -> Floats:
        """Ranks by steps by phases."""
        return self._table("phases", of_work=True)

    @cached_property
    def compute(self) -> Floats | None:
        return self._table("compute", of_work=True) if self.on_device else None

    @cached_property
    def shapes_differ(self) -> bool:
        shapes = self._table("shapes", of_work=True)
        return bool(shapes.all() and (shapes != shapes[0]).any())

    @cached_property
    def on_device(self) -> bool:
        return all(window[rank].calls.on_device for window, _ in self.cells for rank in self.ranks)

    def share_last(self, ranks: list[int]) -> float:
        """In how many of their collectives one of these was the last. 0 if there are too few to tell."""
        captures = {id(window[rank]): window[rank] for window, _ in self.cells for rank in ranks}.values()
        matched = sum(own.matched for own in captures) / len(ranks)
        return sum(own.last for own in captures) / matched if matched >= _MANY_CALLS else 0.0

    def fullest(self, rank: int) -> Waiting:
        """The rank's latest capture of those compared."""
        return self.cells[-1][0][rank]

    @cached_property
    def latest_first(self) -> list[int]:
        """By how little they wait. Where other work hides all waiting, by how often they are the last."""
        last = [-self.fullest(rank).last for rank in self.ranks]
        return [self.ranks[index] for index in np.lexsort((last, self.wait.sum(1)))]

    @cached_property
    def late(self) -> Late:
        usual = np.median(self.work - np.median(self.work, 0), 1)
        order = np.argsort(-usual, kind="stable")
        # They end at the widest gap, and are never more than half.
        count = int(np.argmax(-np.diff(usual[order])[: len(order) // 2])) + 1
        late, rest = order[:count], order[count:]
        excess = self.work[late].max(0) - self.work[rest].max(0)
        # A peer can be held up in a group of its own, by a rank that waited for the late one.
        waited = np.minimum(self.wait[rest].min(0), self.group_wait[rest].max(0))
        peer = self.ranks[rest[len(rest) // 2]]
        lead = self.work[rest[0]] - self.work[rest[len(rest) // 2]]
        ranks = [self.ranks[index] for index in late]
        return Late(ranks, peer, excess, np.clip(excess, 0, waited), self.ranks[rest[0]], lead)


def find_teams(across: Across, usable: set[tuple[int, int, int]]) -> list[Team]:
    """`usable` holds the rank, window and number of each step that may be compared."""
    teams = []
    for peers in across.peers:
        found = []
        for window in across.windows:
            steps = {rank: _steps(window[rank], usable) for rank in peers if rank in window and window[rank].sure}
            found.append((window, {rank: own for rank, own in steps.items() if own}))
        ranks = max((list(steps) for _, steps in reversed(found)), key=len)
        cells = [
            (window, {rank: steps[rank][number] for rank in ranks})
            for window, steps in found
            if len(ranks) > 1 and set(ranks) <= set(steps)
            for number in sorted(set.intersection(*(set(steps[rank]) for rank in ranks)))
        ]
        if cells:
            teams.append(Team(ranks, cells))
    return teams


def _steps(own: Waiting, usable: set[tuple[int, int, int]]) -> dict[int, int]:
    calls = own.calls
    return {
        number: index
        for index, number in enumerate(calls.work.numbers.tolist())
        if calls.trusted and calls.work.complete[index] and (number < 0 or (calls.rank, calls.window, number) in usable)
    }
