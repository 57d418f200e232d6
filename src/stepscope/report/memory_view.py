"""Memory in the terminal: a short section for the report, and the full tables for the summary."""

from __future__ import annotations

import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import RenderableType
from rich.text import Text

from stepscope.diagnosis import fragmentation, memory_leak, out_of_memory
from stepscope.diagnosis.finding import NO_MEMORY, Check, Finding
from stepscope.report.text import UNKNOWN, Unshrunk, grid, percent, plain, shortened
from stepscope.trace.notices import counted, sized

if TYPE_CHECKING:
    from stepscope.report.report import Report

Record = dict[str, Any]

_MOST_ROWS = 8
LEAST_HOST_BYTES = 1 << 20
HOLDERS = {
    "modules": ("module", "record with stepscope run --memory, or give the Profiler its model"),
    "operators": ("operator", "record with --memory, or a snapshot with native_stacks"),
    "sources": ("source line", "record with --memory --stacks, or --backend memory"),
}
BASES = {
    "tensors": "This counts torch's tensors, not the whole process.",
    "recording": "The trace gives no totals, so this leaves out all that was allocated before it began.",
}


def worth_showing(check: Check, report: Report) -> bool:
    """Most traces are not meant to hold memory, and a CPU has no reserve to fragment."""
    measured = [memory for rank in report.ranks for memory in rank.memory or ()]
    if check.kind == fragmentation.KIND:
        return any(memory.reserved_bytes is not None for memory in measured)
    logged = report.step_log is not None and (check.unavailable is None or not report.ranks)
    return check.kind != memory_leak.KIND or bool(measured) or logged


def memory_gain(finding: Finding) -> str:
    if finding.kind == out_of_memory.KIND:  # its title has the size
        return ""
    size = sized(finding.cost_bytes)
    return f": {size} more with each step" if finding.kind == memory_leak.KIND else f": a fix would free up to {size}"


def memory_section(report: Report, width: int) -> list[RenderableType]:
    records = [
        asdict(replace(memory, timeline=None)) | {"rank": rank.rank, "file": rank.files[memory.file]}
        for rank in report.ranks
        for memory in rank.memory or ()
    ]
    # The host of a job on a device holds a few scalars.
    on_device = {rank.rank for rank in report.ranks if rank.device != "cpu"}
    records = [
        e for e in records if e["device"] != "cpu" or e["rank"] not in on_device or _level(e) >= LEAST_HOST_BYTES
    ]
    if not records:
        return []
    ordered = _by_weight(records)
    parts = _overview(ordered, _MOST_ROWS) + _categories(ordered[0], several=len(ordered) > 1)
    for key, (noun, _) in HOLDERS.items():
        for holder in (each for each in ordered[0][key][:1] if each["name"] is not None):
            line = Text(f"Largest {noun}: {sized(holder['bytes'])}, ")
            parts.append(line + shortened(holder["name"], max(width - len(line), 24)))
    return parts


def memory_tables(records: list[Record], limit: int, width: int) -> list[RenderableType]:
    """A `limit` of 0 shows every row, and the tables of every device."""
    if not records:
        return [Text(), Text(f"No memory tables, as {NO_MEMORY}.", "dim")]
    ordered = _by_weight(records)
    parts = _overview(ordered, limit)
    detailed = ordered[: 2 if limit else None]
    for record in detailed:
        parts += _categories(record, several=len(ordered) > 1)
        for key, (noun, remedy) in HOLDERS.items():
            parts += _holders(record[key], noun, remedy, limit, width)
        parts += _steps(record["steps"], limit)
    if len(detailed) < len(ordered):
        parts += [
            Text(),
            Text(f"The tables of {len(ordered) - len(detailed):,} more need --limit 0 or --ranks.", "dim"),
        ]
    return parts


def _level(record: Record) -> int:
    return sum(category["bytes"] for category in record["categories"])


def _by_weight(records: list[Record]) -> list[Record]:
    """What ran out comes first, and the host of a job on a device comes last."""
    return sorted(records, key=lambda each: (not each["out_of_memory"], each["device"] == "cpu", -_level(each)))


