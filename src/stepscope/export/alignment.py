"""Moves each rank of a timeline onto one clock."""

from __future__ import annotations

from dataclasses import replace

from stepscope.analysis.job import Job
from stepscope.export.parts import Part
from stepscope.trace.notices import Notice, numbered

_LEAST_NS = 50_000
"""Ends differ by this much on one clock."""


def align(parts: list[Part], job: Job) -> tuple[list[Part], list[Notice]]:
    """A clock is left alone unless its offset is clearly more than the error."""
    files = {figures.rank: figures.files for figures in job.ranks}
    offsets = {
        (rank, files[rank][own.calls.window]): own.offset
        for window in (job.across.windows if job.across else [])
        for rank, own in window.items()
        if own.offset and abs(own.offset.ns) > max(2 * own.offset.error_ns, _LEAST_NS)
    }
    if not offsets:
        return parts, []

    def moved(part: Part) -> Part:
        offset = offsets.get((part.capture.rank, part.capture.source))
        if offset is None or part.first_ns is None or part.last_ns is None:
            return part
        return replace(part, ahead_ns=offset.ns, first_ns=part.first_ns - offset.ns, last_ns=part.last_ns - offset.ns)

    message = (
        f"Moved {numbered('rank', [rank for rank, _ in offsets])} by up to "
        f"{max(abs(each.ns) for each in offsets.values()) / 1e6:,.3f} ms, so that collectives end together "
        f"(to within {max(each.error_ns for each in offsets.values()) / 1e6:,.3f} ms)."
    )
    return list(map(moved, parts)), [Notice("clocks_aligned", message)]
