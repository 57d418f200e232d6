"""A Diff in the terminal."""

from __future__ import annotations

from rich.console import RenderableType
from rich.text import Text

from stepscope.report import diff_words as words
from stepscope.report.diff import Diff
from stepscope.report.text import Unshrunk, check_unit, grid, plain, shortened, warning_lines

_STYLES = {"faster": "bold green", "slower": "bold red"}
_BESIDE_NAMES = 46


def render_diff(diff: Diff, unit: str, width: int) -> list[RenderableType]:
    check_unit(unit)
    parts: list[RenderableType] = [plain(words.headline(diff), _STYLES.get(diff.verdict, "bold"))]
    parts += [plain(reason)] if (reason := words.reason(diff, unit)) else []
    figures = grid("", "before", "after", "change")
    for row in words.figure_rows(diff, unit):
        figures.add_row(*map(plain, row))
    parts += [Text(), Unshrunk(figures)]
    if diff.causes:
        change = words.change_heading(diff).replace(" at ", " at\n")
        room = min(width, 120) - _BESIDE_NAMES - max(map(len, change.splitlines()))
        causes = grid("kind", "name", "measure", "before", "after", change, text_columns=3)
        for kind, name, *rest in (words.cause_row(cause, unit) for cause in diff.causes):
            causes.add_row(kind, shortened(name, max(room, 20)), *rest)
        parts += [Text(), Text(words.causes_title(diff, unit), "bold"), Unshrunk(causes)]
    for title, lines in (("Findings", words.finding_lines(diff)), ("Notes", diff.notes)):
        parts += [Text(), Text(title, "bold"), *map(plain, lines)] if lines else []
    return parts + warning_lines(diff.warnings)
