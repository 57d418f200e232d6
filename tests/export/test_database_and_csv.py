"""The database and the CSV folder."""

import contextlib
import csv
import shutil
import sqlite3
from pathlib import Path

import pytest
from support import ROOT, op, write
from support.export import EPOCH_NS, ODD_NAMES, query, tables_of, write_job

import stepscope
from stepscope.export import csv_folder
from stepscope.trace.schema import CAPTURES, TABLES

FIXTURE = ROOT / "tests" / "fixtures" / "export-format-1.db"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return stepscope.load(write_job(tmp_path_factory.mktemp("job")))


def altered(tmp_path, script):
    with contextlib.closing(sqlite3.connect(shutil.copy(FIXTURE, tmp_path / "altered"))) as sqlite:
        sqlite.executescript(script)
    return tmp_path / "altered"


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.heavy
def test_other_tools_find_every_table_and_column_in_the_database(run, tmp_path):
    path = run.export(tmp_path / "out.db").path
    expected = tables_of(run)
    for row in expected["memory_events"]:
        row["address"] -= 2**64

    for name, rows in expected.items():
        stored = query(path, f"SELECT * FROM {name}")
        assert len(stored) == len(rows)
        assert all(row in stored and list(row) == list(stored[0]) for row in rows)
    assert query(path, "SELECT * FROM pragma_application_id, pragma_user_version, pragma_integrity_check") == [
        {"application_id": 0x53544550, "user_version": 1, "integrity_check": "ok"}
    ]
    assert list(query(path, "SELECT * FROM captures")[2].values())[:6] == [2, 1, 3, "node", "A100", "kineto"]
    assert query(path, "SELECT * FROM warnings") == run.report().to_dict()["warnings"]


@pytest.mark.heavy
def test_no_id_points_at_a_row_that_was_left_out(run, tmp_path):
    path = run.export(tmp_path / "out.db", steps=11).path
    ids = {(row["capture"], row["id"]) for row in query(path, "SELECT * FROM host_events")}
    pointers = {
        (row["capture"], row[column])
        for row in query(path, "SELECT * FROM host_events") + query(path, "SELECT * FROM device_events")
        for column in ("parent_id", "call_id", "step_id", "launch_id", "operator_id")
        if row.get(column) is not None
    }
    assert pointers == ids


def test_a_database_of_version_1_opens_whole():
    run = stepscope.load(FIXTURE)
    report, tables = run.report(), tables_of(run)

    assert [[step.step for step in rank.steps] for rank in report.ranks] == [[10, 11, 12], [10, 11, 12, 20, 21]]
    assert (report.world_size, report.step_time.host_ms) == (3, pytest.approx(0.1))
    # Each step's work outlasts its host by 7 us, and a capture's first step begins on an idle device.
    assert [step.duration_ms for step in report.ranks[1].steps] == [0.107, 0.1, 0.1, 0.107, 0.1]
    assert (report.ranks[0].host, report.ranks[0].device, report.ranks[0].profiler_time_ms) == ("node", "A100", 7)
    assert (report.ranks[0].device_time.compute_ms, report.ranks[0].device_time.exposed_comm_ms) == (0.06, 0.015)
    assert {"unreadable_file", "missing_ranks", "bad_durations"} <= {each.kind for each in report.warnings}
    for name in ("host_events", "device_events", "memory_events", "device_metrics", "counters", "tracks", "steps"):
        assert len(tables[name]) == len(query(FIXTURE, f"SELECT * FROM {name}")) > 0
    assert tables["memory_events"][0]["address"] == 2**64 - 8
    assert tables["steps"][0]["start_ns"] == EPOCH_NS + 1_000_000


@pytest.mark.parametrize("gone", [["counters", "meta", "capture_headers"], ["captures", "capture_headers"]])
@pytest.mark.heavy
def test_missing_and_unknown_tables_and_columns_are_tolerated(tmp_path, gone):
    script = "ALTER TABLE host_events DROP input_shapes; ALTER TABLE device_events ADD later; CREATE TABLE more (a);"
    report = stepscope.load(altered(tmp_path, script + "".join(f"DROP TABLE {name};" for name in gone))).report()
    assert [(rank.rank, len(rank.steps), rank.device_time.busy_ms) for rank in report.ranks] == [
        (0, 3, 0.075),
        (1, 5, 0.125),
    ]


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("PRAGMA user_version = 2", r"export format 2 is newer than this stepscope reads \(1\). Upgrade stepscope.$"),
        ("UPDATE capture_headers SET header = '{'", "damaged"),
        ("UPDATE captures SET capture = 'x'", "damaged"),
        ("UPDATE captures SET rank = -1", "a capture's rank is -1"),
    ],
)
def test_a_newer_or_damaged_database_is_refused(tmp_path, script, message):
    with pytest.raises(stepscope.StepscopeError, match=message):
        stepscope.load(altered(tmp_path, script))


@pytest.mark.parametrize(
    ("script", "ranks"),
    [
        ("UPDATE captures SET rank = 2 WHERE capture = 0; UPDATE steps SET rank = 9", [1, 2]),
        ("UPDATE captures SET rank = NULL; UPDATE steps SET rank = 9", [0, 1]),
        ("UPDATE captures SET rank = NULL; DROP TABLE capture_headers", [0, 1]),
    ],
)
@pytest.mark.heavy
def test_the_rank_in_captures_wins_then_the_headers_then_the_rows(tmp_path, script, ranks):
    assert stepscope.load(altered(tmp_path, script)).ranks == ranks


