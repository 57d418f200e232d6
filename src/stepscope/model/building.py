"""Chooses the steps to replay, and has each rank's ledger made."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from stepscope._errors import InputError
from stepscope.analysis.collectives.figures import Calls
from stepscope.analysis.collectives.job import match_windows
from stepscope.analysis.collectives.matching import Meeting
from stepscope.analysis.job import Job
from stepscope.analysis.ranks import RankFigures
from stepscope.analysis.steplog.ranks import RankLog
from stepscope.executor.base import Failure, Task
from stepscope.model.job import Window
from stepscope.model.logged import ledger_without_a_trace, with_log
from stepscope.model.traced import Order, ledger_of
from stepscope.store.dataset import Dataset, Progress
from stepscope.trace.notices import MIXTURES
from stepscope.trace.steps.tiling import NUMBERED

_MOST_STEPS = 64
_LEAST_LOGGED = 5
_RECORD = "Record a few steps with stepscope run"

_Member = tuple[RankFigures, int, Calls | None]
"""A rank, the number of one of its windows, and the collectives there."""


@dataclass(frozen=True)
class Model:
    job: Job
    windows: list[Window]
    logs: dict[int, RankLog]
    """Of the ranks whose ledgers have the lengths of their unprofiled steps."""


def build_model(job: Job, dataset: Dataset, progress: Progress) -> Model:
    if any(notice.kind in MIXTURES for notice in job.notices):
        raise InputError("these traces are not those of one run; pass one run at a time")
    logs = _present_logs(job)
    groups = [(orders, meetings) for members, meetings in _together(job) if (orders := _orders(members, dataset))]
    if not groups:
        return Model(job, [_of_the_log_alone(job, logs)], logs)
    # A window of fewer ranks, as a trigger may leave, would count the wait for the others as transfer.
    groups = [group for group in groups if len(group[0]) == max(len(orders) for orders, _ in groups)]
    every, ledgers = [order for orders, _ in groups for order in orders], []
    with dataset.executor.map(Task(ledger_of, lambda order: [order.capture.tables]), every) as results:
        for order, result in zip(every, results, strict=True):
            if isinstance(result, Failure):
                result.give_up(result.about(order.capture.source, "replay"))
            ledgers.append(with_log(result, logs[result.rank]) if result.rank in logs else result)
            progress("Replaying", len(ledgers), len(every))
    made = iter(ledgers)
    windows = [Window([next(made) for _ in orders], meetings) for orders, meetings in groups]
    return Model(job, windows, {ledger.rank: logs[ledger.rank] for ledger in ledgers if ledger.rank in logs})


def _together(job: Job) -> Iterator[tuple[list[_Member], list[Meeting]]]:
    """The captures of each window, and where they meet."""
    left = {(each.rank, step.window): each for each in job.ranks for step in each.steps}
    for matching in match_windows([each.calls for each in job.ranks], job.world_size):
        members = [(left.pop((rank, calls.window)), calls.window, calls) for rank, calls in matching.calls.items()]
        yield list(members), matching.meetings
    for window in sorted({window for _, window in left}):
        yield [(figures, own, None) for (_, own), figures in left.items() if own == window], []


def _orders(members: list[_Member], dataset: Dataset) -> list[Order]:
    """For the steps that all these ranks have whole, if there are any."""
    captures = {(capture.rank, capture.source): capture for capture in dataset.captures}
    usable = [(member, own) for member in members if (own := _usable(*member[:2]))]
    common, orders = set.intersection(*(set(own) for _, own in usable)) if usable else set(), []
    for (figures, window, calls), own in usable:
        rows = [row for key, row in own.items() if key in common or not common]
        steps = range(max(rows[0], rows[-1] + 1 - _MOST_STEPS), rows[-1] + 1)
        orders.append(Order(captures[figures.rank, figures.files[window]], calls, steps, np.isin(steps, rows)))
    return orders


def _usable(figures: RankFigures, window: int) -> dict[int, int]:
    """The rows of a capture's complete steps, by what other ranks would call them."""
    steps = [step for step in figures.steps if step.window == window]
    return {
        step.number if step.origin in NUMBERED else row: row
        for row, step in enumerate(steps)
        if step.complete and step.trusted and step.duration_ns > 0
    }


def _present_logs(job: Job) -> dict[int, RankLog]:
    """After a slowdown, of the steps from then on."""
    log = job.log
    if log is None:
        return {}
    ranks = log.ranks if log.turn is None else log.around if log.turn.change.ended else log.after
    return {each.rank: each for each in ranks if each.calm_steps >= _LEAST_LOGGED and each.rank not in log.short_ranks}


def _of_the_log_alone(job: Job, logs: dict[int, RankLog]) -> Window:
    if any(each.complete_steps for each in job.ranks):
        raise InputError("the trace is not whole, so its steps cannot be replayed; stepscope report says what it lacks")
    if not logs:
        raise InputError(f"there is no complete step to replay. {_RECORD}")
    if (job.log and job.log.world_size > 1) or not all(each.on_cpu for each in logs.values()):
        raise InputError(f"a step log cannot tell work from waiting for other ranks or a device. {_RECORD}")
    return Window([with_log(ledger_without_a_trace(rank), log) for rank, log in logs.items()], [])
