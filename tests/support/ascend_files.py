"""One small Ascend capture, written in each form that torch_npu exports. Times are microseconds from EPOCH_NS."""

import contextlib
import csv
import json
import sqlite3

EPOCH_NS = 1_736_408_883_000_000_001
"""Its last digit is lost in a double."""
PID, MAIN, QUEUE, DEVICE = 4000, 4000, 4007, 3
CANN, MSTX, HARDWARE, HCCL, OVERLAP = ((PID << 10) + (track << 5) + DEVICE for track in (7, 8, 13, 15, 23))
NONE = 2**32 - 1

# name, start, duration, shapes, types
OPERATORS = [
    ("ProfilerStep#7", 0, 100, None, None),
    ("forward", 5, 40, None, None),
    ("aten::conv2d", 10, 20, "8,3;\r\n4,3;\r\n", "float;\r\nfloat;\r\nScalar"),
    ("Conv2D", 12, 10, None, None),
    ("c10d::allgather_", 60, 10, None, None),
    ("aten::copy_", 80, 10, None, None),
    ("ProfilerStep#8", 100, 200, None, None),
    ("forward", 105, 20, None, None),
    ("aten::add", 110, 5, None, None),
]
# name, when it was enqueued, when it was dequeued, connection id. The queue runs a step late.
QUEUED = [
    ("mstx_range_start_op", 50, 101, None),
    ("Conv2D", 15, 105, 1),
    ("HcclAllgather", 62, 110, 2),
    ("mstx_range_end_op", 75, 115, None),
    ("acl_memcpy", 82, 120, 3),
]
# The first is stepscope's second record of a step.
MSTX_RANGES = [("ProfilerStep#8", QUEUE, 125, 170), ("exchange", QUEUE, 102, 14), ("rollout", MAIN, 150, 20)]
# name, type, stream, start, duration, connection id
TASKS = [
    ("Conv2D1", "AI_CORE", 2, 130, 30, 1),
    ("hcom_allGather__586_4_1", "AI_CORE", 4, 150, 50, 2),
    ("allgatherAicpuKernel", "AI_CPU", 5, 149, 52, 2),
    ("SDMA", "SDMA", 4, 151, 5, 2),
    ("Notify Wait", "Notify Wait", 4, 156, 40, 2),
    ("EVENT_WAIT", "EVENT_WAIT_SQE", 2, 160, 60, NONE),
    ("MEMCPY_ASYNC", "PCIE_DMA_SQE", 2, 220, 10, 3),
]
COLLECTIVE = ("hcom_allGather__586_4_1", 150, 50, 2)
METADATA = {
    "parallel_group_info": {
        "group_name_0": {"group_name": "default_group", "group_rank": 1, "global_ranks": [0, 1, 2, 3]},
        "group_name_9": {"group_name": "tp", "group_rank": 1, "global_ranks": [0, 1]},
    }
}


def ns(us):
    return EPOCH_NS + us * 1000


def text(us):
    return f"{ns(us) // 1000}.{ns(us) % 1000:03}"


def span(name, pid, tid, start, duration, cat=None, **args):
    event = {"ph": "X", "name": name, "pid": pid, "tid": tid, "ts": text(start), "dur": duration, "args": args}
    return event | ({"cat": cat} if cat else {})


def task(name, type, stream, start, duration, connection, pid=HARDWARE):
    return span(name, pid, stream, start, duration, connection_id=connection, **{"Task Type": type, "Task Id": 1})


def launch(connection, start, thread=QUEUE):
    return span("Node@launch", CANN, thread, start, 1, level="node", connection_id=connection)


def flow(ph, number, pid, tid, time, cat="HostToDevice"):
    return {"ph": ph, "cat": cat, "name": cat, "id": str(number), "pid": pid, "tid": tid, "ts": text(time)}


def named(what, pid, tid, name):
    return {"ph": "M", "name": f"{what}_name", "pid": pid, "tid": tid, "args": {"name": name}}


