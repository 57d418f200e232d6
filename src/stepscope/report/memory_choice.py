"""Which devices' memory the HTML page leads with."""

from __future__ import annotations

from stepscope.analysis.memory.figures import Memory
from stepscope.report.memory_view import LEAST_HOST_BYTES
from stepscope.report.report import RankReport, Report

_MOST_DETAILED = 3


def level_of(memory: Memory) -> int:
    return sum(category.bytes for category in memory.categories)


def heaviest_memory(report: Report) -> list[tuple[RankReport, Memory]]:
    """What ran out comes first, and the host of a job on a device comes last."""
    found = [
        (rank, each)
        for rank in report.ranks
        for each in rank.memory or ()
        if each.device != "cpu" or rank.device == "cpu" or level_of(each) >= LEAST_HOST_BYTES
    ]
    return sorted(found, key=lambda pair: (not pair[1].out_of_memory, pair[1].device == "cpu", -level_of(pair[1])))


def detailed_memory(report: Report) -> list[tuple[RankReport, Memory]]:
    """A few of one rank: one that a finding on memory names, or else the heaviest."""
    named = {rank for finding in report.findings if finding.cost_bytes is not None for rank in finding.ranks}
    ordered = sorted(
        heaviest_memory(report), key=lambda pair: not (pair[0].rank in named and (pair[1].leak or pair[1].pool))
    )
    return [pair for pair in ordered if pair[0] is ordered[0][0]][:_MOST_DETAILED]
