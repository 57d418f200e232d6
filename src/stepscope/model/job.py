"""Joins the ranks' ledgers of one window at their collectives, and replays them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stepscope.analysis.collectives.matching import Meeting
from stepscope.model.ledger import GUESSED, ORDER, SYNC, TRANSFER, Ledger, Links
from stepscope.model.replay import Floats, Graph
from stepscope.trace.intervals import Ints


class Variant(NamedTuple):
    """One rank's lengths, for one replay."""

    entries_ns: Floats
    transfer: float = 1.0
    """A factor on the transfer of its collectives."""
    syncs: bool = True
    guesses: bool = False
    """Whether the guessed links bind."""


class Window:
    def __init__(self, ledgers: Sequence[Ledger], meetings: Sequence[Meeting]) -> None:
        self.ledgers = ledgers
        self._firsts = np.cumsum([0, *(ledger.moments for ledger in ledgers)])
        transfers, self._met = self._meet(meetings)
        self._links = []
        for ledger, transfer, first in zip(ledgers, transfers, self._firsts, strict=False):
            lanes = np.concatenate([np.arange(lane.start + 1, lane.stop) for lane in ledger.lanes])
            there = ledger.arrivals >= 0
            arrivals, zero = ledger.arrivals[there], np.zeros(len(lanes), np.int64)
            own = Links(lanes - 1, lanes, zero, zero + ORDER)
            moved = Links(arrivals, arrivals + 1, transfer[there], np.full(len(arrivals), TRANSFER))
            earlier, later, ns, kind = map(np.concatenate, zip(own, ledger.links, moved, strict=True))
            self._links.append(Links(earlier + first, later + first, ns, kind))
        every = [*self._links, *(links for links, _ in self._met)]
        earlier, later = (np.concatenate([links[end] for links in every]) for end in (0, 1))
        self._graph = Graph(max(int(self._firsts[-1]), int(later.max()) + 1), earlier, later)

    def step_times(self, variants: Sequence[Sequence[Variant]]) -> list[Floats]:
        """For each rank, its complete steps by the variants.

        The window is replayed twice in a row, and the second time counts: ranks and lanes then start as far apart as
        the edited job leaves them.
        """
        lengths = np.column_stack([self._lengths(variant) for variant in variants])
        earliest = np.zeros((self._graph.moments, len(variants)))
        lanes = [(first, lane) for first, each in zip(self._firsts, self.ledgers, strict=False) for lane in each.lanes]
        starts, ends = (np.array([first + lane[end] for first, lane in lanes]) for end in (0, -1))
        earliest[starts] = self._graph.replay(lengths, earliest)[ends]
        times, found = self._graph.replay(lengths, earliest), []
        for first, ledger in zip(self._firsts, self.ledgers, strict=False):
            moments = first + np.column_stack(([lane.start for lane in ledger.lanes], ledger.step_ends))
            found.append(np.diff(times[moments].max(0), axis=0)[ledger.counted])
        return found

    def _meet(self, meetings: Sequence[Meeting]) -> tuple[list[Ints], list[tuple[Links, int]]]:
        """Each collective's transfer, and the links to and from a new moment: that at which its last rank arrives."""
        place = {ledger.rank: index for index, ledger in enumerate(self.ledgers)}
        transfers = [ledger.collective_ns.copy() for ledger in self.ledgers]
        found, free = [], int(self._firsts[-1])
        for meeting in meetings:
            met = free + np.arange(meeting.rows.shape[1])
            free += len(met)
            for rank, rows, waits in zip(meeting.ranks, meeting.rows, meeting.waits, strict=True):
                if (index := place.get(rank)) is None:
                    continue
                there = self.ledgers[index].arrivals[rows] >= 0
                arrival = self._firsts[index] + self.ledgers[index].arrivals[rows]
                transfers[index][rows] -= waits
                # One that ended before the last rank came, as the root of a broadcast may, did not need that rank.
                needs = there & (transfers[index][rows] > 0)
                earlier, later = np.r_[arrival[there], met[needs]], np.r_[met[there], arrival[needs] + 1]
                ns = np.r_[np.zeros(there.sum(), np.int64), transfers[index][rows[needs]]]
                found.append((Links(earlier, later, ns, np.full(len(ns), TRANSFER)), index))
        return transfers, found

    def _lengths(self, variant: Sequence[Variant]) -> Floats:
        found = []
        for ledger, links, own in zip(self.ledgers, self._links, variant, strict=True):
            ns = _link_lengths(links, own)
            segments = np.bincount(ledger.entries.moment, own.entries_ns, ledger.lanes[-1].stop)
            segments = np.delete(segments, [lane.start for lane in ledger.lanes])
            ns[: len(segments)] = segments
            found.append(ns)
        return np.concatenate([*found, *(_link_lengths(links, variant[index]) for links, index in self._met)])


def _link_lengths(links: Links, variant: Variant) -> Floats:
    dropped = (links.kind == SYNC) & (not variant.syncs) | (links.kind == GUESSED) & (not variant.guesses)
    return np.where(dropped, -np.inf, links.ns * np.where(links.kind == TRANSFER, variant.transfer, 1))
