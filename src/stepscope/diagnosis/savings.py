"""What a fix on some ranks returns to the job, and whether that is enough to report."""

from __future__ import annotations

from collections.abc import Iterable


def returned(ranks: Iterable[tuple[int, int]]) -> int:
    """From each rank's busy time in one step, and the part that a fix removes. The busiest rank sets the pace."""
    times = list(ranks)
    return max(busy for busy, _ in times) - max(busy - lost for busy, lost in times)


def reaches(ns: float, step_ns: float, thresholds: Iterable[tuple[float, float]]) -> bool:
    """Each threshold is a share of the step, and nanoseconds. One is enough."""
    return any(ns >= max(share * step_ns, least) for share, least in thresholds)
