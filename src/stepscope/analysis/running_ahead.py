"""Makes the steps of ranks whose hosts run ahead of their devices comparable with those of the others."""

from __future__ import annotations

from dataclasses import replace

from stepscope.analysis.collectives.job import Across
from stepscope.analysis.ranks import RankFigures
from stepscope.analysis.steps import Span, Step


def with_matched_waits(ranks: list[RankFigures], across: Across | None) -> list[RankFigures]:
    """How much of such a step is work is known better once the ranks' collectives are matched."""
    ahead = {figures.rank for figures in ranks if any(step.device_span for step in figures.steps)}
    spans = {
        (own.calls.rank, own.calls.window, number): Span(own.step_ns(at), int(own.work[at]))
        for own in (across.captures if across else ())
        if own.calls.rank in ahead
        for at, number in enumerate(own.calls.work.numbers.tolist())
    }

    def matched(rank: int, step: Step) -> Step:
        span = step.device_span and spans.get((rank, step.window, step.number))
        return replace(step, device_span=span) if span else step

    return [
        replace(each, steps=[matched(each.rank, step) for step in each.steps]) if each.rank in ahead else each
        for each in ranks
    ]
