"""Where each rank of a hung job stands."""

from __future__ import annotations

from rich.console import RenderableType
from rich.text import Text

from stepscope.analysis.hangs.figures import Hang
from stepscope.report.text import UNKNOWN, grid, plain
from stepscope.trace.notices import counted, number_ranges, numbered

_MOST_ROWS, _MOST_FRAMES = 12, 8
STATES = {"absent": "did not arrive", "holds_gil": "holds the GIL"}


def hang_section(hangs: list[Hang]) -> list[RenderableType]:
    hang = next((hang for hang in reversed(hangs) if hang.outcome == "hang"), None)
    if hang is None or not hang.standings:
        return []
    parts: list[RenderableType] = []
    if len(hang.standings) > 1:
        has_lines = any(standing.where for standing in hang.standings)
        table = grid("ranks", "state", "first unfinished call", *["line"] * has_lines, text_columns=4)
        for standing in hang.standings[:_MOST_ROWS]:
            state = STATES.get(standing.state, standing.state.replace("_", " "))
            cells = [number_ranges(standing.ranks), state, standing.call or UNKNOWN]
            cells += [(standing.where or UNKNOWN).rpartition("/")[2]] * has_lines
            table.add_row(*(plain(cell, "red" if standing.ranks[0] in hang.culprits else "") for cell in cells))
        parts += [Text(), Text("Where the ranks stand", "bold"), table]
        if hidden := sum(len(standing.ranks) for standing in hang.standings[_MOST_ROWS:]):
            parts.append(Text(f"{counted(hidden, 'more rank')} not shown; --json lists all.", "dim"))
    first = hang.standings[0]
    if first.stack and first.ranks[0] in hang.culprits:
        parts += [Text(), Text(f"Stack of {numbered('rank', first.ranks[:1])}, innermost first", "bold")]
        parts += [plain(f"   {line}", "" if line == first.where else "dim") for line in first.stack[:_MOST_FRAMES]]
        if len(first.stack) > _MOST_FRAMES:
            hidden = len(first.stack) - _MOST_FRAMES
            parts.append(Text(f"   {counted(hidden, 'more frame')} not shown; --json lists all.", "dim"))
    return parts
