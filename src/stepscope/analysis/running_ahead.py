"""Makes the steps of ranks whose hosts run ahead of their devices comparable with those of the others."""

from __future__ import annotations

from dataclasses import replace

from stepscope.analysis.collectives.job import Across, Waiting
from stepscope.analysis.ranks import RankFigures
from stepscope.analysis.steps import AHEAD, Span, Step


def with_device_spans(ranks: list[RankFigures], across: Across | None) -> list[RankFigures]:
    """Such a host's step is only the time that it takes to launch the work."""
    captures = {(own.calls.rank, own.calls.window): own for own in across.captures} if across else {}

    def spanned(figures: RankFigures) -> RankFigures:
        windows = {step.window for step in figures.steps if (figures.rank, step.window) in captures}
        spans = {window: _spans(captures[figures.rank, window], figures.complete_steps) for window in windows}
        if not any(spans.values()):
            return figures
        steps = [replace(step, device_span=spans.get(step.window, {}).get(step.number)) for step in figures.steps]
        return replace(figures, steps=steps)

    return [spanned(figures) for figures in ranks]


def _spans(capture: Waiting, steps: list[Step]) -> dict[int, Span]:
    """By number. Empty if the host keeps pace over the whole capture, as single steps differ either way."""
    numbers = capture.calls.work.numbers.tolist()
    spans = {number: Span(capture.step_ns(at), int(capture.work[at])) for at, number in enumerate(numbers)}
    own = [step for step in steps if step.window == capture.calls.window and step.number in spans]
    ahead = sum(spans[step.number].ns for step in own) > AHEAD * sum(step.duration_ns for step in own)
    return spans if ahead else {}
