"""Chooses between this process and a pool, by how long the work proves to take."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from time import monotonic

from stepscope.executor.base import Executor, Failure, InProcess, Item, Result, Task
from stepscope.trace.sql import connect, cores, fetch_row

_WORTH_A_POOL_S = 2.0
"""A worker takes about half a second to start."""
_LEAST_ITEMS = 4
_MOST_WORKERS = 32
_BYTES_FOR_A_WORKER = 1 << 30


class AsNeeded(Executor):
    """Begins in this process, and hands the rest to a pool once that will pay."""

    def results(self, task: Task[Item, Result], items: Sequence[Item]) -> Generator[Result | Failure]:
        began = monotonic()
        for done, result in enumerate(InProcess().results(task, items), 1):
            yield result
            left = len(items) - done
            if left >= _LEAST_ITEMS and cores() > 1 and (monotonic() - began) / done * left > _WORTH_A_POOL_S:
                from stepscope.executor.pool import Pool

                yield from Pool(_room_for_workers()).results(task, items[done:])
                return


def _room_for_workers() -> int:
    """DuckDB's defaults follow a container's limits on processors and memory."""
    with connect() as connection:
        threads, limit = fetch_row(connection, "SELECT current_setting('threads'), current_setting('memory_limit')")
    number, _, unit = limit.partition(" ")
    memory = float(number) * 1024 ** ("KMGTP".find(unit[:1]) + 1)
    return max(1, min(cores(), int(threads), int(memory // _BYTES_FOR_A_WORKER), _MOST_WORKERS))
