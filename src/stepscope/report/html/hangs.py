"""Where the ranks of a hung job stand, and the stalls that passed."""

from __future__ import annotations

from stepscope.analysis.hangs.figures import Hang
from stepscope.report.hang_view import STATES
from stepscope.report.html.panels import Column, Panel, Section, section, table
from stepscope.trace.notices import number_ranges

_REST = "stepscope report --json"
_STANDINGS = (
    Column("Ranks", "ranks", "text"),
    Column("State", "state", "text"),
    Column("First unfinished call", "call", "name"),
    Column("Line", "where", "name"),
)
_WAITS = (
    Column("Collective", "collective", "name"),
    Column("Group", "group", "text"),
    Column("Number", "number", "id"),
    *(Column(key.capitalize(), key, "text") for key in ("waiting", "missing", "unknown")),
    Column("Called from", "where", "name"),
)
_STALLS = (
    Column("Step", "step", "id"),
    Column("Outcome", "outcome", "text"),
    Column("Lasted (s)", "lasted_s", "figure"),
    Column("Usual step (s)", "usual_s", "figure"),
    Column("Held up by ranks", "culprits", "text"),
    Column("Line", "where", "name"),
)


def hang_section(hangs: list[Hang], most: int) -> list[Section]:
    hang = next((each for each in reversed(hangs) if each.outcome == "hang"), None)
    stalls = [
        vars(each)
        | {"outcome": each.outcome.replace("_", " "), "culprits": number_ranges(each.culprits)}
        | {"where": each.standings[0].where if each.standings else None}
        for each in hangs
        if each is not hang
    ]
    return section(
        "hangs",
        "Hang" if hang else "Stalls",
        *(_panels(hang, most) if hang else ()),
        table("stalls", "Stalls", stalls, _STALLS, most=most, rest=_REST),
    )


def _panels(hang: Hang, most: int) -> list[Panel | None]:
    standings = [
        vars(each) | {"ranks": number_ranges(each.ranks), "state": STATES.get(each.state, each.state.replace("_", " "))}
        for each in hang.standings
    ]
    waits = [
        vars(each) | {key: number_ranges(getattr(each, key)) for key in ("waiting", "missing", "unknown")}
        for each in hang.waits
    ]
    panels = [
        table("standings", "Where the ranks stand", standings, _STANDINGS, most=most, notes=hang.caveats, rest=_REST),
        table("waits", "Calls that cannot end", waits, _WAITS, most=most, rest=_REST),
    ]
    for first in hang.standings[:1]:
        if first.stack:
            data = {"rows": [("", line) for line in first.stack[:most]], "code": True}
            panels.append(Panel("hang-stack", "notes", f"Stack of rank {first.ranks[0]}", data, "Innermost first."))
    return panels
