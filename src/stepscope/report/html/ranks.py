"""Across ranks: the heat maps, waiting against working, and the collectives."""

from __future__ import annotations

from statistics import fmean
from typing import Any

import numpy as np

from stepscope.analysis.heat import Heat, runs_of
from stepscope.report.details import Details, step_splits
from stepscope.report.html.panels import Column, Panel, Section, section, table
from stepscope.report.report import Report
from stepscope.report.steplog_view import outside_backward
from stepscope.report.summary import Record
from stepscope.trace.notices import number_ranges
from stepscope.trace.schema import PHASES

_MOST_COLUMNS = 128
_MOST_NAMED = 4
_FEW_RANKS = 12
_MEASURES = {
    "working": "working",
    "waiting": "waiting for other ranks",
    "transfer": "transfer",
    "held": "held up by collectives",
    "outside_backward": "outside backward",
    "step": "whole step",
}
_REST = "stepscope report --json"
_COLLECTIVES = (
    Column("Operation", "operation", "text"),
    Column("Group", "group", "text"),
    Column("Ranks", "who", "text"),
    Column("Calls", "calls", "count"),
    Column("Size", "bytes", "bytes"),
    *(
        Column(title, f"{key}_ms", "ms")
        for title, key in (("Total", "total"), ("Waiting", "wait"), ("Transfer", "transfer"))
    ),
    Column("Algorithm GB/s", "algorithm_gb_per_s", "figure"),
    Column("Bus GB/s", "bus_gb_per_s", "figure"),
    Column("Most often last", "latest_rank", "id"),
)
_OF_A_RANK = (
    Column("Rank", "rank", "id"),
    Column("Host", "host", "text"),
    Column("Last step", "last_step", "id"),
    *(Column(key.capitalize(), key, "ms") for key in ("step", "working", "waiting", "transfer", "held", *PHASES)),
    Column("Outside backward", "outside_backward", "ms"),
    Column("Clock offset", "clock", "ms"),
)


def rank_section(report: Report, details: Details | None, most: int) -> list[Section]:
    traced, logged = _traced_rows(report), _logged_rows(report)
    from_logs = len(logged) > len(traced)
    lead = "A mean step" + (", from the step logs." if from_logs else " of the traces.")
    lead = lead if from_logs or report.step_time else "Over the whole trace."
    if not from_logs and report.step_time and any(rank.device_time for rank in report.ranks) and report.across_ranks:
        lead += (
            " Working, waiting and transfer follow the device, whose steps can be longer or shorter than the host's."
        )
    across = report.across_ranks
    count = max(len(traced), len(logged))
    named = [rank for each in report.findings if len(each.ranks) <= min(count / 2, _MOST_NAMED) for rank in each.ranks]
    named = sorted(set(named[:_MOST_NAMED]))
    by = None if count <= _FEW_RANKS else "outside_backward" if from_logs else "working" if across else "step"
    collectives = details.summary.collectives if details else across.collectives if across else []
    return section(
        "ranks",
        "Ranks" if traced or logged else "Communication",
        _heat("traced-heat", "Ranks by traced step", details.traced_heat, named) if details else None,
        _heat("logged-heat", "Ranks by step, over the run", details.logged_heat, named) if details else None,
        _waiting(traced, report.step_time is not None, named) or _by_phase(logged, named),
        table(
            "rank-table",
            "Every rank",
            logged if from_logs else traced,
            _OF_A_RANK,
            most=4 * most,
            by=by,
            lead=lead,
            rest=_REST,
        ),
        _collectives(collectives, most),
    )


def _collectives(records: list[Record], most: int) -> Panel | None:
    rows = [row | {"who": number_ranges(row["ranks"])} for row in records]
    partial = "Where not all of a group's ranks were matched, transfer can include waiting, and rates are lower bounds."
    notes = [] if all(row["all_ranks"] for row in rows) else [partial]
    lead = "Means of each row's ranks, over the whole trace, hidden behind compute or not."
    lead += " Waiting is for the last rank to begin."
    return table(
        "collective-table",
        "Collectives",
        rows,
        _COLLECTIVES,
        most=most,
        by="total_ms",
        lead=lead,
        notes=notes,
        searched=True,
    )


