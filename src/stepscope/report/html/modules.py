"""Modules, as two icicles and a table."""

from __future__ import annotations

from stepscope.report.html.panels import Column, Panel, Section, section, table
from stepscope.report.modules import alike_together, side_of
from stepscope.report.report import Report
from stepscope.report.summary import Record
from stepscope.report.text import percent
from stepscope.trace.notices import counted

_LEAST_SHARE = 0.0005


def module_section(records: list[Record], report: Report, most: int) -> list[Section]:
    side, coverage = side_of(records), report.module_coverage
    measure = "time in operators" if side == "host" else "device time of operators"
    without = "Python code and waits" if side == "host" else "collectives and idle time"
    meaning = f"{measure}, added over {_extent(report)}, without {without}"
    columns = [
        Column("Module", "name", "name"),
        Column("Class", "class", "name"),
        Column("Calls", "calls", "count"),
        *(Column(way.capitalize(), f"{side}_{way}_ms", "ms") for way in ("forward", "backward", "total", "self")),
        Column("FLOPs", "flops", "flops"),
        Column("Share", f"{side}_share", "share"),
    ]
    lead = f"{meaning[0].upper()}{meaning[1:]}."
    share = coverage and coverage[side]
    notes = (
        [f"{percent(share)} of the {measure} in forward and backward has a module."] if isinstance(share, float) else []
    )
    by = f"{side}_self_ms" if any(row[f"{side}_self_ms"] for row in records) else f"{side}_forward_ms"
    together = alike_together(records)
    return section(
        "modules",
        "Modules",
        *(_icicle(together, side, way, meaning, most) for way in ("forward", "backward")),
        table("module-table", "Every module", records, columns, most=most, by=by, lead=lead, notes=notes),
    )


def _extent(report: Report) -> str:
    """Incomplete steps are in the sums too."""
    counts = {sum(step.state != "empty" for step in rank.steps) for rank in report.ranks}
    steps = counted(max(counts), "traced step") if len(counts) == 1 and max(counts) else "the whole trace"
    return steps + (f" and {len(report.ranks):,} ranks" if len(report.ranks) > 1 else "")


def _icicle(records: list[Record], side: str, way: str, meaning: str, most: int) -> Panel | None:
    """Each row comes after its parent's, so a node begins where its last sibling ended."""
    key = f"{side}_{way}_ms"
    total = sum(row[key] or 0 for row in records if row["parent"] is None)
    if not total:
        return None
    nodes = []
    free: dict[str | None, tuple[int, float]] = {None: (0, 0.0)}
    for row in records:
        (depth, start), ms = free[row["parent"]], row[key] or 0
        free[row["parent"]], free[row["name"]] = (depth, start + ms), (depth + 1, start)
        if ms >= _LEAST_SHARE * total:
            label = row["name"].removeprefix(f"{row['parent']}.")
            label += f" ({row['class']})" if row["class"] and (label == "*" or label.isdigit()) else ""
            nodes.append({"label": label, "name": row["name"], "class": row["class"], "calls": row["calls"]})
            nodes[-1] |= {"depth": depth, "start": start, "ms": ms}
    least = sorted(node["ms"] for node in nodes)[-most:][0] if nodes else 0
    data = {"nodes": [node for node in nodes if node["ms"] >= least], "total": total, "colour": way}
    lead = f"Width is {meaning}. Each module lies under its parent; choose one to zoom in."
    lead += " A * adds up numbered siblings." if any("*" in row["name"] for row in records) else ""
    return Panel(f"modules-{way}", "icicle", way.capitalize(), data, lead, wide=False)