def _overview(records: list[Record], limit: int) -> list[RenderableType]:
    shown = records[: limit or None]
    columns = {
        "peak": [each["peak_bytes"] for each in shown],
        "rise to peak": [each["peak_rise_bytes"] for each in shown],
        "at the end": [each["allocated_bytes"] for each in shown],
        "reserved": [each["reserved_bytes"] for each in shown],
        "largest free": [each["pool"] and each["pool"]["largest_free_block_bytes"] for each in shown],
        "growth a step": [each["growth_per_step_bytes"] for each in shown],
    }
    columns = {name: values for name, values in columns.items() if any(value is not None for value in values)}
    files = len({(each["rank"], each["device"]) for each in records}) < len(records)
    names_of_files = _short_names([each["file"] for each in shown])
    table = grid("rank", "device", *["file"] * files, *columns, text_columns=2 + files)
    for row, record in enumerate(shown):
        names = [
            plain(str(record["rank"])),
            plain(record["device"]),
            *[shortened(names_of_files[row], 24)] * files,
        ]
        table.add_row(*names, *(UNKNOWN if each[row] is None else sized(each[row]) for each in columns.values()))
    parts: list[RenderableType] = [Text(), Text("Memory", "bold"), Unshrunk(table)]
    if hidden := len(records) - len(shown):
        parts.append(Text(f"{counted(hidden, 'smaller row')} not shown; --json lists all.", "dim"))
    if (refusal := records[0]["out_of_memory"]) and not refusal["survived"]:
        line = f"Rank {records[0]['rank']} ran out of memory asking for {sized(refusal['requested_bytes'])}"
        line += f" in {refusal['source']}" if refusal["source"] else ""
        parts.append(plain(f"{line}. The cause is {refusal['cause'] or 'unknown'}.", "bold red"))
    return parts


def _short_names(files: list[str]) -> list[str]:
    """Without the words at either end that all of them share."""
    names = [Path(file).name for file in files]
    words = [re.findall(r"[^/_.]+[/_.]*", each) for each in (names if len(set(names)) > 1 else files)]
    for end in (0, -1):
        while len(set(files)) > 1 and min(map(len, words)) > 1 and len({each[end] for each in words}) == 1:
            for each in words:
                del each[end]
    return ["".join(each).rstrip("/_.") for each in words]


def _categories(record: Record, *, several: bool) -> list[RenderableType]:
    if not (level := _level(record)):
        return []
    at_peak = record["peak_rise_bytes"] is not None
    details = [f"rank {record['rank']}, device {record['device']}, {Path(record['file']).name}"] * several
    details += [f"step {record['peak_step']}"] * (record["peak_step"] is not None)
    details += [f"in {record['peak_phase']}"] * (record["peak_phase"] not in (None, "other"))
    title = ("Alive at the peak" if at_peak else "Alive at the snapshot") + f" ({', '.join(details)})" * bool(details)
    table = grid("category", "size", "share", *["most at any time"] * at_peak)
    for each in record["categories"]:
        sizes = (sized(each["bytes"]), percent(each["bytes"] / level), *[sized(each["most_bytes"])] * at_peak)
        table.add_row(each["name"] + " (inferred)" * each["inferred"], *sizes)
    remarks = [BASES[record["basis"]]] if record["basis"] in BASES else []
    if not at_peak:
        remarks.append("It has no history, so the peak is unknown; record with stepscope run --backend memory.")
    names = {each["name"] for each in record["categories"]}
    if "parameters" not in names and ("unknown" in names or record["basis"] == "recording"):
        remarks.append("To name parameters and what else is older than the recording, use stepscope run --memory.")
    return [Text(), plain(title, "bold"), Unshrunk(table), *(Text(remark, "dim") for remark in remarks)]


def _holders(holders: list[Record], noun: str, remedy: str, limit: int, width: int) -> list[RenderableType]:
    named = [holder for holder in holders if holder["name"] is not None]
    if not named:
        return [Text(f"No {noun} is known; {remedy}.", "dim")] if holders else []
    total, shown = sum(holder["bytes"] for holder in holders), named[: limit or None]
    rows = [(holder["name"], holder["bytes"]) for holder in shown]
    if hidden := named[len(shown) :]:
        rows.append((f"({len(hidden):,} more)", sum(holder["bytes"] for holder in hidden)))
    rows += [("(not attributed)", holder["bytes"]) for holder in holders[len(named) :]]
    table = grid(noun, "size", "share")
    for name, size in rows:
        table.add_row(shortened(name, max(width - 22, 24)), sized(size), percent(size / total))
    return [Text(), Unshrunk(table)]


def _steps(steps: list[Record], limit: int) -> list[RenderableType]:
    if not steps:
        return []
    table = grid("step", "peak", "at its end", "growth")
    for place, step in enumerate(steps[: limit or None], 1):
        sizes = (step[key] for key in ("peak_bytes", "allocated_bytes", "growth_bytes"))
        name = f"update {place}" if step["step"] is None else str(step["step"])
        table.add_row(name, *(UNKNOWN if size is None else sized(size) for size in sizes))
    hidden = len(steps) - table.row_count
    return [Text(), Unshrunk(table), *[Text(f"{counted(hidden, 'more step')} not shown.", "dim")] * bool(hidden)]
