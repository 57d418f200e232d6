"""A Summary in the terminal."""

from __future__ import annotations

from dataclasses import replace

from rich.console import RenderableType
from rich.text import Text

from stepscope.report.collectives_view import collectives_table
from stepscope.report.families_view import family_table
from stepscope.report.flops_view import flops_headline, flops_section, roofline_table
from stepscope.report.memory_view import memory_tables
from stepscope.report.modules_view import render_modules
from stepscope.report.summary import MEASURES, Record, Summary, column_of, sorted_records
from stepscope.report.text import Unshrunk, check_unit, grid, number, percent, shortened, warning_lines
from stepscope.trace.notices import counted, numbered

_LEAST_NAME_WIDTH = 24
_KERNEL_MEASURES = tuple(measure for measure in MEASURES if measure != "self")


def render_summary(summary: Summary, unit: str, limit: int, width: int) -> list[RenderableType]:
    """A `limit` of 0 shows every row."""
    check_unit(unit)
    on_device = [row for row in summary.operators if row["device_total_ms"]]
    parts: list[RenderableType] = [Text(f"Whole traces of {numbered('rank', summary.ranks)}, in {unit}.")]
    parts += flops_headline(summary.flops, [summary.flops] * len(summary.ranks))
    for title, records, side, measures in (
        ("Operators, host time", summary.operators, "host", MEASURES),
        ("Operators, device time", on_device, "device", MEASURES),
        ("Kernels", summary.kernels, "device", _KERNEL_MEASURES),
    ):
        ordered = sorted_records(records, summary.sort, side)
        parts += record_table(title, ordered, side, measures, unit, limit, width)
    parts += family_table(summary.kernel_families, unit)
    parts += collectives_table(summary.collectives, unit, limit)
    parts += flops_section(summary.flops and replace(summary.flops, lost=None), summary.warnings, False)
    parts += roofline_table("Roofline", summary.roofline, unit, limit, width)
    if summary.operators:
        parts += render_modules(summary.modules, summary.module_coverage, unit, limit, width)
    return parts + memory_tables(summary.memory, limit, width) + warning_lines(summary.warnings)


def record_table(
    title: str, records: list[Record], side: str, measures: tuple[str, ...], unit: str, limit: int, width: int
) -> list[RenderableType]:
    if not records:
        return []
    shown = records[: limit or None]
    lines: list[tuple[str, list[str], list[str]]] = []
    for record in shown:
        details = [f"rank {record['rank']} {key} {record[key]}" for key in ("thread", "stream") if key in record]
        details += [str(record["input_shapes"])] if record.get("input_shapes") else []
        lines.append((record["name"], details, _cells(record, side, measures, unit)))
        for child in record.get("children", []):
            if side == "host" or child["device_total_ms"]:
                lines.append(("  > " + child["name"], [], _cells(child, side, measures, unit)))

    headings = ("calls", *measures)
    figures_width = sum(
        2 + max(len(heading), *(len(cells[index]) for _, _, cells in lines)) for index, heading in enumerate(headings)
    )
    name_width = max(width - figures_width - 1, _LEAST_NAME_WIDTH)
    table = grid("name", *headings)
    for name, details, cells in lines:
        label = shortened(name, name_width)
        for detail in details:
            label.append("\n").append(shortened(f"  {detail}", name_width).plain, "dim")
        table.add_row(label, *cells)
    parts: list[RenderableType] = [Text(), Text(title, "bold"), Unshrunk(table)]
    if hidden := records[len(shown) :]:
        share = sum(record[column_of(side, "share")] or 0 for record in hidden)
        parts.append(Text(f"{counted(len(hidden), 'more row')}, with {percent(share)} of the time.", "dim"))
    return parts


def _cells(record: Record, side: str, measures: tuple[str, ...], unit: str) -> list[str]:
    values = ((measure, record[column_of(side, measure)]) for measure in measures)
    return [f"{record['calls']:,}", *(percent(v) if m == "share" else number(v, unit) for m, v in values)]
