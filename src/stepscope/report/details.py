"""What the HTML page shows beyond the Report. It is worked out only when a page is asked for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from stepscope.analysis.collectives.clocks import Offset
from stepscope.analysis.excerpts import Excerpt, cut_excerpt
from stepscope.analysis.heat import Heat, logged_heat, traced_heat
from stepscope.analysis.job import Job
from stepscope.analysis.memory.figures import Memory
from stepscope.analysis.memory.layers import Layers, measure_layers
from stepscope.analysis.tables import Grouping
from stepscope.readers.base import SNAPSHOT
from stepscope.report.memory_choice import detailed_memory
from stepscope.report.steplog import LoggedPlace, sampled_places
from stepscope.report.summary import Summary, build_summary
from stepscope.store.dataset import Dataset
from stepscope.trace.sql import Connection, connect

if TYPE_CHECKING:
    from stepscope.report.report import RankReport, Report, StepReport

Cast = list[tuple["RankReport", str]]
"""The ranks to draw, each with why."""


@dataclass(frozen=True)
class Source:
    """What a Report was made from."""

    job: Job
    dataset: Dataset
    paths: Sequence[Path]
    flags: Sequence[str]
    """The options of a command that opens the same."""


@dataclass(frozen=True)
class Lane:
    rank: int
    role: str
    excerpt: Excerpt
    clock_ns: int
    """Take this off its times to put them on the first lane's clock."""


@dataclass(frozen=True)
class Scene:
    """One step, on one or two ranks."""

    title: str
    step: int | None
    duration_ms: float
    lanes: list[Lane]
    aligned_by: str | None
    """With two ranks: collectives, host, or step."""


@dataclass(frozen=True)
class Details:
    summary: Summary
    memory: list[tuple[Memory, Layers | None]]
    """For each of `detailed_memory`, with every holder."""
    logged_heat: Heat | None
    traced_heat: Heat | None
    scenes: list[Scene]
    places: list[LoggedPlace]
    """All that were sampled. The Report has the heaviest."""


def gather(report: Report, source: Source, most_events: int) -> Details:
    job = source.job
    splits = step_splits(report)
    times = {
        rank.rank: {
            s.step: {"step": s.duration_ms} | s.phases_ms | splits.get(rank.rank, {}).get(s.step, {}) for s in steps
        }
        for rank in report.ranks
        if (steps := [step for step in rank.steps if step.complete])
    }
    return Details(
        summary=build_summary(job, Grouping(), "self"),
        memory=[_whole(source, rank, memory) for rank, memory in detailed_memory(report)],
        logged_heat=logged_heat(job.log, source.dataset.executor) if job.log and len(job.log.ranks) > 1 else None,
        traced_heat=traced_heat(times) if len(times) > 1 else None,
        scenes=_scenes(report, source, most_events),
        places=sampled_places([rank.usual for rank in job.log.ranks]) if job.log else [],
    )


def step_splits(report: Report) -> dict[int, dict[int | None, dict[str, float]]]:
    """By rank and step: working, and then waiting and transfer, or `held` where those two cannot be told apart."""
    return {
        rank.rank: {
            step: {"working": work} | ({"held": transfer} if wait is None else {"waiting": wait, "transfer": transfer})
            for step, work, wait, transfer in zip(rank.steps, rank.work_ms, rank.wait_ms, rank.transfer_ms, strict=True)
        }
        for rank in (report.across_ranks.ranks if report.across_ranks else ())
    }


def _whole(source: Source, rank: RankReport, memory: Memory) -> tuple[Memory, Layers | None]:
    figures = next(each for each in source.job.ranks if each.rank == rank.rank)
    whole = next(each for each in figures.memory if (each.file, each.device) == (memory.file, memory.device))
    captures = [each for each in source.dataset.of_ranks([rank.rank]) if str(each.source) == rank.files[memory.file]]
    with connect() as connection:
        for capture in captures if memory.timeline else ():
            capture.open(connection)
            layers = measure_layers(connection, memory.device)
            # An exported database holds several captures.
            if layers and memory.timeline and layers.timeline.time_ms[-1] == memory.timeline.time_ms[-1]:
                return whole, layers
    return whole, None