def _traced_rows(report: Report) -> list[Record]:
    splits, rows = step_splits(report), []
    clocks = {each.rank: each.clock_offset_ms for each in report.across_ranks.ranks} if report.across_ranks else {}
    for rank in report.ranks:
        steps = list(splits.get(rank.rank, {}).values())
        if any("held" in step for step in steps):
            steps = [{"working": step["working"], "held": sum(step.values()) - step["working"]} for step in steps]
        row: Record = {key: fmean(step[key] for step in steps) for key in (steps[0] if steps else ())}
        if rank.step_time is not None:
            row |= {"step": rank.step_time.mean_ms} | rank.step_time.phases_ms
        if row:
            rows.append(row | {"rank": rank.rank, "host": rank.host, "clock": clocks.get(rank.rank)})
    return rows if len(rows) > 1 else []


def _logged_rows(report: Report) -> list[Record]:
    ranks = report.step_log.ranks if report.step_log and len(report.step_log.ranks) > 1 else []
    return [
        {"rank": each.rank, "host": each.host, "last_step": each.last_step, "step": each.step_time.mean_ms}
        | each.step_time.phases_ms
        | {"outside_backward": outside_backward(each.step_time)}
        for each in ranks
    ]


def _heat(id: str, title: str, heat: Heat | None, named: list[int]) -> Panel | None:
    if heat is None:
        return None
    shared = len(heat.rows[0]) > 1
    measures = [
        {
            "name": _MEASURES.get(name, name),
            "scale": heat.scale(name),
            "ms": [float(f"{ms:.4g}") for ms in heat.ms[name].ravel().tolist()],
            "owners": heat.owners[name].ravel().tolist() if shared else None,
        }
        for name in (*_MEASURES, *PHASES)
        if name in heat.ms and np.nan_to_num(heat.ms[name]).any()
    ]
    lead = "Ranks that wait for one another take equally long, so a slow one shows in its own part of the step."
    if shared:
        lead += f" Each row is {len(heat.rows[0]):,} ranks, and shows the longest time among them."
    data = {
        "rows": [(row[0], row[-1]) for row in heat.rows],
        "columns": heat.columns,
        "measures": measures,
        "named": named,
    }
    notes = []
    if np.isnan(heat.ms["step"]).any():
        notes.append(
            "A blank cell was not recorded"
            + (", or is the first step, or was slowed by the profiler." if "logged" in id else ".")
        )
    return Panel(id, "heatmap", title, data, lead, notes) if measures else None


def _waiting(rows: list[Record], has_steps: bool, named: list[int]) -> Panel | None:
    rows = [row for row in rows if "working" in row]
    if len(rows) < 2:
        return None
    colours = {"working": "neutral", "transfer": "comm", "held": "comm", "waiting": "comm hatched"}
    layers = [(key, _MEASURES[key], colour) for key, colour in colours.items() if any(key in row for row in rows)]
    lead = f"{'A mean step' if has_steps else 'The whole trace'}. The late rank is the one that waits least."
    return _columns("Waiting against working", rows, [row["working"] for row in rows], layers, lead, named)


def _by_phase(rows: list[Record], named: list[int]) -> Panel | None:
    """Backward goes on top, so that the ranks' own work can be compared from one base line."""
    if not rows:
        return None
    phases = [phase for phase in sorted(PHASES, key="backward".__eq__) if any(phase in row for row in rows)]
    lead = "A mean step. A step log cannot tell waiting from working, but most waiting is in backward."
    weights = [row["outside_backward"] for row in rows]
    return _columns("Each rank's step", rows, weights, [(phase, phase, phase) for phase in phases], lead, named)


def _columns(
    title: str,
    rows: list[Record],
    weights: list[float],
    layers: list[tuple[str, str, str]],
    lead: str,
    named: list[int],
) -> Panel:
    runs = runs_of(range(len(rows)), _MOST_COLUMNS)
    shown = [rows[max(run, key=weights.__getitem__)] for run in runs]
    data: dict[str, Any] = {
        "noun": "rank",
        "spans": [(rows[run[0]]["rank"], rows[run[-1]]["rank"]) for run in runs],
        "stacks": [
            {"name": name, "colour": colour, "values": [row.get(key) for row in shown]} for key, name, colour in layers
        ],
    }
    data["pins"] = [
        (at, f"rank {rows[index]['rank']}")
        for at, run in enumerate(runs)
        for index in run
        if rows[index]["rank"] in named
    ]
    if len(runs[0]) > 1:
        data["owners"] = [row["rank"] for row in shown]
        lead += f" Each column is the one of {len(runs[0]):,} ranks that works longest."
    return Panel("waiting", "columns", title, data, lead)
