"""Runs one stage of the work on a capture beside others. DuckDB and NumPy let go of the interpreter's lock."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from stepscope.trace.sql import Connection, cores, interrupt_until_done

T = TypeVar("T")

_LEAST_EVENTS = 100_000


@contextlib.contextmanager
def beside(events: int, stage: Callable[[], T], cursor: Connection | None = None) -> Iterator[Callable[[], T]]:
    """Yield what gives the stage's result, to be called once. If the body fails, queries on `cursor` are ended."""
    if events < _LEAST_EVENTS or cores() < 2:
        yield stage
        return
    with ThreadPoolExecutor(1) as thread:
        work = thread.submit(stage)
        try:
            yield work.result
        except BaseException:
            if cursor is not None:
                interrupt_until_done(cursor, work)
            raise
