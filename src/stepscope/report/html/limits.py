"""What was repaired, missing or not measured."""

from __future__ import annotations

from stepscope.report import glance
from stepscope.report.html.panels import Panel, Section, in_ms, section
from stepscope.report.report import Report
from stepscope.trace.notices import Notice, counted

_MOST_OF_A_KIND = 10


def limits_section(report: Report, most: int, *, whole: bool) -> list[Section]:
    rows = [("", f"{_sentence(names)}, as {why}.") for why, names in glance.subjects(report.checks).items() if why]
    if report.flops is None and glance.has_events(report):
        rows += [("", f"MFU. {rank.flops_unavailable}") for rank in report.ranks[:1] if rank.flops_unavailable]
    notes = [note for check in report.checks for note in check.notes]
    if (paused := glance.longest_pause_ms(report)) is not None:
        notes.append(f"The profiler paused the job for {in_ms(paused)}, outside the traced steps.")
    if not whole:
        notes.append(
            "This Report is a copy, without the run that it was made from. So the page has no timeline, heat map or "
            "modules, and only the top rows of each table."
        )
    return section(
        "limits",
        "Caveats",
        warning_panel(report.warnings),
        note_panel("unchecked", "Not checked or not measured", rows[:most]),
        note_panel("notes", "Notes", [("", note) for note in notes[:most]]),
    )


def warning_panel(warnings: list[Notice]) -> Panel | None:
    by_kind: dict[str, list[str]] = {}
    for notice in warnings:
        by_kind.setdefault(notice.kind, []).append(notice.message)
    rows = []
    for kind, messages in by_kind.items():
        rows += [(kind, message) for message in messages[:_MOST_OF_A_KIND]]
        if hidden := len(messages[_MOST_OF_A_KIND:]):
            rows.append((kind, f"And {counted(hidden, 'more warning')} of this kind; --json lists all."))
    return note_panel("warnings", "Repaired or missing", rows)


def note_panel(id: str, title: str, rows: list[tuple[str, str]]) -> Panel | None:
    return Panel(id, "notes", title, {"rows": rows}) if rows else None


def _sentence(text: str) -> str:
    return text[:1].upper() + text[1:]
