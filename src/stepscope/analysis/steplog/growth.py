"""Tells memory that keeps growing from memory that settles.

An allocator or a cache that is warming up gains less and less. A leak gains as much at the end as before.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from stepscope.analysis.steplog.log import Floats

LEAST_STEPS = 30
_LEAST_READINGS = 8
_PARTS = 6
_LEAST_GROWTH = 48 << 20
"""Over the steps that are judged. A healthy process wanders by less."""


@dataclass(frozen=True)
class Growth:
    bytes_per_step: int
    first_step: int
    last_step: int
    """These are the steps that it was measured on. It may have begun earlier."""


def can_tell(steps: Floats) -> bool:
    return len(steps) >= _LEAST_READINGS and steps[-1] - steps[0] + 1 >= LEAST_STEPS


def find_growth(steps: Floats, levels: Floats) -> Growth | None:
    """`levels` are the bytes in use at `steps`, from any origin."""
    if not can_tell(steps):
        return None
    length = steps[-1] - steps[0]
    # Over a shorter stretch any curve looks straighter, so more is asked of it.
    for share, evenness in ((0.75, 0.75), (0.5, 0.88)):
        if growth := _steady(steps, levels, int(np.searchsorted(steps, steps[-1] - share * length)), evenness):
            return growth
    length /= 3
    while length >= LEAST_STEPS:
        first = int(np.searchsorted(steps, steps[-1] - length))
        if (growth := _steady(steps, levels, first, 0.75)) and _is_new(steps, levels, first, growth):
            return growth
        length /= 2
    return None


def _steady(steps: Floats, levels: Floats, first: int, evenness: float) -> Growth | None:
    if len(steps) - first < _PARTS or steps[-1] - steps[first] < LEAST_STEPS * 2 / 3:
        return None
    if levels[-1] - levels[first:].min() < _LEAST_GROWTH / 2:
        return None
    cuts = np.searchsorted(steps, np.linspace(steps[first], steps[-1], _PARTS + 1)[1:-1]) - first
    parts = list(zip(np.split(steps[first:], cuts), np.split(levels[first:], cuts), strict=True))
    if not all(len(part) for part, _ in parts):
        return None
    # The lower half of each part: a checkpoint, or garbage that awaits collection, only ever adds.
    knots = np.array([(at[low].mean(), own[low].mean()) for at, own in parts for low in [own <= np.median(own)]])
    slopes = np.diff(knots[:, 1]) / np.diff(knots[:, 0])
    usual = np.median(slopes)
    if usual * (steps[-1] - steps[first]) < _LEAST_GROWTH or slopes.min() < usual / 3:
        return None
    if slopes[-2:].mean() < evenness * slopes[:2].min() or slopes[-1] < usual / 2 or _has_stopped(*parts[-1], levels):
        return None
    if first and levels[-1] - np.quantile(levels[:first], 0.9) < usual * (steps[-1] - steps[first]) / 2:
        return None  # it has been as high before, and came down
    slope = slopes[slopes <= 1.5 * usual].mean()
    return Growth(round(slope), int(steps[first]), int(steps[-1]))


def _has_stopped(steps: Floats, last_part: Floats, levels: Floats) -> bool:
    """Whether the end is flat for longer than any pause in the rise before it, as when a cache has filled."""
    peaks = np.maximum.accumulate(levels[-_PARTS * len(steps) :])
    rises = np.flatnonzero(np.diff(np.floor((peaks - peaks[0]) / max(peaks[-1] - peaks[0], 1) * 99.5), prepend=-1))
    pauses = np.diff(rises, append=len(peaks))
    return len(pauses) > 1 and pauses[-1] > max(2 * pauses[:-1].max(), len(last_part) / 2)


def _is_new(steps: Floats, levels: Floats, first: int, growth: Growth) -> bool:
    """Whether a late rise is a leak that began late: not the tail of a warm-up, nor one tooth of a saw."""
    span = growth.last_step - growth.first_step
    earlier = int(np.searchsorted(steps, growth.first_step - 2 * span))
    if earlier == 0 or levels[-1] - levels[:first].max() < growth.bytes_per_step * span / 2:
        return False
    before = int(np.searchsorted(steps, max(steps[earlier] - span, steps[0])))
    gained = levels[earlier] - levels[before]
    return bool(gained <= growth.bytes_per_step * (steps[earlier] - steps[before]) / 2)