def timeline(level=1):
    events = []
    for name, start, duration, shapes, types in OPERATORS:
        inputs = {"Input Dims": shapes, "Input type": types} if shapes else {}
        events.append(span(name, PID, MAIN, start, duration, "cpu_op", **{"Sequence number": -1}, **inputs))
    for number, (name, put, taken, connection) in enumerate(QUEUED):
        events.append(span("Enqueue", PID, MAIN, put, 1, "enqueue", correlation_id=number))
        events.append(span(f"Dequeue@{name}", PID, QUEUE, taken, 3, "dequeue", correlation_id=number))
        if connection:
            events += [flow("s", connection, CANN, QUEUE, taken + 1), *[launch(connection, taken + 1)] * level]
    name, start, duration, connection = COLLECTIVE
    sizes = {"count": 6, "data_type": "BFP16", "alg_type": "RING"}
    return [
        *events,
        *(span(name, MSTX, *times, event_type="start/end") for name, *times in MSTX_RANGES),
        *(task(*row) for row in TASKS),
        span(name, HCCL, 0, start, duration, connection_id=connection, **sizes),
        span("Notify_Wait", HCCL, 1, 156, 40, **{"transport type": "LOCAL", "task type": "Notify_Wait"}),
        span("exchange", HARDWARE, 2, 129, 90, **{"Physic Stream Id": 2, "Task Id": 9}),
        span("Computing", OVERLAP, 0, 130, 30),
        *(flow("f", 1, HARDWARE, 2, 130), flow("f", 2, HCCL, 0, 150), flow("f", 3, HARDWARE, 2, 220)),
        {"ph": "C", "name": "AI Core Freq", "pid": 9, "tid": 0, "ts": text(0), "args": {"MHz": 1800}},
        named("process", PID, 0, "Python"),
        named("process", HARDWARE, 0, "Ascend Hardware"),
        named("thread", PID, MAIN, f"Thread {MAIN}"),
        named("thread", HCCL, 0, "Group group_name_9 Communication"),
    ]


SHEETS = {
    "kernel_details.csv": [
        "Device_id|Name|Accelerator Core|Start Time(us)|Duration(us)|Block Num|Input Shapes|Input Data Types"
        "|aic_mac_time(us)",
        f'{DEVICE}|Conv2D1|MIX_AIC|{text(130)}\t|30|20|"8,3;4,3"|DT_BF16;FLOAT|12.5',
        f"{DEVICE}|allgatherAicpuKernel|AI_CPU|{text(149)}\t|52|0|N/A|N/A|N/A",
        f"{DEVICE}|{COLLECTIVE[0]}|COMMUNICATION|{text(150)}\t|50|0|N/A|N/A|N/A",
    ],
    "operator_memory.csv": [
        "Name|Size(KB)|Allocation Time(us)|Release Time(us)|Allocation Total Allocated(MB)|Device Type",
        f"aten::empty|0.5|{text(11)}\t|{text(90)}\t|2.0|NPU:{DEVICE}",
        f"cann::Conv2D1|64|{text(106)}\t||0.125|NPU:{DEVICE}",
    ],
    "memory_record.csv": [
        "Component|Timestamp(us)|Total Allocated(MB)|Total Reserved(MB)|Device Type",
        f"PTA|{text(11)}\t|2.0||NPU:{DEVICE}",
    ],
}


def write_json(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))
    return path


def write_sheet(path, lines, encoding="utf-8", **dialect):
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **dialect).writerows(line.split("|") for line in lines)
    return path


