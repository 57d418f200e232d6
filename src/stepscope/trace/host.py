"""A capture's host events as arrays: what linking needs, and nothing else."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from stepscope.trace.intervals import Flags, Ints, Spans
from stepscope.trace.schema import HOST_KINDS, PHASES

CALLS = ("mark", "operator", "collective", "runtime")
"""The kinds that form a thread's call tree. Steps and phases cut across it."""


@dataclass(frozen=True)
class HostArrays:
    """Sorted by track, start, falling end, kind and id. -1 stands for NULL."""

    id: Ints
    kind: Ints
    """Index into HOST_KINDS."""
    name: Ints
    thread: Ints
    """This and `name` are hashes."""
    track: Ints
    """Rows nest only within a track: a thread's calls, its Python frames, its modules, or its steps and phases."""
    start: Ints
    end: Ints
    finished: Flags
    step_label: Ints
    role: Ints
    """Index into PHASES."""
    correlation: Ints
    sequence: Ints
    accumulates: Flags
    """autograd adds a gradient to its parameter."""
    steps_profiler: Flags
    """The Python call of torch.profiler's `step`."""

    def is_kind(self, *kinds: str) -> Flags:
        return np.asarray(np.any([self.kind == HOST_KINDS.index(kind) for kind in kinds], 0), np.bool_)

    def has_role(self, phase: str) -> Flags:
        return np.asarray(self.role == PHASES.index(phase), np.bool_)

    def spans(self, rows: Flags | Ints) -> Spans:
        return Spans.of(self.start[rows], self.end[rows])

    def training_thread(self) -> Flags:
        """The thread with the steps; failing that, with the optimizer, the model or the most calls."""
        for clue in (
            self.is_kind("step"),
            self.has_role("optimizer"),
            self.has_role("forward"),
            self.is_kind(*CALLS) & ~self.has_role("backward"),
        ):
            if clue.any():
                threads, counts = np.unique(self.thread[clue], return_counts=True)
                return np.asarray(self.thread == threads[counts.argmax()], np.bool_)
        return np.ones(len(self.id), np.bool_)
