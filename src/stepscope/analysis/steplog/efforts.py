"""How much one rank had to do in each of its latest steps, by measures that no wait for another rank can swell."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from stepscope.analysis.steplog.log import Floats, Log
from stepscope.trace.intervals import Flags, Ints

_MOST_STEPS = 512


@dataclass(frozen=True, eq=False)
class Efforts:
    """Of undisturbed steps. Negative is unknown."""

    steps: Ints
    duration: Floats
    cpu: Floats
    gc: Floats
    data: Floats
    """With a device, this one can hold a wait."""
    tokens: Floats


def measure_efforts(log: Log, among: Flags) -> Efforts:
    chosen = np.flatnonzero(among & log.calm & (log.steps == 1))[-_MOST_STEPS:]
    names = "duration_ns", "cpu_ns", "gc_ns", "data_ns", "tokens"
    return Efforts(log.position[chosen], *(log.rows[name][chosen].astype(np.float64) for name in names))
