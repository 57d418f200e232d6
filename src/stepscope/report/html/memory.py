"""Memory over time, and what is alive at the peak."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from stepscope.analysis.memory.figures import Holder, Memory, place_of
from stepscope.analysis.memory.layers import Layers
from stepscope.report.details import Details
from stepscope.report.html.panels import Column, Panel, Part, Section, bars, facts, section, table
from stepscope.report.memory_choice import detailed_memory, heaviest_memory, level_of
from stepscope.report.memory_view import BASES, HOLDERS
from stepscope.report.report import Report
from stepscope.report.steplog import StepLogReport
from stepscope.trace.notices import counted, sized

_OVERVIEW = (
    Column("Rank", "rank", "id"),
    Column("Device", "device", "text"),
    Column("File", "file", "name"),
    Column("Peak", "peak_bytes", "bytes"),
    Column("Rise to the peak", "peak_rise_bytes", "bytes"),
    Column("At the end", "allocated_bytes", "bytes"),
    Column("Reserved", "reserved_bytes", "bytes"),
    Column("Growth a step", "growth_per_step_bytes", "bytes"),
)


def memory_section(report: Report, details: Details | None, most: int) -> list[Section]:
    found, chosen = heaviest_memory(report), detailed_memory(report)
    panels: list[Panel | None] = []
    if len(found) > 1:
        rows = [vars(each) | {"rank": rank.rank, "file": Path(rank.files[each.file]).name} for rank, each in found]
        lead = f"The panels below are of rank {chosen[0][0].rank}." if len(chosen) < len(found) else ""
        panels.append(table("memory-table", "Every device", rows, _OVERVIEW, most=4 * most, lead=lead))
    for place, (rank, brief) in enumerate(chosen):
        memory, layers = details.memory[place] if details else (brief, None)
        whose = f"On {place_of(memory, rank.rank)}"
        whose += f", in {Path(rank.files[memory.file]).name}." if len(rank.files) > 1 else "."
        panels += [_over_time(memory, layers, place, whose), *_panels(memory, place, whose, most)]
    return section("memory", "Memory", *panels, _logged(report.step_log) if report.step_log else None)


def _panels(memory: Memory, place: int, whose: str, most: int) -> Iterator[Panel | None]:
    when, level = "at the snapshot" if memory.peak_rise_bytes is None else "at the peak", level_of(memory)
    parts = [
        Part(each.name + " (inferred)" * each.inferred, "neutral", sized(each.bytes), each.bytes / level)
        for each in memory.categories
        if each.bytes > 0 and level
    ]
    notes = [BASES[memory.basis]] if memory.basis in BASES else []
    if memory.peak_rise_bytes is None:
        notes.append("It has no history, so the peak is unknown; record with stepscope run --backend memory.")
    tables = []
    for key in ("sources", "modules", "operators"):
        (noun, remedy), holders = HOLDERS[key], getattr(memory, key)
        if any(holder.name for holder in holders):
            tables.append(_holders(f"memory-{key}-{place}", f"Alive {when}, by {noun}", noun, holders, level, most))
        elif holders and key == "sources":
            notes.append(f"No {noun} is known; {remedy}.")
    yield bars(f"memory-categories-{place}", f"Alive {when}, by category", parts, whose, notes)
    yield facts(f"memory-pool-{place}", "The allocator", _facts(memory), whose)
    yield from tables


def _over_time(memory: Memory, layers: Layers | None, place: int, whose: str) -> Panel | None:
    timeline = layers.timeline if layers else memory.timeline
    if timeline is None or len(timeline.time_ms) < 2:
        return None
    timed = timeline.time_ms[-1] > 0
    x = timeline.time_ms if timed else list(range(len(timeline.time_ms)))
    lines = [{"name": "allocated", "colour": "memory", "filled": True, "x": x, "y": timeline.allocated_bytes}]
    if timeline.reserved_bytes:
        lines.append({"name": "reserved", "colour": "ink", "dashed": True, "x": x, "y": timeline.reserved_bytes})
    top = max(timeline.allocated_bytes)
    peak = "peak " + sized(top) + ("" if memory.peak_phase in (None, "other") else f", in {memory.peak_phase}")
    ends = [(each.end_ms, "" if each.step is None else f"end of step {each.step}") for each in memory.steps[:64]]
    data = {
        "lines": lines,
        "x": "ms" if timed else "event",
        "y": "bytes",
        "stepped": True,
        "layers": list(layers.bytes.items()) if layers else [],
        "rules": ends if timed else [],
        "peak": (x[timeline.allocated_bytes.index(top)], top, peak),
    }
    whose += f" Colours are the {HOLDERS[layers.by + 's'][0]}s that hold most." if layers else ""
    return Panel(f"memory-{place}", "lines", "Memory over time", data, whose)


def _holders(id: str, title: str, noun: str, holders: list[Holder], level: int, most: int) -> Panel | None:
    rows = [
        {"name": each.name or "(not attributed)", "bytes": each.bytes, "share": each.bytes / level if level else None}
        for each in holders
    ]
    columns = [Column(noun.capitalize(), "name", "name"), Column("Size", "bytes", "bytes")]
    columns.append(Column("Share", "share", "share"))
    unnamed = any(each.name is None and each.bytes > level / 2 for each in holders)
    notes = [
        "What is not attributed is older than the recording, or was allocated where that was not recorded."
    ] * unnamed
    return table(id, title, rows, columns, most=most, by="bytes", notes=notes, wide=id.startswith("memory-sources"))


def _facts(memory: Memory) -> Iterator[tuple[str, str | None]]:
    sizes = {
        "Peak allocated": memory.peak_bytes,
        "Peak reserved": memory.peak_reserved_bytes,
        "Allocated at the end": memory.allocated_bytes,
        "Reserved at the end": memory.reserved_bytes,
        "Growth a step": memory.growth_per_step_bytes,
    }
    yield from ((name, sized(size)) for name, size in sizes.items() if size is not None)
    if pool := memory.pool:
        yield "Free", f"{sized(pool.free_bytes)} in {counted(pool.segments, 'segment')}"
        yield "Free in split segments", sized(pool.split_free_bytes)
        yield "Largest free block", sized(pool.largest_free_block_bytes)
        yield "Segments kept by", pool.pinned_by
    if refusal := memory.out_of_memory:
        place = f" in {refusal.source}" if refusal.source else ""
        cause = f"The cause is {refusal.cause or 'unknown'}." + " The job went on." * refusal.survived
        yield "Out of memory", f"{sized(refusal.requested_bytes)} refused{place}. {cause}"


def _logged(log: StepLogReport) -> Panel | None:
    series = log.series
    lines = [
        {
            "name": name,
            "colour": colour,
            "dashed": name == "host" and any(series.device_bytes),
            "x": series.step,
            "y": y,
        }
        for name, colour, y in (("device", "memory", series.device_bytes), ("host", "ink", series.host_bytes))
        if sum(map(bool, y)) > 1
    ]
    lead = "From the step log" + (", of the rank that holds most." if len(log.ranks) > 1 else ".")
    data = {"lines": lines, "x": "step", "y": "bytes"}
    return Panel("logged-memory", "lines", "Memory over the run", data, lead) if lines else None
