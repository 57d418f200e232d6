"""A Diff as Markdown, for a comment on a pull request."""

from __future__ import annotations

import re

from stepscope.report import diff_words as words
from stepscope.report.diff import Diff
from stepscope.report.text import check_unit, printable, shortened

_LONGEST_NAME = 80
_SPECIAL = re.compile(r"[\\`*_\[\]<>|&~$]")
_LINKS_ITSELF = re.compile(r"(?<=[@#])(?=\w)|(?<=:)(?=//|\w+:)|(?<=www)(?=\.)")
"""Where a forge would see a mention, an issue, an address or an emoji."""


def render_markdown(diff: Diff, unit: str) -> str:
    check_unit(unit)
    blocks = [f"### {words.headline(diff)}", _text(words.reason(diff, unit) or "")]
    blocks.append(_table(["", "Before", "After", "Change"], words.figure_rows(diff, unit), 1))
    if diff.causes:
        rows = [words.cause_row(cause, unit) for cause in diff.causes]
        rows = [[kind, shortened(name, _LONGEST_NAME).plain, *rest] for kind, name, *rest in rows]
        headings = ["Kind", "Name", "Measure", "Before", "After", words.change_heading(diff).capitalize()]
        blocks += [f"**{words.causes_title(diff, unit)}**", _table(headings, rows, 3)]
    lines = [f"- **Warning:** {_text(notice.message)}" for notice in diff.warnings]
    lines += [f"- {_text(line)}" for line in (*words.finding_lines(diff), *diff.notes)]
    return "\n\n".join(filter(None, [*blocks, "\n".join(lines)]))


def _table(headings: list[str], rows: list[list[str]], text_columns: int) -> str:
    rule = ["---" if index < text_columns else "--:" for index in range(len(headings))]
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, rule, *(map(_text, row) for row in rows)))


def _text(text: str) -> str:
    return _LINKS_ITSELF.sub("&#8203;", _SPECIAL.sub(lambda found: "\\" + found[0], printable(text)))
