"""Reads the watchdog's records and plain flight-recorder dumps. They are small, so nothing is cached."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from stepscope._errors import InputError
from stepscope.executor.base import Executor, Failure, InProcess, Task
from stepscope.readers.flight_recorder import Dump, rank_of_dump, read_dump
from stepscope.runfolder.attempts import Process
from stepscope.runfolder.stalls import Stall, read_stall, stall_files
from stepscope.trace.notices import Notice


@dataclass
class Witness:
    """What one rank left of one stall."""

    rank: int
    dumps: list[Dump] = field(default_factory=list)
    stall: Stall | None = None
    process: Process | None = None


@dataclass
class StallEvidence:
    recorded: list[Witness] = field(default_factory=list)
    """By the watchdog."""
    loose: list[Witness] = field(default_factory=list)
    """One for each rank that has plain dumps."""
    mixed: bool = False
    """The plain dumps are of several jobs, or several moments."""
    files: list[Path] = field(default_factory=list)
    """All that were opened."""


def read_evidence(
    processes: Sequence[Process], dumps: Sequence[Path], notices: list[Notice], executor: Executor | None = None
) -> StallEvidence:
    evidence = StallEvidence()
    owners: dict[Path, Witness] = {}
    for process in processes:
        for path in stall_files(process.folder):
            evidence.files.append(path)
            try:
                stall = read_stall(path)
            except InputError as error:
                notices.append(Notice("unreadable_file", str(error)))
                continue
            if stall is not None:
                evidence.recorded.append(Witness(process.manifest.rank, [], stall, process))
                owners |= {path.parent / Path(name).name: evidence.recorded[-1] for name in stall.dumps}
    taken = {path.resolve() for path in owners}
    plain = [path for real, path in {path.resolve(): path for path in dumps}.items() if real not in taken]
    loose: list[Dump] = []
    paths = [*owners, *plain]
    evidence.files += paths
    with (executor or InProcess()).map(Task(read_dump, lambda path: [path]), paths) as results:
        for path, result in zip(paths, results, strict=True):
            if isinstance(result, Failure):
                notices.append(Notice("unreadable_file", result.about(path)))
            else:
                (owners[path].dumps if path in owners else loose).append(result)
    evidence.loose = _by_rank(_of_this_attempt(loose, processes, notices), notices)
    evidence.mixed = bool(evidence.loose) and any(notice.kind == "mixed_jobs" for notice in notices)
    return evidence


def _latest_ns(dump: Dump) -> int:
    return max((call.created_ns for lane in dump.lanes for call in lane.calls), default=0)


def _of_this_attempt(dumps: list[Dump], processes: Sequence[Process], notices: list[Notice]) -> list[Dump]:
    started_ns = min((process.manifest.started_ns for process in processes), default=0)
    if 0 < max(map(_latest_ns, dumps), default=0) < started_ns:
        message = f"The dumps in {dumps[0].path.parent} are older than this attempt. Pass them alone to see them."
        notices.append(Notice("dumps_left_out", message))
        return []
    return dumps


def _by_rank(dumps: list[Dump], notices: list[Notice]) -> list[Witness]:
    """A rank may have a dump for each backend, and one dump in two forms."""
    witnesses: dict[int, Witness] = {}
    mixed = False
    for dump in sorted(dumps, key=lambda dump: (-_latest_ns(dump), not _has_stacks(dump))):
        rank = rank_of_dump(dump.path)
        # A number in a name may as well be a date or a process id.
        if rank is None or any(name and rank not in ranks for name, ranks in dump.members.items()):
            rank = _rank_by_groups(dump)
        if rank is None:
            outcome = "It is shown as rank 0" if len(dumps) == 1 else "It is left out"
            message = f"{dump.path}: a dump's rank is only in its name. {outcome}; end the name with the rank."
            notices.append(Notice("dump_without_rank", message))
            if len(dumps) > 1:
                continue
        kept = witnesses.setdefault(rank or 0, Witness(rank or 0)).dumps
        rival = next((other for other in kept if not _backends(other).isdisjoint(_backends(dump))), None)
        if rival is None:
            kept.append(dump)
        elif _latest_ns(rival) != _latest_ns(dump) and not mixed:
            mixed = True
            message = f"{rival.path} and {dump.path} are different dumps of rank {rank}. Pass one set at a time."
            notices.append(Notice("mixed_jobs", message))
    return [witnesses[rank] for rank in sorted(witnesses)]


def _has_stacks(dump: Dump) -> bool:
    return any(call.stack for lane in dump.lanes for call in lane.calls)


def _backends(dump: Dump) -> set[str]:
    return {lane.backend for lane in dump.lanes}


def _rank_by_groups(dump: Dump) -> int | None:
    groups = [set(ranks) for name, ranks in dump.members.items() if name]
    common = set.intersection(*groups) if groups else set()
    return common.pop() if len(common) == 1 else None
