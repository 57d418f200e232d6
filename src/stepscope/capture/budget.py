"""Keeps a recording from taking the job's memory."""

from __future__ import annotations

import contextlib
import math
import re
import sys
import time

from stepscope._errors import UsageError
from stepscope.capture.host_memory import free_share_bytes, peak_bytes, resident_bytes

DEFAULT_BUDGET = "4GB"
"""About a million events of torch's."""

_FASTEST = 400e6
"""Bytes a second, which no recorder exceeds. A job's copy of its weights comes much faster."""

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

    _our_peak = 0
    """The system's high-water mark after the last window, whose stop may have set it."""
    _jobs_peak = 0

    def __init__(self, limit: int, stop_factor: float) -> None:
        self._limit, self._stop_factor = limit, stop_factor
        self._floor: int | None = None
        self._peak = self._gradual = 0
        """The job's own, as with activations on a CPU; and the growth that was slow enough to be the recording's."""
        self._looked_at = time.monotonic()
        self._free, self._warmed_up = math.inf, False

    def start(self, *, warmed_up: bool) -> None:
        """Recording begins. Without a warm-up to look at, the job's peak is the highest that it has ever had."""
        if peak_bytes() > 1.05 * Budget._our_peak:
            Budget._jobs_peak = peak_bytes()
        self._floor, self._free, self._looked_at = resident_bytes(), free_share_bytes() / 2, time.monotonic()
        self._peak, self._warmed_up = self._peak if warmed_up else Budget._jobs_peak, warmed_up

    def close(self) -> None:
        Budget._our_peak = peak_bytes()

    def overrun(self, *, inside_step: bool) -> str | None:
        """Why the window must close, if it must. Between steps, all growth counts."""
        now, since, self._looked_at = resident_bytes(), self._looked_at, time.monotonic()
        if self._floor is None:
            self._peak = max(self._peak, now)
            return None
        self._floor = self._floor if inside_step else min(self._floor, now)
        growth = now - self._floor
        if inside_step:
            growth = min(growth, self._gradual + int(_FASTEST * (self._looked_at - since)))
        self._gradual = max(growth, 0)
        # The highest peak ever may be far above a step's, and must not hide a recording that would not fit at all.
        is_scarce = not self._warmed_up and growth * self._stop_factor > 2 * self._free
        beyond_the_jobs = min(growth, now - self._peak) if inside_step else growth
        if not is_scarce and beyond_the_jobs * self._stop_factor <= min(self._limit, self._free):
            return None
        limit, grew = (
            f"{min(self._limit, self._free) / 1e6:,.0f} MB",
            f"the process grew by {growth / 1e6:,.0f} MB while recording",
        )
        if is_scarce or self._free < self._limit:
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
