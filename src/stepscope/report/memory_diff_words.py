"""What every rendering says of a change in memory, as plain text."""

from __future__ import annotations

from stepscope.analysis.comparison.memory import MemoryChange
from stepscope.report.text import UNKNOWN
from stepscope.trace.notices import sized

CAUSE_HEADINGS = ("kind", "name", "before", "after", "change")

_VERDICTS = {"smaller": "Smaller", "larger": "Larger", "no_change": "No change", "inconclusive": "Inconclusive"}
_FIGURES = {
    "peak_bytes": "Peak memory",
    "peak_rise_bytes": "Rise to the peak",
    "allocated_bytes": "In use at the end",
    "reserved_bytes": "Reserved at the end",
}


def headline(memory: MemoryChange) -> str:
    was, now = (sized(getattr(side, memory.measure)) for side in (memory.before, memory.after))
    return f"{_VERDICTS[memory.verdict]}: {measure_of(memory)} {memory.change:+.1%} ({was} to {now})"


def measure_of(memory: MemoryChange) -> str:
    return _FIGURES[memory.measure].lower()


def figure_rows(memory: MemoryChange) -> list[list[str]]:
    """Each has a title, before, after and the change. A figure that neither side has is left out."""
    rows = []
    for key, title in _FIGURES.items():
        was, now = getattr(memory.before, key), getattr(memory.after, key)
        if was is not None or now is not None:
            change = f"{now / was - 1:+.1%}" if was and now is not None else UNKNOWN
            rows.append([title, *(UNKNOWN if size is None else sized(size) for size in (was, now)), change])
    return rows


def causes_title(memory: MemoryChange) -> str:
    return f"Memory alive {'in the snapshot' if memory.before.peak_rise_bytes is None else 'at the peak'}"


def cause_rows(memory: MemoryChange) -> list[list[str]]:
    return [
        [each.kind, each.name, sized(each.before_bytes), sized(each.after_bytes), _signed(each.change_bytes)]
        for each in memory.causes
    ]


def _signed(size: int) -> str:
    return "+" * (size > 0) + sized(size)