def test_a_capture_with_an_edited_rank_is_no_copy_of_the_old_one(tmp_path):
    both = stepscope.load(FIXTURE, altered(tmp_path, "UPDATE captures SET rank = 2, host = 'b' WHERE capture = 0"))
    ranks = both.report().ranks
    assert [(each.rank, each.host, len(each.steps)) for each in ranks] == [(0, "node", 3), (1, "node", 5), (2, "b", 3)]


def test_rows_of_an_unknown_kind_are_left_out_and_counted(tmp_path):
    run = stepscope.load(altered(tmp_path, "UPDATE device_events SET kind = 'later' WHERE name = 'gemm 20'"))
    assert len(tables_of(run)["device_events"]) == len(query(FIXTURE, "SELECT * FROM device_events")) - 1
    assert any(
        each.message.startswith("Rank 1") and "Left out 1 event" in each.message for each in run.report().warnings
    )


def test_a_database_that_is_cut_short_is_refused(tmp_path):
    (tmp_path / "half").write_bytes(FIXTURE.read_bytes()[:20_000])
    with pytest.raises(stepscope.StepscopeError, match="damaged or cut short"):
        stepscope.load(tmp_path / "half")


def test_a_database_that_another_program_is_writing_to_is_left_alone(run, tmp_path):
    path = run.export(tmp_path / "out.db").path
    with contextlib.closing(sqlite3.connect(path)) as sqlite:
        sqlite.executescript("PRAGMA journal_mode = WAL; CREATE TABLE notes (a)")
        with pytest.raises(stepscope.StepscopeError, match="another program is writing"):
            run.export(path)


def test_csv_holds_every_table_with_times_that_a_spreadsheet_keeps(run, tmp_path):
    folder = run.export(tmp_path / "out", format="csv").path
    sheets = {path.stem: read_csv(path) for path in folder.iterdir()}

    assert sheets.keys() == {table.name for table in TABLES} | {"captures", "warnings"}
    for name, rows in tables_of(run).items():
        assert len(sheets[name]) == len(rows)
        assert not rows or [column for column in sheets[name][0] if column != "offset_ns"] == list(rows[0])
    assert list(sheets["captures"][0]) == [column.name for column in CAPTURES.columns]
    assert sheets["warnings"] == run.report().to_dict()["warnings"]
    product = next(row for row in sheets["host_events"] if row["name"] == "aten::mm")
    assert (product["start_ns"], product["offset_ns"]) == (str(EPOCH_NS + 1_002_001), "3001")
    assert (product["input_shapes"], product["role"]) == ("[[2,3],[3,4]]", "")
    assert sheets["memory_events"][0]["address"] == "0xfffffffffffffff8"


def test_no_cell_is_a_formula_or_too_long(tmp_path):
    events = [op(name, index, 1, tid=-1) for index, name in enumerate([*ODD_NAMES, "x" * 40_000 + ",=1"])]
    written = stepscope.load(write(tmp_path / "t.json", events)).export(tmp_path / "out.csv")
    rows = read_csv(written.path / "host_events.csv")

    expected = ["'" + name for name in ODD_NAMES[:7]] + ODD_NAMES[7:] + ["x" * 32_000]
    assert [row["name"] for row in rows] == expected
    assert rows[0]["thread"] == "-1"
    assert written.warnings[-1].message.startswith("Cut 1 text")


@pytest.mark.heavy
def test_a_long_table_is_split_and_no_stale_or_foreign_file_is_mixed_in(run, tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "steps.2.csv").write_text("mine")
    run.export(tmp_path)
    whole = read_csv(tmp_path / "host_events.csv")
    with monkeypatch.context() as patch:
        patch.setattr(csv_folder, "MAX_ROWS", 20)
        assert run.export(tmp_path).warnings[-1].kind == "split_table"
    parts = sorted(tmp_path.glob("host_events*"))

    assert [path.name for path in parts] == [f"host_events.{number}.csv" for number in (1, 2, 3)]
    assert [row for path in parts for row in read_csv(path)] == whole
    run.export(tmp_path)
    assert [path.name for path in tmp_path.glob("host_events*")] == ["host_events.csv"]
    assert (tmp_path / "notes.txt").read_text() == (tmp_path / "steps.2.csv").read_text() == "mine"


def test_a_file_of_the_users_own_with_a_tables_name_is_not_replaced(run, tmp_path):
    (tmp_path / "steps.csv").write_text("step,loss\n")
    with pytest.raises(stepscope.StepscopeError, match=r"steps\.csv: stepscope did not write it"):
        run.export(tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("steps.csv", "step,loss\n")]
    run.export(tmp_path, force=True)
    assert len(read_csv(tmp_path / "steps.csv")) == 8


def test_a_users_numbered_copies_are_not_taken_for_parts(run, tmp_path):
    run.export(tmp_path, ranks=0)
    copies = [tmp_path / f"{name}.csv" for name in ("host_events.2024", "steps.1", "steps.2", "tracks.1", "counters.2")]
    before = [shutil.copy(tmp_path / f"{path.name.split('.')[0]}.csv", path).read_bytes() for path in copies]
    (tmp_path / "tracks.csv").unlink()
    (tmp_path / "counters.csv").unlink()
    (tmp_path / "captures.csv").write_bytes(b"")
    run.export(tmp_path)
    assert [path.read_bytes() for path in copies] == before


def test_an_interrupt_while_files_are_moved_puts_the_earlier_ones_back(run, tmp_path, monkeypatch):
    run.export(tmp_path, ranks=0)
    before, rename, calls = {path: path.read_bytes() for path in tmp_path.iterdir()}, Path.rename, []

    def interrupted(old, new):
        calls.append(old)
        if len(calls) == len(before) + 3:
            raise KeyboardInterrupt
        return rename(old, new)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run.export(tmp_path, ranks=1)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