def _scenes(report: Report, source: Source, most: int) -> list[Scene]:
    cast = _cast(report)
    if not cast:
        return []
    steps = sorted(_steps(cast[0][0]), key=lambda step: step.duration_ms)
    chosen: list[tuple[str, StepReport | None]] = [("Whole trace", None)]
    if steps:
        typical = steps[(len(steps) - 1) // 2]
        chosen = [("Only traced step" if len(steps) == 1 else "Typical traced step", typical)]
        chosen += [("Slowest traced step", steps[-1])] * (len(steps) > 1)
    with connect() as connection:
        scenes = [_scene(connection, source, cast, title, step, most // len(cast)) for title, step in chosen]
    return [scene for scene in scenes if scene]


def _scene(
    connection: Connection, source: Source, cast: Cast, title: str, step: StepReport | None, most: int
) -> Scene | None:
    (lead, role), *peers = cast
    if (first := _cut(connection, source.dataset, lead, step, most)) is None:
        return None
    lanes, aligned_by = [Lane(lead.rank, role, first, 0)], None
    for peer, role in peers:
        same = next((each for each in peer.steps if step and each.step == step.step), None)
        if (same or not step) and (second := _cut(connection, source.dataset, peer, same, most)):
            mine, theirs = _offset(source.job, lead.rank, step), _offset(source.job, peer.rank, same)
            if mine and theirs and mine.reference == theirs.reference:
                ahead, aligned_by = theirs.ns - mine.ns, "collectives"
            elif (
                lead.host
                and lead.host == peer.host
                and abs(second.start_ns - first.start_ns) < first.end_ns - first.start_ns
            ):
                ahead, aligned_by = 0, "host"
            else:
                ahead, aligned_by = second.start_ns - first.start_ns, "step"
            lanes.append(Lane(peer.rank, role, second, ahead))
    title += " (incomplete)" if step and not step.complete else ""
    return Scene(title, step.step if step else None, (first.step_end_ns - first.start_ns) / 1e6, lanes, aligned_by)


def _offset(job: Job, rank: int, step: StepReport | None) -> Offset | None:
    """Of the window that holds the step, since clocks drift between windows."""
    windows = [window[rank] for window in job.across.windows if rank in window] if job.across else []
    return next((own.offset for own in windows if own.calls.window == (step.file if step else 0)), None)


def _steps(rank: RankReport) -> list[StepReport]:
    return [step for step in rank.steps if step.complete] or [step for step in rank.steps if step.state != "empty"]


def _cast(report: Report) -> Cast:
    """The rank that the costliest finding singles out, or else the latest or the slowest; and a usual one."""
    ranks = [rank for rank in report.ranks if _steps(rank)] or [rank for rank in report.ranks if not rank.steps]
    if len(ranks) < 2:
        return [(rank, "") for rank in ranks]
    ranks.sort(key=lambda rank: rank.step_time.mean_ms if rank.step_time else 0)
    by_number = {rank.rank: rank for rank in ranks}
    teams = report.across_ranks.peers if report.across_ranks else []
    finding = next((each for each in report.findings if 0 < len(by_number.keys() & each.ranks) < len(ranks)), None)
    if finding:
        named = set(finding.ranks)
        role = "the late rank" if finding.kind in ("straggler", "imbalance") else "named by a finding"
    elif teams and teams[0].latest_rank in by_number:
        named, role = {teams[0].latest_rank}, "waits least"
    else:
        named, role = {ranks[-1].rank}, "the slowest" if ranks[-1].step_time else ""
    lead = next(rank for rank in reversed(ranks) if rank.rank in named)
    alike = next((set(team.ranks) - named for team in teams if lead.rank in team.ranks), set()) & by_number.keys()
    others = [rank for rank in ranks if rank.rank in alike] or [rank for rank in ranks if rank.rank not in named]
    return [(lead, role), (others[(len(others) - 1) // 2], "a peer" if alike else "for comparison")]


def _cut(
    connection: Connection, dataset: Dataset, rank: RankReport, step: StepReport | None, most: int
) -> Excerpt | None:
    for capture in dataset.of_ranks([rank.rank]):
        if capture.header.format != SNAPSHOT and (step is None or str(capture.source) == rank.files[step.file]):
            capture.open(connection)
            if excerpt := cut_excerpt(connection, (step.step, round(step.host_ms * 1e6)) if step else None, most):
                return excerpt
    return None
