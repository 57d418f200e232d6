"""The option that says which ranges are steps."""

from __future__ import annotations

from typing import Annotated

import typer

StepRange = Annotated[
    str | None,
    typer.Option(
        metavar="PATTERN",
        help="The ranges that are steps: a name, a shell pattern such as 'Batch *', or a regular expression.",
        show_default="marked, or inferred",
    ),
]
