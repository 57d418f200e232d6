"""Which Ascend files in one folder are taken for one recording."""

import contextlib
import gzip
import json
import sqlite3

import pytest
from support import ascend_files as files
from support import kinds
from support.ascend_files import SHEETS, write_capture, write_database, write_json, write_sheet

import stepscope
from stepscope.store.discovery import discover

KERNELS = SHEETS["kernel_details.csv"]


def read_together(*paths):
    found = discover(paths, None).files
    return sorted([file.path.name, *sorted(path.name for path in file.companions)] for file in found)


def report(*paths):
    return json.loads(stepscope.load(*paths).report().to_json())


def compute_us(result):
    return {rank["rank"]: round(rank["device_time"]["compute_ms"] * 1000) for rank in result["ranks"]}


def later(text, microseconds=1000):
    """The same text, of a recording that is that much later."""
    for time in range(300):
        text = text.replace(files.text(time), files.text(time + microseconds))
    return text


def change(database, script):
    with contextlib.closing(sqlite3.connect(database)) as connection:
        connection.executescript(script)
    return database


def write_info(path, rank, ended_us=500):
    clocks = {
        "start_info": {"start_monotonic": 1},
        "end_info": {"MonotonicTimeEnd": 10**6, "collectionTimeEnd": files.ns(ended_us)},
    }
    return write_json(path, {"config": {"common_config": {}, "experimental_config": {}}, "rank_id": rank, **clocks})


OTHER_PROCESS = f"UPDATE PYTORCH_API SET globalTid = globalTid + {1 << 32}"
OTHER_WINDOW = ";".join(
    f"UPDATE {table} SET startNs = startNs + 1000000, endNs = endNs + 1000000" for table in ("PYTORCH_API", "TASK")
)


@pytest.mark.parametrize("script", [OTHER_PROCESS, OTHER_WINDOW, "UPDATE TASK SET deviceId = 4"])
def test_a_database_goes_only_with_the_timeline_of_its_own_recording(tmp_path, script):
    write_json(tmp_path / "trace_view.json", files.timeline())
    write_database(tmp_path / "own")
    change(write_database(tmp_path / "ascend_pytorch_profiler_1.db"), script)
    assert read_together(tmp_path) == [["ascend_pytorch_profiler_1.db"], ["trace_view.json", "own"]]


def test_a_timeline_and_another_ranks_database_are_two_ranks(tmp_path):
    timeline = write_json(tmp_path / "rank0_trace_view.json", files.timeline())
    database = change(write_database(tmp_path / "ascend_pytorch_profiler_1.db"), OTHER_PROCESS)
    assert compute_us(report(tmp_path)) == compute_us(report(timeline, database)) == {0: 30, 1: 30}


def test_even_the_vendors_folder_does_not_join_two_processes(tmp_path):
    (database,) = write_capture(tmp_path, "text", "db").glob("*/*.db")
    change(database, OTHER_PROCESS)
    assert [names[0] for names in read_together(tmp_path)] == [database.name, "trace_view.json"]


@pytest.mark.parametrize(
    ("name", "rank", "ended_us", "taken"),
    [
        ("trace_view.json", 11, 500, True),  # device 3 of the second host
        ("trace_view.json", 1, 500, False),
        ("trace_view.json", 3, 10**8, False),
        ("rank1_trace_view.json", 1, 500, True),
        ("rank0_trace_view.json", 3, 500, False),
    ],
)
@pytest.mark.heavy
def test_a_loose_description_gives_its_rank_only_on_evidence(tmp_path, name, rank, ended_us, taken):
    write_info(tmp_path / f"profiler_info_{rank}.json", rank, ended_us)
    result = report(write_json(tmp_path / name, files.timeline()))
    assert (compute_us(result), "lost_details" in kinds(result)) == ({rank if taken else 0: 30}, not taken)


@pytest.mark.parametrize(("old", "new"), [("NPU:3", "NPU:4"), ("17364088", "17364099")])
def test_a_memory_table_of_another_device_or_time_is_read_apart(tmp_path, old, new):
    write_json(tmp_path / "trace_view.json", files.timeline())
    write_sheet(tmp_path / "own", SHEETS["memory_record.csv"])
    write_sheet(tmp_path / "operator_memory.csv", [line.replace(old, new) for line in SHEETS["operator_memory.csv"]])
    assert read_together(tmp_path) == [["operator_memory.csv"], ["trace_view.json", "own"]]


@pytest.mark.parametrize("others", [0, 70])
def test_tables_find_their_timelines_by_their_kernels(tmp_path, others):
    for number in range(others):
        (tmp_path / f"{number}.log").touch()
    for number in range(2):
        (tmp_path / f"trace_view_{number}.json").write_text(later(json.dumps(files.timeline()), 1000 * number))
        write_sheet(tmp_path / f"kernel_details_{1 - number}.csv", [later(line, 1000 * number) for line in KERNELS])
    assert read_together(tmp_path) == [
        ["trace_view_0.json", "kernel_details_1.csv"],
        ["trace_view_1.json", "kernel_details_0.csv"],
    ]


def test_copies_count_once(tmp_path):
    output = write_capture(tmp_path, "text", "db") / "ASCEND_PROFILER_OUTPUT"
    for path in list(output.iterdir()):
        path.with_stem(f"{path.stem} (1)").write_bytes(path.read_bytes())
    resaved = [line.replace(".001\t", "").replace(".", ",") for line in (KERNELS[0], *KERNELS[:0:-1])]
    write_sheet(output / "sorted", resaved, delimiter=";")
    result = report(tmp_path)
    assert (len(read_together(tmp_path)), compute_us(result), kinds(result)) == (1, {1: 30}, ["missing_ranks"])


def test_the_fullest_copy_is_read(tmp_path):
    whole = json.dumps(files.timeline())
    (tmp_path / "trace_view.json").write_text(whole[:4000])
    (tmp_path / "z.gz").write_bytes(gzip.compress(whole.encode()))
    assert read_together(tmp_path) == [["z.gz", "trace_view.json"]]
    (tmp_path / "tables").mkdir()
    write_sheet(tmp_path / "tables" / "kernel_details.csv", KERNELS[:2])
    write_sheet(tmp_path / "tables" / "z", KERNELS)
    write_sheet(tmp_path / "tables" / "next", map(later, KERNELS))
    assert read_together(tmp_path / "tables") == [["next"], ["z", "kernel_details.csv"]]
