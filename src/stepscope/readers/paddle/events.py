"""Paddle's vocabulary, which its two formats share."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from stepscope.readers import labels
from stepscope.readers.base import Header, ReadCapture
from stepscope.readers.staging import stage
from stepscope.trace.notices import Notice
from stepscope.trace.sql import Connection, fetch_row, literal, literals, lookup, source

TYPES = (
    *("Operator", "Dataloader", "ProfileStep", "CudaRuntime", "Kernel", "Memcpy", "Memset", "UserDefined"),
    *("OperatorInner", "Forward", "Backward", "Optimization", "Communication", "PythonOp", "PythonUserDefined"),
    *("DygraphKernelLaunch", "StaticKernelLaunch"),
)
MEMORY_TYPES = ("Allocate", "Free", "ReservedAllocate", "ReservedFree")
"""Both are in the order of their numbers in the protobuf."""

_HOST_KINDS = {
    # UserDefined is what Paddle's own C++ defines.
    "operator": ("Operator", "OperatorInner", "UserDefined", "PythonOp", "DygraphKernelLaunch", "StaticKernelLaunch"),
    "runtime": ("CudaRuntime", "MluRuntime"),
    "collective": ("Communication",),
}
_DEVICE_KINDS = {"kernel": ("Kernel",), "copy": ("Memcpy",), "memset": ("Memset",)}
_ROLES = {"data": ("Dataloader",), "forward": ("Forward",), "backward": ("Backward",), "optimizer": ("Optimization",)}
_LOADERS = {"inline": ("_DataLoaderIterSingleProcess",), "workers": ("_DataLoaderIterMultiProcess",)}

_IS_DEVICE = f"type IN {literals(type for (type,) in _DEVICE_KINDS.values())}"
_IS_MEMORY = f"type IN {literals(MEMORY_TYPES)}"


@dataclass(frozen=True)
class Recording:
    events: str
    """A query for: id, type, name, process, thread, start_ns, duration_ns, correlation_id, device, stream, bytes,
    grid, block, shapes, dtypes, place, address, allocated_bytes, reserved_bytes."""
    extra_info: dict[str, str]
    """Among other things, the name of each thread under its id."""
    device_names: dict[str, str]
    notices: list[Notice]


def to_capture(connection: Connection, scratch: Path, recording: Recording) -> ReadCapture:
    stored = scratch / "paddle.parquet"
    connection.execute(f"COPY ({recording.events}) TO {literal(stored)} (FORMAT parquet)")
    connection.execute(f"CREATE VIEW paddle AS FROM read_parquet({source([stored])})")
    connection.execute(f"CREATE VIEW paddle_host AS FROM paddle WHERE NOT ({_IS_DEVICE} OR {_IS_MEMORY})")
    stage(connection, scratch, "paddle_threads", {"thread": "VARCHAR", "name": "VARCHAR"}, recording.extra_info.items())
    queries = {
        "host_events": labels.interpret(_HOST_EVENTS),
        "device_events": _DEVICE_EVENTS,
        "memory_events": _MEMORY_EVENTS,
        "tracks": "FROM (SELECT DISTINCT process, thread FROM paddle_host) JOIN paddle_threads USING (thread)",
    }
    return ReadCapture(_header(connection, recording), queries)


def _header(connection: Connection, recording: Recording) -> Header:
    on_device, devices = fetch_row(
        connection,
        f"""SELECT bool_or(type IN {literals(_HOST_KINDS["runtime"])} OR contains(place, ':')
            OR starts_with(name, 'GpuMemcpy')), list(DISTINCT device) FILTER ({_IS_DEVICE}) FROM paddle""",
    )
    # Both formats begin with the earliest range of the lowest thread, so even a cut file has it.
    first = connection.execute(
        f"""SELECT process, start_ns // 1000 FROM paddle_host WHERE type NOT IN {literals(_HOST_KINDS["runtime"])}
        AND start_ns IS NOT NULL ORDER BY try_cast(thread AS HUGEINT), start_ns LIMIT 1"""
    ).fetchall()
    return Header(
        device_names={key: name for key, name in recording.device_names.items() if not devices or key in devices},
        uses_device=bool(on_device),
        notices=recording.notices,
        recording=next((f"paddle {process} {start_us}" for process, start_us in first), None),
    )


def _by_input(column: str) -> str:
    """Paddle has a list of tensors under each input's name. The tables have one entry for each input."""
    entry = "CASE WHEN json_array_length(tensors) = 1 THEN tensors->0 ELSE tensors END"
    entries = f"[{entry} FOR tensors IN json_extract({column}, '$.*')]"
    return f"CASE WHEN {column} != '{{}}' THEN try(replace(to_json({entries})::VARCHAR, ',', ', ')) END"


