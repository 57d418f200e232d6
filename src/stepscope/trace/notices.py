"""What was repaired, lost or not measured. Every report shows these as its warnings."""

from __future__ import annotations

from dataclasses import dataclass

TOLERATED_LOSS = 0.02
"""A share of a device's work. Healthy ROCm traces lack up to about half a percent of their kernels."""


@dataclass(frozen=True)
class Notice:
    kind: str
    message: str


HOLES = frozenset({"truncated", "lost_events", "several_processes"})
"""Kinds after which any event may be missing or misplaced, so that no verdict is safe."""

DEVICE_HOLES = frozenset(
    {
        "missing_kernels",
        "most_kernels_missing",
        "no_device_events",
        "overlong_kernels",
        "kernels_only",
        "lost_collectives",
    }
)
"""Kinds after which the device's idle time cannot be told from what the trace lost."""


MIXTURES = frozenset({"mixed_jobs", "overlapping_captures"})
"""Kinds after which the figures blend runs, or count one twice."""


def truncated(cause: str | None = None) -> Notice:
    cause = cause or "it ends in the middle of its events"
    return Notice("truncated", f"The file is truncated: {cause}. Whole events were kept.")


def bad_durations(count: int) -> Notice:
    return Notice("bad_durations", f"Left out {counted(count, 'event')} with a negative duration or no usable time.")


def counted(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def sized(size: int | None) -> str:
    """Bytes, to at least three significant digits."""
    if size is None:
        return "an unknown amount"
    power = min((abs(size).bit_length() - 1) // 10, 4) if size else 0
    value = size / 1024**power
    decimals = 0 if not power or abs(value) >= 100 else 1 if abs(value) >= 10 else 2
    return f"{value:,.{decimals}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def number_ranges(numbers: list[int]) -> str:
    """Write [0, 1, 2, 5] as ``0-2, 5``."""
    runs: list[tuple[int, int]] = []
    for number in sorted(set(numbers)):
        runs.append((runs.pop()[0] if runs and number == runs[-1][1] + 1 else number, number))
    return write_runs(runs)


def write_runs(runs: list[tuple[int, int]], most: int = 8) -> str:
    text = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs[:most])
    hidden = sum(last - first + 1 for first, last in runs[most:])
    return f"{text} and {hidden:,} more" if hidden else text


def numbered(noun: str, numbers: list[int]) -> str:
    """``rank 3``, or ``ranks 0-2, 5``."""
    return f"{noun}{'' if len(set(numbers)) == 1 else 's'} {number_ranges(numbers)}"
