"""Memory figures as the Report and the Summary hold them."""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import Any

from stepscope.analysis.memory.figures import Holder, Memory
from stepscope.analysis.ranks import RankFigures

_TOP_HOLDERS = 5


def memory_report(figures: RankFigures) -> list[Memory] | None:
    """The largest holders of each kind. The Summary has them all."""
    return [
        replace(each, modules=_top(each.modules), operators=_top(each.operators), sources=_top(each.sources))
        for each in figures.memory
    ] or None


def memory_records(ranks: list[RankFigures]) -> list[dict[str, Any]]:
    """The Report has the timelines."""
    return [
        {"rank": figures.rank}
        | {key: value for key, value in asdict(replace(memory, timeline=None)).items() if key != "timeline"}
        | {"file": str(figures.files[memory.file])}
        for figures in ranks
        for memory in figures.memory
    ]


def _top(holders: list[Holder]) -> list[Holder]:
    return [holder for place, holder in enumerate(holders) if place < _TOP_HOLDERS or holder.name is None]
