"""The options that say where per-rank work runs."""

from __future__ import annotations

from typing import Annotated

import typer

_PANEL = "Many ranks"

Jobs = Annotated[
    int | None,
    typer.Option(
        min=1,
        metavar="N",
        help="Processes to work in; with --ray, tasks at once.",
        show_default="one, or a pool for long work",
        rich_help_panel=_PANEL,
    ),
]
Ray = Annotated[
    str | None,
    typer.Option(
        metavar="ADDRESS",
        help="Work on this running Ray cluster, which shares the input and STEPSCOPE_CACHE_DIR.",
        rich_help_panel=_PANEL,
    ),
]
