"""The SQLite export of Nsight Systems: one capture for each process that does work."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from stepscope._errors import InputError
from stepscope.readers import labels
from stepscope.readers.base import Advance, Header, ReadCapture, Reader
from stepscope.readers.nsight import tables
from stepscope.readers.nsight.ranks import find_ranks
from stepscope.readers.nsight.session import Session, is_export, read_session
from stepscope.readers.sqlite import journals, open_database, table_names
from stepscope.runfolder.labels import STEP_PREFIX
from stepscope.trace.notices import Notice, counted
from stepscope.trace.sql import Connection, fetch_row, literal
from stepscope.trace.steps.names import STEP_NAME


class NsightReader(Reader):
    format = "nsight"

    def recognises(self, path: Path) -> bool:
        return is_export(table_names(path))

    def companions(self, path: Path) -> list[Path]:
        return journals(path)

    def read(self, path: Path, connection: Connection, scratch: Path, advance: Advance) -> Iterator[ReadCapture]:
        return read_export(path, path, connection, scratch, advance)


def read_export(
    export: Path, origin: Path, connection: Connection, scratch: Path, advance: Advance
) -> Iterator[ReadCapture]:
    """`origin` is the file that the user knows."""
    with open_database(export) as database:
        session = read_session(database)
        tables.load(database, session, connection, scratch, lambda share: advance(_part(origin, share)))
    devices, notices = _working_processes(connection, origin)
    for pid, place in find_ranks(session, devices, origin).items():
        header = Header(place.rank, place.world_size, session.host, pid=pid, job_notices=notices)
        if place.guessed:
            message = "nsys gives no ranks, so they are guessed from the order of GPUs and then of process ids."
            header.notices.append(Notice("guessed_ranks", message))
        _survey(connection, session, pid, devices[pid], header)
        host_events = f"SELECT *, try_cast(payload AS UINTEGER) AS step_label FROM nsys_host WHERE process = {pid}"
        queries = {
            name: f"FROM nsys_{name} WHERE process = {pid}"
            for name in ("device_events", "memory_events", "tracks", "stream_waits")
        }
        gpus = [session.gpu(pid, device) for device in devices[pid]]
        own = f"list_contains({gpus}::BIGINT[], gpu)" if gpus or len(devices) > 1 else "true"
        queries["counters"] = f"SELECT *, {pid} AS process FROM nsys_counters WHERE {own}"
        yield ReadCapture(header, {"host_events": labels.interpret(host_events), **queries})


def _part(path: Path, share: float) -> int:
    return int(path.stat().st_size * share)


def _working_processes(connection: Connection, origin: Path) -> tuple[dict[int, list[int]], list[Notice]]:
    """The devices of each, by pid. Launchers and DataLoader workers have no kernels and no steps, and are no ranks."""
    rows = connection.execute(
        f"""SELECT process, bool_or(works), bool_or(ranged), count(*),
            coalesce(list_sort(list(DISTINCT device) FILTER (device IS NOT NULL)), [])
        FROM (SELECT process, kind IN ('kernel', 'collective') AS works, true AS ranged, device FROM nsys_device_events
              UNION ALL SELECT process, starts_with(name, '{STEP_PREFIX}'), kind != 'runtime', NULL FROM nsys_host)
        GROUP BY process ORDER BY process"""
    ).fetchall()
    if not rows:
        raise InputError(f"{origin}: it holds no CUDA or NVTX events; record with nsys profile --trace=cuda,nvtx")
    working = [row for row in rows if row[1]]
    # A process that only steps under a name of the user's is a rank too, if no other shows more.
    working = working or [row for row in rows if row[2] and _names_steps(connection, row[0])]
    working = working or [row for row in rows if row[2]] or rows
    devices = {pid: used for pid, _, _, _, used in working}
    idle = [events for pid, _, _, events, _ in rows if pid not in devices]
    if not idle:
        return devices, []
    processes = counted(len(idle), "process", "processes")
    message = f"{origin.name}: left out {counted(sum(idle), 'event')} of {processes} with no kernels and no steps."
    return devices, [Notice("other_processes", message)]


def _names_steps(connection: Connection, pid: int) -> bool:
    named = f"kind = 'mark' AND regexp_matches(lower(trim(name)), {literal(STEP_NAME)})"
    return bool(fetch_row(connection, f"SELECT EXISTS (FROM nsys_host WHERE process = {pid} AND {named})")[0])


def _survey(connection: Connection, session: Session, pid: int, devices: list[int], header: Header) -> None:
    uses_device, events, first_ns, last_ns, graphs = fetch_row(
        connection,
        f"""SELECT bool_or(uses_device), count(*), min(start_ns), max(start_ns), count(*) FILTER (whole_graph)
        FROM (SELECT start_ns, false AS whole_graph, {labels.ANNOUNCES_DEVICE} OR starts_with(name, 'nccl')
                  OR kind = 'runtime' AND regexp_matches(name, 'Launch|Memcpy') AS uses_device
              FROM nsys_host WHERE process = {pid}
              UNION ALL SELECT start_ns, whole_graph, true FROM nsys_device_events WHERE process = {pid})""",
    )
    header.uses_device = bool(uses_device) or (bool(session.gpu_names) and not session.traces_cuda)
    names = {str(device): session.gpu_names.get(session.gpu(pid, device)) for device in devices}
    header.device_names = {device: name for device, name in names.items() if name}
    header.recording = f"nsight {session.uuid} {pid} {events} {first_ns} {last_ns}"
    if graphs:
        message = (
            f"nsys recorded {counted(graphs, 'CUDA graph launch', 'CUDA graph launches')} without the kernels inside, "
            "so collectives and gaps within a graph count as compute. Record with --cuda-graph-trace=node."
        )
        header.notices.append(Notice("opaque_graphs", message))
    if dropped := sum(count for process, count in session.dropped if process in (pid, 0)):
        header.notices.append(Notice("lost_events", f"nsys dropped {counted(dropped, 'CUDA record')} while recording."))