# Paddle cannot record ranges that cross, so capture ends a step and begins it again where an earlier mark ends.
_STEPS = """SELECT min(id) AS id, type, name, process, thread, step_label, min(start_ns) AS start_ns,
        try_cast(max(start_ns::HUGEINT + duration_ns) - min(start_ns) AS BIGINT) AS duration_ns
    FROM (SELECT *, count(*) FILTER (begins) OVER (PARTITION BY process, thread ORDER BY start_ns, id) AS run
          FROM (SELECT *, try_cast(regexp_extract(name, '#([0-9]+)$', 1) AS UINTEGER) AS step_label,
                    coalesce(step_label != lag(step_label) OVER (PARTITION BY process, thread ORDER BY start_ns, id)
                        OR NOT duration_ns >= 0, true) AS begins
                FROM paddle_host WHERE type = 'ProfileStep'))
    GROUP BY type, name, process, thread, step_label, run"""

# In a static graph, the parts of every operator have the same few names, such as "compute".
_HOST_EVENTS = f"""SELECT id, process, thread, start_ns, duration_ns, correlation_id, step_label,
        CASE WHEN step_label IS NOT NULL THEN 'step' ELSE coalesce({lookup("type", _HOST_KINDS)}, 'mark') END AS kind,
        CASE WHEN kind = 'runtime' THEN regexp_replace(name, '_v[0-9]{{4,}}$', '')
            ELSE concat_ws(' ', operator, name) END AS name,
        {lookup("type", _ROLES)} AS role, {lookup("name", _LOADERS)} AS loader,
        kind = 'runtime' AND {labels.STARTS_A_KERNEL} AS launches,
        {_by_input("shapes")} AS input_shapes, {_by_input("dtypes")} AS input_types
    FROM ((FROM paddle_host WHERE type != 'ProfileStep') UNION ALL BY NAME ({_STEPS}))
    LEFT JOIN (
        SELECT part.id, whole.name AS operator
        FROM (FROM paddle_host WHERE type = 'OperatorInner' AND regexp_matches(name, '^[a-z_]+$')) AS part
        ASOF JOIN (FROM paddle_host WHERE type = 'Operator') AS whole
            ON part.thread = whole.thread AND part.start_ns >= whole.start_ns
        WHERE part.start_ns::HUGEINT - whole.start_ns + part.duration_ns <= whole.duration_ns
    ) USING (id)"""

_DEVICE_EVENTS = f"""SELECT *, CASE WHEN type = 'Kernel' AND {labels.IS_COLLECTIVE_KERNEL}
        THEN 'collective' ELSE {lookup("type", _DEVICE_KINDS)} END AS kind
    FROM paddle WHERE {_IS_DEVICE}"""

# A reservation is no allocation, and only moves the reserved total. Pinned memory has totals of its own.
_MEMORY_EVENTS = f"""SELECT id, process, thread, start_ns AS time_ns,
        coalesce(nullif(regexp_extract(place, ':([0-9]+)', 1), ''), 'cpu') AS device,
        CASE WHEN NOT reserves THEN address END AS address, CASE WHEN reserves THEN 0 ELSE bytes END AS bytes,
        CASE WHEN NOT pinned THEN allocated_bytes END AS allocated_bytes,
        CASE WHEN NOT pinned THEN reserved_bytes END AS reserved_bytes
    FROM (SELECT *, starts_with(type, 'Reserved') AS reserves, contains(place, 'pinned') AS pinned
          FROM paddle WHERE {_IS_MEMORY})"""
