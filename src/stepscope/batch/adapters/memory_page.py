"""Writes the HTML report of a memory snapshot. Arguments: SNAPSHOT PAGE. Prints the summary's line."""

from __future__ import annotations

import json
import sys
from pathlib import Path

from stepscope._errors import StepscopeError
from stepscope._run import load
from stepscope.report.html.saving import save_beside


def _write_page(snapshot: Path, page: Path) -> str:
    report = load(snapshot).report()
    if not any(memory.timeline for rank in report.ranks for memory in rank.memory or ()):
        return "(no allocation recorded)"
    return str(save_beside(report.to_html(), page))


if __name__ == "__main__":
    try:
        print(json.dumps({"MemTrace": _write_page(*map(Path, sys.argv[1:3]))}))
    except StepscopeError as error:
        sys.exit(str(error))
