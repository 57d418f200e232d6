"""Where one rank's time went in one window. Waiting is no entry: it comes out of the replay."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from stepscope.model.replay import Floats
from stepscope.trace.intervals import Flags, Ints
from stepscope.trace.kernels import FAMILIES

CATEGORIES = (
    *FAMILIES,
    *("operators", "launching", "between_kernels", "python", "gc", "compile", "allocator", "sync", "profiler"),
    "unseen_wait",
)
"""`operators` are those of a CPU that have no family. `unseen_wait` is host time that may be a wait for the device."""

HOST, DEVICE = 0, 1
ORDER, SYNC, TRANSFER, GUESSED = range(4)
"""Kinds of link. A guessed one held in the trace, and may or may not bind after an edit."""


class Site(NamedTuple):
    parent: int
    """The index of the site that it runs in, which is lower than its own. The first site is the loop itself."""
    kind: str
    name: str
    module: str | None = None


class Entries(NamedTuple):
    """Disjoint within a lane."""

    moment: Ints
    """The one that ends the entry's segment."""
    phase: Ints
    category: Ints
    site: Ints
    ns: Floats
    recording_ns: Floats
    """About how much of that the profiler added."""


class Links(NamedTuple):
    """Edges other than each lane's own order."""

    earlier: Ints
    later: Ints
    ns: Ints
    kind: Ints


class Sampled(NamedTuple):
    """Host time that the step log can name and the entries may not. It lies within the entries of its phase."""

    name: str
    caller: str | None
    """The one frame above it that a sample keeps."""
    phase: int
    ns: float
    error_ns: float


@dataclass(frozen=True)
class Ledger:
    """Moments are numbered along the host's lane, then along the device's, and then two for each collective."""

    rank: int
    lanes: list[range]
    """Each lane's moments. A segment runs from one to the next."""
    step_ends: Ints
    """Lanes by steps: the moment at which each ends."""
    counted: Flags
    """The steps that are complete."""
    measured_ns: Ints
    sites: list[Site]
    entries: Entries
    links: Links
    arrivals: Ints
    """For each of the capture's collectives the moment at which the rank is ready, or -1. The next one is its end."""
    collective_ns: Ints
    waits_in: Flags
    """By phase: whether the host waited there, for the device or for a collective."""
    sampled: list[Sampled] = field(default_factory=list)

    @property
    def moments(self) -> int:
        return max(self.lanes[-1].stop, int(self.arrivals.max(initial=-2)) + 2)

    def steps_of_entries(self) -> tuple[Ints, Ints]:
        """Each entry's lane and step."""
        lane = (self.entries.moment >= self.lanes[HOST].stop).astype(int)
        return lane, self.step_ends.ravel().searchsorted(self.entries.moment) - lane * len(self.counted)
