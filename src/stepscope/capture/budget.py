"""Keeps a recording from taking the job's memory."""

from __future__ import annotations

import contextlib
import re
import sys

from stepscope._errors import UsageError
from stepscope.capture.host_memory import free_share_bytes, resident_bytes

DEFAULT_BUDGET = "4GB"
"""About a million events of torch's."""

_UNITS = {"kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12, "kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40}


def parse_budget(value: object) -> int | None:
    """Read bytes, a size such as "500MB", or None for no limit."""
    if value is None or (isinstance(value, str) and value.strip().lower() == "none"):
        return None
    written = re.fullmatch(r"\s*([0-9]{1,18}(?:\.[0-9]+)?)\s*([a-z]*)\s*", str(value).lower())
    size = float(written[1]) * _UNITS.get(written[2], 0 if written[2] else 1) if written else 0
    if size < 10**6:
        raise UsageError(f"memory_budget must be a size from 1MB, such as 500MB or 4GB, or none; not {value!r}")
    return int(size)


class Budget:
    """Measures the growth of the whole process, since no recorder says how much it holds. Made as warm-up begins.

    Args:
        limit: For the window's peak, which comes as the recorder stops.
        stop_factor: That peak, as a multiple of the recording's size.
    """

    def __init__(self, limit: int, stop_factor: float) -> None:
        self._limit, self._stop_factor = limit, stop_factor
        self._floor: int | None = None
        self._swing = self._warm_peak = 0
        """By how much the job's own memory rises and falls within a step, as with activations on a CPU."""
        self._is_scarce = False

    def start(self) -> None:
        """Recording begins."""
        self._floor = resident_bytes()
        self._swing = max(self._warm_peak - self._floor, 0)
        share = free_share_bytes() / 2
        self._limit, self._is_scarce = int(min(self._limit, share)), share < self._limit

    def overrun(self, *, inside_step: bool) -> str | None:
        """Why the window must close, if it must."""
        now = resident_bytes()
        if self._floor is None:
            self._warm_peak = max(self._warm_peak, now)
            return None
        if not inside_step:
            self._floor = min(self._floor, now)
        growth = now - self._floor - (self._swing if inside_step else 0)
        if growth * self._stop_factor <= self._limit:
            return None
        limit, grew = f"{self._limit / 1e6:,.0f} MB", f"the process grew by {growth / 1e6:,.0f} MB while recording"
        if self._is_scarce:
            return f"{grew}, and saving more could take over {limit}, half of this rank's share of free memory"
        return (
            f"{grew}, and saving more would go past the memory budget of {limit}; "
            "record fewer steps, or raise memory_budget"
        )


def return_freed_memory() -> None:
    """glibc keeps what a recorder has freed, often hundreds of MB, until it is asked."""
    if sys.platform == "linux":
        with contextlib.suppress(ImportError, AttributeError, OSError):
            import ctypes

            ctypes.CDLL(None).malloc_trim(0)
