"""Collectives, and who waits in them, in the terminal."""

from __future__ import annotations

from statistics import fmean
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from stepscope.report.collectives import AcrossRanks
from stepscope.report.text import UNKNOWN, Unshrunk, grid, number, shortened
from stepscope.trace.notices import counted, number_ranges, sized

_MOST_RANKS, _MOST_ROWS = 8, 5


def across_section(across: AcrossRanks | None, unit: str) -> list[RenderableType]:
    if across is None:
        return []
    return _waiting(across, unit) + collectives_table(across.collectives, unit, _MOST_ROWS, across.more_collectives)


def collectives_table(records: list[dict[str, Any]], unit: str, limit: int, more: int = 0) -> list[RenderableType]:
    if not records:
        return []
    shown = records[: limit or None]
    headings = ("calls", "size", "total", "waiting", "transfer", "alg GB/s", "bus GB/s", "last")
    table = grid("operation", "ranks", *headings, text_columns=2)
    for row in shown:
        rates = (row["algorithm_gb_per_s"], row["bus_gb_per_s"])
        table.add_row(
            row["operation"],
            shortened(number_ranges(row["ranks"]), 12),
            f"{row['calls']:,}",
            sized(row["bytes"]) if row["bytes"] else UNKNOWN,
            *(number(row[key], unit) for key in ("total_ms", "wait_ms", "transfer_ms")),
            *(("" if row["all_ranks"] else ">") + number(rate, "ms") if rate else UNKNOWN for rate in rates),
            UNKNOWN if row["latest_rank"] is None else str(row["latest_rank"]),
        )
    parts: list[RenderableType] = [
        Text(),
        Text(f"Collectives ({unit} on a rank, whole trace)", "bold"),
        Unshrunk(table),
    ]
    if not all(row["all_ranks"] for row in shown):
        parts.append(Text("Where a group's ranks may not all be matched, transfer can include waiting.", "dim"))
    if hidden := len(records) - len(shown) + more:
        parts.append(Text(f"{counted(hidden, 'lighter row')}; stepscope summary --json lists all.", "dim"))
    return parts


def _waiting(across: AcrossRanks, unit: str) -> list[RenderableType]:
    waits = {each.rank: known for each in across.ranks if (known := [ms for ms in each.wait_ms if ms is not None])}
    if not waits:
        return []
    shown = set(sorted(waits, key=lambda rank: fmean(waits[rank]))[:_MOST_RANKS])
    table = grid("rank", "working", "waiting", "transfer", "last in", "clock offset", "error")
    for each in (each for each in across.ranks if each.rank in shown):
        times = (number(fmean(ms), unit) for ms in (each.work_ms, waits[each.rank], each.transfer_ms))
        clock = (number(ms, unit) for ms in (each.clock_offset_ms, each.clock_error_ms))
        table.add_row(str(each.rank), *times, f"{each.times_last:,} of {each.matched:,}", *clock)
    scope = "whole trace" if all(None in each.steps for each in across.ranks) else "mean step"
    parts: list[RenderableType] = [Text(), Text(f"Working and waiting ({unit}, {scope})", "bold"), Unshrunk(table)]
    if len(waits) > len(shown):
        parts.append(Text(f"{counted(len(waits) - len(shown), 'rank')} that wait more; --json lists all.", "dim"))
    if across.latest_rank is not None:
        parts.append(Text(f"Rank {across.latest_rank} is the latest of its peers: it waits least.", "dim"))
    return parts
