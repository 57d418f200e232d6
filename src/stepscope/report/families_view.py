"""Device time by kernel family in the terminal."""

from __future__ import annotations

from itertools import groupby

from rich.console import RenderableType
from rich.text import Text

from stepscope.report.summary import Record
from stepscope.report.text import Unshrunk, grid, number, percent

_LEAST_SHARE = 0.01
"""Of its family, for a precision to be named."""


def family_table(records: list[Record], unit: str) -> list[RenderableType]:
    """One line for each family, with the shares of its precisions."""
    if not records:
        return []
    per_step = records[0]["step_ms"] is not None
    table = grid("family", "precision", "calls", "total", *["a step"] * per_step, "share", text_columns=2)
    for family, group in groupby(records, key=lambda row: row["family"]):
        rows = list(group)
        total, step, share = (
            sum(row[key] or 0 for row in rows) for key in ("device_total_ms", "step_ms", "device_share")
        )
        named = [row for row in rows if row["precision"] and row["device_total_ms"] > _LEAST_SHARE * total]
        precisions = ", ".join(f"{row['precision']} {row['device_total_ms'] / total:.0%}" for row in named[:3])
        times = [number(total, unit), *[number(step, unit)] * per_step]
        table.add_row(family, precisions, f"{sum(row['calls'] for row in rows):,}", *times, percent(share))
    return [Text(), Text(f"Device work by family ({unit}, whole trace; overlaps count twice)", "bold"), Unshrunk(table)]
