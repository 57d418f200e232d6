"""The vocabulary of Nsight Systems: its tables as views with the common columns, for all processes at once."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from stepscope.readers import labels
from stepscope.readers.nsight.session import ID_MASK, Session
from stepscope.readers.sqlite import Database
from stepscope.trace.kernels import WHOLE_GRAPH
from stepscope.trace.sql import Connection, literal, literals, source

_WORK = "start end deviceId streamId correlationId globalPid"
_CALL = "start end globalTid nameId"
_COPIED = {
    "nvtx": ("NVTX_EVENTS", "start end eventType text textId globalTid int64Value uint64Value"),
    "runtime": ("CUPTI_ACTIVITY_KIND_RUNTIME", f"{_CALL} correlationId returnValue"),
    "cublas": ("CUBLAS_EVENTS", _CALL),
    "cudnn": ("CUDNN_EVENTS", _CALL),
    "kernel": ("CUPTI_ACTIVITY_KIND_KERNEL", f"{_WORK} demangledName shortName gridX gridY gridZ blockX blockY blockZ"),
    "copy": ("CUPTI_ACTIVITY_KIND_MEMCPY", f"{_WORK} bytes copyKind srcKind dstKind"),
    "memset": ("CUPTI_ACTIVITY_KIND_MEMSET", f"{_WORK} bytes memKind"),
    "graph": ("CUPTI_ACTIVITY_KIND_GRAPH_TRACE", f"{_WORK} graphId"),
    "memory": ("CUDA_GPU_MEMORY_USAGE_EVENTS", "start globalPid deviceId address bytes memKind memoryOperationType"),
    "samples": ("GPU_METRICS", "timestamp typeId metricId value"),
    "metrics": ("TARGET_INFO_GPU_METRICS", "typeId metricId metricName"),
    "strings": ("StringIds", "id value"),
    "threads": ("ThreadNames", "nameId globalTid"),
    "processes": ("PROCESSES", "pid name"),
    "syncs": ("CUPTI_ACTIVITY_KIND_SYNCHRONIZATION", "deviceId streamId correlationId globalPid syncType eventId"),
    "records": ("CUPTI_ACTIVITY_KIND_CUDA_EVENT", "streamId correlationId globalPid eventId"),
}
_TYPES = {"text": "VARCHAR", "value": "VARCHAR", "name": "VARCHAR", "metricName": "VARCHAR"}

_NVTX_MARKS, _NVTX_THREAD_NAME, _NVTX_PUSH = (34, 65), 39, 59
_STREAM_WAIT_EVENT = 2
_NVTX_RANGES = (35, 37, 59, 60, 66, 68, 70, 71)

# Indexed by nsys's own numbers. The words are Kineto's, so that rows of the two can be compared.
_COPY_KINDS = (
    *("", "HtoD", "DtoH", "HtoA", "AtoH", "AtoA", "AtoD", "DtoA", "DtoD", "HtoH", "PtoP"),
    *("Unified HtoD", "Unified DtoH", "Unified DtoD"),
)
_MEMORY_KINDS = ("Pageable", "Pinned", "Device", "Array", "Managed", "Device Static", "Managed Static", "Unknown")

_PROCESS = f"coalesce(globalTid >> 24 & {ID_MASK}, 0) AS process, coalesce(globalTid & {ID_MASK}, 0) AS thread"

_TORCH_SUFFIX = r", (?:stashed seq|seq|op_id) ?= ?-?[0-9]+(?:, .*)?$|, sizes ?= ?\[.*$"
_COLLECTIVES = "AllReduce|AllGather|ReduceScatter|Reduce|Broadcast|Bcast|SendRecv|Send|Recv|All[tT]oAll|Gather|Scatter"


def load(
    database: Database, session: Session, connection: Connection, scratch: Path, advance: Callable[[float], None]
) -> None:
    """Make nsys_host, nsys_device_events, nsys_memory_events, nsys_counters, nsys_stream_waits and nsys_tracks.

    `advance` is told the share of the work that has just been done.
    """
    for view, (table, names) in _COPIED.items():
        columns = {name: _TYPES.get(name, "BIGINT") for name in ("rowid", *names.split())}
        database.copy(table, columns, connection, scratch, f"raw_{view}")
        advance(1 / len(_COPIED))
    connection.execute("CREATE TABLE strings AS SELECT id, any_value(value) AS string FROM raw_strings GROUP BY id")
    for view, query in (("device_events", _device_events(session)), ("host", _host_events(session))):
        stored = scratch / f"{view}.parquet"
        connection.execute(f"COPY ({query}) TO {literal(stored)} (FORMAT parquet)")
        connection.execute(f"CREATE VIEW nsys_{view} AS FROM read_parquet({source([stored])})")
    connection.execute(f"CREATE VIEW nsys_memory_events AS {_memory_events(session)}")
    connection.execute(f"CREATE VIEW nsys_counters AS {_counters(session)}")
    connection.execute(f"CREATE VIEW nsys_stream_waits AS {_STREAM_WAITS}")
    connection.execute(f"CREATE VIEW nsys_tracks AS {_TRACKS}")


def _named(view: str, key: str) -> str:
    """The rows of a copied table with their `string`, and a `key` that no row of another table has."""
    return f"""(SELECT rows.*, string, ({list(_COPIED).index(view)}::BIGINT << 40) + rows.rowid AS key
        FROM raw_{view} AS rows LEFT JOIN strings ON strings.id = {key})"""


def _times(session: Session, start: str = "start", end: str = '"end"') -> str:
    return f"{_epoch(session, start)} AS start_ns, try({end} - {start}) AS duration_ns"


def _epoch(session: Session, time: str) -> str:
    """NULL where sums of it could overflow."""
    return f"CASE WHEN {time} BETWEEN -4e18 AND 4e18 THEN try({time} + {session.offset_ns}) END"


def _host_events(session: Session) -> str:
    libraries = (
        f"""SELECT key AS id, 'runtime' AS kind, string AS name, {_PROCESS}, {_times(session)}
        FROM {_named(view, "nameId")}"""
        for view in ("cublas", "cudnn")
    )
    return " UNION ALL BY NAME ".join(f"({query})" for query in (_nvtx(session), _cuda_calls(session), *libraries))


def _cuda_calls(session: Session) -> str:
    """Launches that fail, or that are only recorded into a graph, start no kernel."""
    return f"""WITH calls AS (
            SELECT key AS id, 'runtime' AS kind, regexp_replace(string, '_v[0-9]{{4,}}$', '') AS name, {_PROCESS},
                {_times(session)}, correlationId AS correlation_id, coalesce(returnValue, 0) = 0 AS succeeded
            FROM {_named("runtime", "nameId")}
        ), edges AS (
            SELECT process, start_ns, contains(name, 'BeginCapture') AS capturing
            FROM calls WHERE regexp_matches(name, 'Stream(Begin|End)Capture')
        )
        SELECT calls.* EXCLUDE (succeeded), {labels.STARTS_A_KERNEL} AND succeeded AND capturing IS NOT true AS launches
        FROM calls ASOF LEFT JOIN edges ON calls.process = edges.process AND calls.start_ns >= edges.start_ns"""


def _nvtx(session: Session) -> str:
    """A range that was never closed lasts until its process's last event.

    nsys ends such a range at the session's stop, on the system's clock rather than the session's. One that was
    pushed gets its start on that clock too, and ends at its thread's last push or pop. The system may have been up
    for less than the session's length, so the size of a time does not tell its clock. An end may also be missing.
    """
    first, last, length = (
        "NULL" if time is None else f"{time}::HUGEINT + {session.shift_ns}"
        for time in (session.clock_start_ns, session.clock_stop_ns, session.duration_ns)
    )
    is_operator = """name != text AND (sequence_number IS NOT NULL OR regexp_matches(name, '^[a-z_][a-z0-9_]*::')
            OR name = 'record_param_comms') OR starts_with(name, 'aten::') OR starts_with(name, 'autograd::')"""
    clock = session.clock_start_ns or 0
    return f"""WITH stuck AS (
            SELECT globalTid, stuck_at FROM raw_nvtx JOIN (
                SELECT globalTid, max("end") AS stuck_at FROM raw_nvtx WHERE eventType = {_NVTX_PUSH} GROUP BY globalTid
            ) USING (globalTid)
            WHERE stuck_at BETWEEN {first} AND {last} GROUP BY ALL
            HAVING bool_or(start = stuck_at OR "end" = stuck_at::HUGEINT - {clock} OR stuck_at > {length} + 1e9)
        ), ranges AS (
            SELECT key AS id, {_PROCESS}, coalesce(text, string, '') AS text,
                coalesce(int64Value, uint64Value) AS payload, eventType IN {_NVTX_MARKS} AS instant,
                coalesce(eventType = {_NVTX_PUSH} AND "end" = stuck_at AND start >= {first}, false) AS still_pushed,
                instant OR NOT (still_pushed OR coalesce("end" IN ({last}, {length}), "end" IS NULL)) AS closed,
                CASE WHEN still_pushed THEN start - {clock} ELSE start END AS begins,
                CASE WHEN instant THEN start WHEN closed THEN "end" END AS ends
            FROM {_named("nvtx", "textId")} LEFT JOIN stuck USING (globalTid)
            WHERE eventType IN {_NVTX_MARKS + _NVTX_RANGES}
        ), latest AS (
            SELECT process, max(time) AS last_time FROM (
                SELECT process, thread, greatest(begins, ends) AS time FROM ranges
                UNION ALL SELECT {_PROCESS}, "end" FROM raw_runtime) GROUP BY process
        ), named AS (
            SELECT *, regexp_replace(text, {literal(_TORCH_SUFFIX)}, '') AS name, text[length(name) + 1:] AS suffix,
                try_cast(regexp_extract(suffix, 'seq ?= ?([0-9]+)', 1) AS BIGINT) AS sequence_number,
                regexp_extract(suffix, 'sizes ?= ?(\\[[-0-9, \\[\\]]*\\])', 1) AS sizes,
                nullif(lower(regexp_extract(name, '^nccl({_COLLECTIVES})$', 1)), '') AS collective
            FROM ranges LEFT JOIN latest USING (process) WHERE text != 'stepscope::window'
        )
        SELECT id, name, process, thread, {_times(session, "begins", "coalesce(ends, last_time)")}, payload,
            closed AS finished, sequence_number, collective, CASE WHEN json_valid(sizes) THEN sizes END AS input_shapes,
            CASE WHEN collective IS NOT NULL THEN 'collective'
                WHEN regexp_matches(name, '^nccl(Group|Comm)[A-Z][A-Za-z]*$') THEN 'runtime'
                WHEN {is_operator} THEN 'operator' ELSE 'mark' END AS kind,
            CASE WHEN starts_with(suffix, ', stashed')
                OR sequence_number IS NOT NULL AND regexp_matches(name, 'Backward[0-9]*$') THEN 'backward' END AS role
        FROM named"""


def _device_events(session: Session) -> str:
    common = f"""key AS id, globalPid >> 24 & {ID_MASK} AS process, deviceId AS device, streamId AS stream,
        {_times(session)}, nullif(correlationId, 0) AS correlation_id"""
    memory = literals(_MEMORY_KINDS)
    grid, block = (f"'[' || {size}X || ', ' || {size}Y || ', ' || {size}Z || ']'" for size in ("grid", "block"))
    return f"""WITH work AS (
            SELECT {common}, string AS name, {grid} AS grid, {block} AS block,
                CASE WHEN coalesce(demangledName, shortName) IN (
                    SELECT id FROM (SELECT id, string AS name FROM strings) WHERE {labels.IS_COLLECTIVE_KERNEL}
                ) THEN 'collective' ELSE 'kernel' END AS kind,
                nullif(lower(regexp_extract(name, '^nccl(?:Dev)?Kernel_({_COLLECTIVES})', 1)), '') AS collective
            FROM {_named("kernel", "coalesce(demangledName, shortName)")}
            UNION ALL BY NAME
            SELECT {common}, 'copy' AS kind, bytes,
                concat_ws(' ', 'Memcpy', nullif({literals(_COPY_KINDS)}[copyKind + 1], ''),
                    '(' || {memory}[srcKind + 1] || ' -> ' || {memory}[dstKind + 1] || ')') AS name
            FROM {_named("copy", "NULL")}
            UNION ALL BY NAME
            SELECT {common}, 'memset' AS kind, bytes,
                concat_ws(' ', 'Memset', '(' || {memory}[memKind + 1] || ')') AS name
            FROM {_named("memset", "NULL")}
            UNION ALL BY NAME
            SELECT {common}, 'kernel' AS kind, concat_ws(' ', '{WHOLE_GRAPH}', graphId) AS name, true AS whole_graph
            FROM {_named("graph", "NULL")} ANTI JOIN raw_kernel USING (globalPid, correlationId)
        ), sole AS ( -- the process is optional in these tables
            SELECT CASE WHEN min(process) = max(process) THEN min(process) END AS process FROM (
                SELECT globalTid >> 24 & {ID_MASK} AS process FROM raw_runtime
                UNION ALL SELECT globalPid >> 24 & {ID_MASK} FROM raw_kernel)
        )
        SELECT * REPLACE (coalesce(process, (FROM sole), 0) AS process) FROM work"""


def _memory_events(session: Session) -> str:
    return f"""SELECT rowid AS id, globalPid >> 24 & {ID_MASK} AS process, {_epoch(session, "start")} AS time_ns,
            CASE WHEN memKind IN (0, 1) THEN 'cpu' ELSE deviceId::VARCHAR END AS device,
            address::HUGEINT & {2**64 - 1} AS address, try(bytes * (1 - 2 * memoryOperationType)) AS bytes
        FROM raw_memory WHERE memoryOperationType IN (0, 1)"""


def _counters(session: Session) -> str:
    return f"""SELECT rowid AS id, typeId & 255 AS gpu, {_epoch(session, '"timestamp"')} AS time_ns, value,
            concat(coalesce(name, 'Metric ' || metricId), '.gpu', gpu) AS name
        FROM raw_samples LEFT JOIN (
            SELECT typeId, metricId, any_value(metricName) AS name FROM raw_metrics GROUP BY ALL
        ) USING (typeId, metricId)"""


# An event is recorded again and again, and a wait is for its latest record.
_STREAM_WAITS = f"""SELECT wait.rowid AS id, wait.globalPid >> 24 & {ID_MASK} AS process, deviceId AS device,
        wait.streamId AS stream, wait.correlationId AS correlation_id, record.streamId AS awaited_stream,
        record.correlationId AS record_correlation_id
    FROM (FROM raw_syncs WHERE syncType = {_STREAM_WAIT_EVENT}) AS wait ASOF JOIN raw_records AS record
        ON wait.globalPid = record.globalPid AND wait.eventId = record.eventId
            AND wait.correlationId > record.correlationId"""

_TRACKS = f"""SELECT process, thread, arg_max(name, place) AS name FROM (
        SELECT {_PROCESS}, string AS name, rowid AS place FROM {_named("threads", "nameId")}
        UNION ALL SELECT {_PROCESS}, coalesce(text, string), rowid + (1::BIGINT << 40)
            FROM {_named("nvtx", "textId")} WHERE eventType = {_NVTX_THREAD_NAME}
        UNION ALL SELECT pid, NULL, name, rowid FROM raw_processes
    ) WHERE name != '' GROUP BY process, thread"""
