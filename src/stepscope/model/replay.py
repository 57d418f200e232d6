"""The longest path through a graph of moments. An edge says that one moment comes at least so long after another."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from stepscope._errors import InputError
from stepscope.trace.intervals import Ints

Floats = NDArray[np.float64]


class Graph:
    """It is sorted once, and can then be replayed with any lengths."""

    def __init__(self, moments: int, earlier: Ints, later: Ints) -> None:
        self.moments = moments
        order = np.argsort(earlier, kind="stable")
        first = np.searchsorted(earlier[order], np.arange(moments + 1))
        awaited = np.bincount(later, minlength=moments)
        self._rounds: list[tuple[Ints, Ints, Ints]] = []
        """The edges that leave the moments which the rounds before have settled, with their two ends."""
        settled = np.flatnonzero(awaited == 0)
        while len(settled):
            counts = first[settled + 1] - first[settled]
            edges = order[np.arange(counts.sum()) + (first[settled] + counts - counts.cumsum()).repeat(counts)]
            reached = later[edges]
            self._rounds.append((edges, earlier[edges], reached))
            np.subtract.at(awaited, reached, 1)
            settled = np.unique(reached[awaited[reached] == 0])
        if awaited.any():
            raise InputError("the ranks' collectives fit no one order, so the step cannot be replayed; pass one rank")

    def replay(self, lengths: Floats, earliest: Floats) -> Floats:
        """The time of each moment. Both arrays have a column for each variant, and minus infinity drops an edge."""
        times = earliest.copy()
        for edges, earlier, later in self._rounds:
            np.maximum.at(times, later, times[earlier] + lengths[edges])
        return times
