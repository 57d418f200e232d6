"""Where the peak goes, and the roofline."""

from __future__ import annotations

import json

from stepscope.analysis.flops.peaks import find_peak
from stepscope.analysis.flops.rating import Flops
from stepscope.report.flops_view import LABELS, coverage_text
from stepscope.report.html.panels import Column, Panel, Part, Section, bars, colour_of, section, table
from stepscope.report.report import Report
from stepscope.report.summary import Record

_MOST_POINTS = 200
_COLUMNS = (
    Column("Operator", "name", "name"),
    Column("Shapes", "shapes", "name"),
    Column("dtype", "dtype", "text"),
    Column("Calls", "calls", "count"),
    Column("Time", "time_ms", "ms"),
    Column("TFLOP/s", "tflops_per_s", "figure"),
    Column("GB/s", "gb_per_s", "figure"),
    Column("FLOP/byte", "flops_per_byte", "figure"),
    Column("Bound by", "bound", "text"),
    Column("Of its roof", "share_of_roof", "share"),
)
_DTYPES = (
    Column("dtype", "dtype", "text"),
    Column("TFLOP a step", "tflop_per_step", "figure"),
    Column("TFLOP/s", "tflops_per_s", "figure"),
    Column("Peak TFLOP/s", "peak_tflops", "figure"),
    Column("HFU", "hfu", "percent"),
    Column("MFU", "mfu", "percent"),
)


def flops_section(report: Report, roofline: list[Record], most: int) -> list[Section]:
    rows = [row | {"shapes": _shapes(row)} for row in roofline]
    flops = report.flops
    lead = "Each operator and shape, over the whole trace."
    roofed = any(row["share_of_roof"] is not None for row in rows)
    return section(
        "flops",
        "FLOPs",
        *((_losses(flops), _dtypes(flops, most), _roofline(flops, rows)) if flops else ()),
        table(
            "roofline-table",
            "Operators against their roof" if roofed else "Operators by shape",
            rows,
            _COLUMNS,
            most=most,
            by="time_ms",
            lead=lead,
            searched=True,
        ),
    )


def _shapes(row: Record) -> str:
    return " ".join(json.dumps(shape, separators=(",", ":")) for shape in row["input_shapes"] if shape)


def _losses(flops: Flops) -> Panel | None:
    if flops.lost is None or flops.mfu is None:
        return None
    parts = [
        Part(LABELS.get(name, name), "compute" if name == "mfu" else colour_of(name), "", share)
        for name, share in {"mfu": flops.mfu, **flops.lost}.items()
        if share > 0
    ]
    return bars("mfu-losses", "Where the peak goes", parts, "Shares of what the device could have done in these steps.")


def _dtypes(flops: Flops, most: int) -> Panel | None:
    rows = [vars(row) | {"dtype": dtype} for dtype, row in flops.by_dtype.items() if row.tflops_per_s is not None]
    lead = "" if flops.coverage is None else f"A formula covers {coverage_text(flops.coverage)} of matrix-like time."
    lead += f" Peaks are the dense ones of the {flops.peak_device}." if flops.peak_device else ""
    if not rows and flops.notes:
        return Panel("dtypes", "notes", "Executed FLOPs", {"rows": [("", note) for note in flops.notes]}, wide=False)
    return table("dtypes", "Executed FLOPs", rows, _DTYPES, most=most, lead=lead, notes=flops.notes, wide=False)


def _roofline(flops: Flops, rows: list[Record]) -> Panel | None:
    placed = [row for row in rows if row["flops_per_byte"] and row["tflops_per_s"]]
    if not placed:
        return None
    peak = find_peak(flops.peak_device or "")
    keys = ("name", "shapes", "dtype", "calls", "time_ms", "share", "flops_per_byte", "tflops_per_s", "share_of_roof")
    roofs: dict[float, list[str]] = {}
    for dtype, row in flops.by_dtype.items():
        if row.peak_tflops:
            roofs.setdefault(row.peak_tflops, []).append(dtype)
    data = {
        "points": [{key: row[key] for key in keys} for row in placed[:_MOST_POINTS]],
        "roofs": [(", ".join(dtypes), tflops) for tflops, dtypes in roofs.items()],
        "gb_per_s": peak and peak.gb_per_s,
    }
    notes = [] if roofs else ["The device's peak is unknown, so there is no roof. Give --peak-tflops or --device."]
    if len(placed) > _MOST_POINTS:
        notes.append(f"The {_MOST_POINTS} longest of {len(placed):,} are drawn.")
    lead = "A dot is one operator and shape, and its area is its time."
    lead += " Large dots far below the roof have most to gain." if roofs else ""
    return Panel("roofline", "roofline", "Roofline", data, lead, notes)