def write_database(path):
    strings = {}

    def string(value):
        return None if value is None else strings.setdefault(value, len(strings))

    def timed(start, duration, thread):
        return ns(start), ns(start + duration), (PID << 32) + thread

    framework = [(*timed(at, length, MAIN), None, string(name), -1, *map(string, inputs), 50001)
                 for name, at, length, *inputs in OPERATORS]  # fmt: skip
    for number, (name, put, taken, _) in enumerate(QUEUED):
        framework.append((*timed(put, 1, MAIN), 2 * number, string("Enqueue"), *[None] * 3, 50002))
        framework.append((*timed(taken, 3, QUEUE), 2 * number + 1, string(f"Dequeue@{name}"), *[None] * 3, 50002))
    tasks = [(ns(at), ns(at + length), DEVICE, link, key, string(name if key > 2 else type), 0, stream, key)
             for key, (name, type, stream, at, length, link) in enumerate(TASKS)]  # fmt: skip
    name, start, duration, link = COLLECTIVE
    tables = {
        "PYTORCH_API(startNs TEXT, endNs TEXT, globalTid, connectionId, name, sequenceNumber, inputShapes, "
        "inputDtypes, type)": framework,
        "CONNECTION_IDS(id, connectionId)": [(key, 900 + key // 2) for key in range(2 * len(QUEUED))],
        "CANN_API(startNs, endNs, globalTid, connectionId, type, name)": [
            (*timed(taken + 1, 1, QUEUE), link, 10000, string("launch")) for _, _, taken, link in QUEUED if link
        ],
        "MSTX_EVENTS(startNs, endNs, globalTid, message)": [
            (*timed(at, length, thread), string(name)) for name, thread, at, length in MSTX_RANGES
        ],
        "TASK(startNs, endNs, deviceId, connectionId, globalTaskId, taskType, contextId, streamId, taskId)": [
            *tasks,
            (ns(129), ns(161), DEVICE, 1, 50, string("KERNEL_AICORE"), NONE, 2, 0),  # around the first
        ],
        "COMPUTE_TASK_INFO(globalTaskId, name, blockNum, taskType, inputShapes, inputDataTypes)": [
            (0, string("Conv2D1"), 20, *map(string, ("MIX_AIC", '"8,3;4,3"', "DT_BF16;FLOAT")))
        ],
        "COMMUNICATION_SCHEDULE_TASK_INFO(globalTaskId, name)": [(2, string("allgatherAicpuKernel"))],
        "COMMUNICATION_OP(opName, startNs, endNs, connectionId, groupName, dataType, count)": [
            (string(name), ns(start), ns(start + duration), link, string("group_name_9"), 11, 6)
        ],
        "ENUM_HCCL_DATA_TYPE(id, name)": [(11, "BFP16")],
        "TASK_PMU_INFO(globalTaskId, name, value)": [(0, string("aic_mac_time"), 12500)],
        "OP_MEMORY(name, size, allocation_time, release_time, allocation_total_allocated, device_id)": [
            (string("aten::empty"), 512, ns(11), ns(90), 2 << 20, DEVICE),
            (string("Conv2D1"), 65536, ns(106), None, 1 << 17, DEVICE),
        ],
        "NPU_OP_MEM(operatorName)": [(string("Conv2D1"),)],
        "MEMORY_RECORD(component, timestamp, totalAllocated, deviceId)": [(string("PTA"), ns(11), 2 << 20, DEVICE)],
        "AICORE_FREQ(deviceId, timestampNs, freq)": [(DEVICE, ns(0), 1800)],
        "RANK_DEVICE_MAP(rankId, deviceId)": [(1, DEVICE)],
        "NPU_INFO(id, name)": [(DEVICE, "Ascend910B")],
        "HOST_INFO(hostName)": [("node",)],
        "META_DATA(name, value)": [(key, json.dumps(value)) for key, value in METADATA.items()],
        "STRING_IDS(value, id)": list(strings.items()),
    }
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        for table, rows in tables.items():
            database.execute(f"CREATE TABLE {table}")
            marks = ", ".join("?" * len(rows[0]))
            database.executemany(f"INSERT INTO {table.partition('(')[0]} VALUES ({marks})", rows)
    return path


def write_capture(folder, *exports, level=1):
    """With its raw data, and the copy of the timeline that the vendor's analysis leaves there."""
    output = folder / "ASCEND_PROFILER_OUTPUT"
    config = {"common_config": {}, "experimental_config": {}}
    write_json(folder / "profiler_info_1.json", {"config": config, "rank_id": "1"})
    write_json(folder / "profiler_metadata.json", METADATA)
    write_json(folder / "PROF_000001_1_A" / "mindstudio_profiler_output" / "msprof_1.json", timeline())
    (folder / "FRAMEWORK").mkdir()
    output.mkdir()
    if "text" in exports:
        write_json(output / "trace_view.json", timeline(level))
        for name, lines in SHEETS.items():
            write_sheet(output / name, lines)
    if "db" in exports:
        write_database(output / "ascend_pytorch_profiler_1.db")
    return folder
