"""What holds for every format: the choice of ranks and steps, where output goes, and the command."""

import errno
import gzip
import os
import shutil

import pytest
from support import ROOT, cli, op, step, write
from support.export import comparable, query, report_without_files, tables_of, training, write_job

import stepscope
from stepscope.export import output
from stepscope.export.options import check_options

ENDINGS = ("pftrace", "json", "csv", "db")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return write_job(tmp_path_factory.mktemp("job"))


@pytest.fixture(scope="module")
def run(job):
    return stepscope.load(job)


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("name", ["out.db", "out.json", "out.json.gz"])
@pytest.mark.heavy
def test_an_export_opens_again_with_the_same_tables_and_report(run, tmp_path, name):
    run.export(tmp_path / name)
    again = stepscope.load((tmp_path / name).rename(tmp_path / "it's [无] name"))

    before, after = tables_of(run), tables_of(again)
    for row in before["counters"] + after["counters"]:
        del row["id"]
    assert after == before
    assert report_without_files(again) == report_without_files(run)
    assert [each.kind for each in again.report().warnings] == [
        "unreadable_file",
        "missing_ranks",
        "bad_durations",
        "unknown_device",
    ]


@pytest.mark.parametrize("name", ["out.db", "out.json"])
@pytest.mark.heavy
def test_a_run_folder_keeps_what_its_manifests_say(tmp_path, name):
    folder = shutil.copytree(ROOT / "tests/fixtures/run-format-1", tmp_path / "run")
    manifest = next(folder.glob("rank1*/manifest.json"))
    failed = manifest.read_text().replace('"complete"', '"failed"').replace('"reason": null', '"reason": "no room"')
    manifest.write_text(failed.replace('"step2.pt.trace.json.gz"', ""))
    run = stepscope.load(folder)
    again = stepscope.load(run.export(tmp_path / name).path)

    before, after = report_without_files(run), report_without_files(again)
    assert "Rank 1: The window from step 2 failed: no room." in [each["message"] for each in after["warnings"]]
    assert sorted(map(str, after.pop("warnings"))) == sorted(map(str, before.pop("warnings")))
    assert after == before
    assert after["ranks"][0]["profiler_time_ms"] > 0


@pytest.mark.parametrize("name", ["out.db", "out.json"])
@pytest.mark.heavy
def test_a_step_keeps_the_work_that_it_launched_and_the_work_that_ran_in_it(run, tmp_path, name):
    written = run.export(tmp_path / name, ranks=[1], steps=11, python=False)
    again = stepscope.load(written.path)
    tables = tables_of(again)

    assert (written.ranks, written.steps) == ([1], [11])
    assert {row["name"]: row["step_id"] is not None for row in tables["device_events"]} == {
        "ncclAllReduce 10": False,
        "gemm 11": True,
        "ncclAllReduce 11": True,
    }
    assert sorted(row["kind"] for row in tables["host_events"]) == ["operator"] * 2 + ["runtime"] * 2 + ["step"]
    assert [row["allocated_bytes"] for row in tables["memory_events"]] == [1024]
    assert [row["value"] for row in tables["counters"]] == [1 / 11, 1 / 12]
    assert comparable(again.report().ranks[0].steps) == comparable(run.report().ranks[1].steps[1:2])
    assert [each.kind for each in again.report().warnings].count("partial_export") == 3


def test_a_rank_without_the_chosen_steps_is_named(run, tmp_path):
    written = run.export(tmp_path / "out.db", steps="20:")
    assert (written.ranks, written.steps) == ([1], [20, 21])
    assert any("leaves out rank 0" in each.message for each in written.warnings)


def test_an_empty_last_step_does_not_pass_for_whole_when_it_is_chosen_alone(tmp_path):
    run = stepscope.load(write(tmp_path / "t.json", [*training([1, 2]), step(3, 300, 5)]))
    (only,) = stepscope.load(run.export(tmp_path / "out.db", steps=3).path).report().ranks[0].steps
    assert (only.step, only.complete) == (3, False)


@pytest.mark.parametrize(
    ("steps", "chosen"),
    [
        ("10:12", {10, 11}),
        ((10, 12), {10, 11}),
        ([10, 12], {10, 12}),
        (":11, 20:", {10, 20}),
        (range(11, 13), {11, 12}),
    ],
)
def test_ways_to_write_steps(steps, chosen):
    assert check_options("a.db", None, None, steps, True).steps.among({10, 11, 12, 20}) == chosen


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a.db", {"steps": "11:15"}, "no trace of steps 13-14; there is of 10-12, 20-21"),
        ("a.db", {"steps": f"0:{10**17}"}, "no trace of steps 0-9, 13-19, 22-9999"),
        ("a.db", {"steps": "30:"}, "no trace of step 30;"),
        ("a.db", {"steps": 20, "ranks": 0}, "no trace of step 20; there is of 10-12$"),
        ("a.db", {"steps": "12:10"}, "chooses no step"),
        ("a.db", {"steps": []}, "chooses no step"),
        ("a.db", {"steps": "10-12"}, "cannot read '10-12' as steps"),
        ("a.db", {"steps": 1.5}, "whole number"),
        ("a.db", {"ranks": "2"}, "no trace of rank 2; there is of 0-1"),
        ("a.txt", {}, "its ending tells no format"),
        ("a.db", {"format": "xml"}, "must be one of perfetto, chrome, csv, db"),
        ("a.db.gz", {}, "only perfetto and chrome"),
        (".", {"format": "db"}, "it is a folder"),
    ],
)
def test_bad_options_are_refused_and_nothing_is_written(run, tmp_path, name, options, message):
    with pytest.raises(stepscope.StepscopeError, match=message):
        run.export(tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


def test_steps_cannot_be_chosen_where_there_are_none(tmp_path):
    with pytest.raises(stepscope.StepscopeError, match="has no steps"):
        stepscope.load(write(tmp_path / "t.json", [])).export(tmp_path / "a.db", steps=0)


@pytest.mark.heavy
def test_no_input_or_other_recording_is_overwritten(tmp_path):
    job = write_job(tmp_path / "job")
    earlier = stepscope.load(job).export(tmp_path / "earlier.db").path
    (tmp_path / "link.json").symlink_to(job / "a.json")
    os.link(job / "b.json", tmp_path / "second name.json")
    write(tmp_path / "other.json", [op("a", 0, 1)])
    os.mkfifo(tmp_path / "pipe.json")
    before, run = snapshot(tmp_path), stepscope.load(job)

    for name in ("job/a.json", "job/empty.trace.json", "link.json", "second name.json", "other.json", "pipe.json"):
        with pytest.raises(stepscope.StepscopeError, match=r"is an input|is a recording|not a regular file"):
            run.export(tmp_path / name, force=True)
    with pytest.raises(stepscope.StepscopeError, match="is an input"):
        stepscope.load(earlier).export(earlier, force=True)
    assert snapshot(tmp_path) == before


def test_what_a_manifest_lists_is_a_recording_though_no_reader_takes_it(run, tmp_path):
    manifest = next(
        shutil.copytree(ROOT / "tests/fixtures/run-format-1", tmp_path / "run").glob("rank1*/manifest.json")
    )
    manifest.write_text(manifest.read_text().replace('"step2.pt.trace.json.gz"', '"memory.pickle", "npu"'))
    (manifest.parent / "npu").mkdir()
    for name in ("memory.pickle", "npu/analysis.db"):
        (manifest.parent / name).write_bytes(b"data")
    for name in ("memory.pickle", "npu/analysis.db", "manifest.json"):
        with pytest.raises(stepscope.StepscopeError, match="is a recording"):
            run.export(manifest.parent / name, format="db", force=True)


def test_an_empty_file_or_an_export_of_any_format_is_replaced(run, tmp_path):
    (tmp_path / "out.gz").touch()
    for name, format in (("out.gz", "perfetto"), ("out.gz", "chrome"), ("out.gz", "perfetto")):
        run.export(tmp_path / name, format=format, ranks=0)
    (tmp_path / "out.gz").rename(tmp_path / "out")
    for format in ("perfetto", "chrome", "db", "db"):
        run.export(tmp_path / "out", format=format, ranks=0)
    assert stepscope.load(tmp_path / "out").ranks == [0]


@pytest.mark.heavy
def test_any_other_file_is_replaced_only_by_force(job, run, tmp_path):
    query(tmp_path / "analysis.db", "CREATE TABLE StepTraceTime (step)")
    (tmp_path / "notes.json").write_text('{"lr": 0.1}')
    (tmp_path / "system.pftrace").write_bytes(b"\x0a\x04\x50\x01\x68\x01" * 9)
    (tmp_path / "notes.json.gz").write_bytes(gzip.compress(b"notes"))
    (tmp_path / "broken.json.gz").write_bytes(b"\x1f\x8b\x08")
    before = snapshot(tmp_path)
    for path in before:
        with pytest.raises(stepscope.StepscopeError, match=r"^[^\n]*did not write it.*--force"):
            run.export(path)
    assert snapshot(tmp_path) == before
    assert cli("export", job, "-o", tmp_path / "analysis.db", "--force").returncode == 0
    assert stepscope.load(tmp_path / "analysis.db").ranks == [0, 1]


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.heavy
def test_a_failure_leaves_the_earlier_export_and_no_litter(run, tmp_path, monkeypatch, ending):
    out = run.export(tmp_path / "new folder" / f"out.{ending}", ranks=0).path
    before = snapshot(tmp_path)

    def full(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(stepscope.StepscopeError, match=r"out.*cannot write it .No sp"):
        patch.setattr(output, "_flush", full)
        run.export(out)
    assert snapshot(tmp_path) == before
    run.export(out, ranks=0)
    assert snapshot(tmp_path) == before


@pytest.mark.heavy
def test_exports_in_a_folder_are_not_counted_twice(tmp_path):
    run = stepscope.load(write(tmp_path / "t.json", training([1, 2])))
    for ending in ENDINGS:
        run.export(tmp_path / f"out.{ending}")
    assert stepscope.load(tmp_path).report().to_dict() == run.report().to_dict()
    (tmp_path / "t.json").unlink()
    assert report_without_files(stepscope.load(tmp_path)) == report_without_files(run)


@pytest.mark.heavy
def test_the_command_says_what_it_wrote_and_what_is_damaged(job, tmp_path):
    done = cli("export", job, "-o", f"{tmp_path}/tables/", "--ranks", "0", "--steps", "10:12", "--no-python")
    assert (done.returncode, done.stdout) == (0, "")
    *warnings, last = done.stderr.splitlines()
    assert "empty.trace.json: the file is empty" in warnings[0]
    assert "Left out 1 event with a negative duration" in warnings[-1]
    assert last.startswith(f"stepscope: wrote {tmp_path}/tables (csv, ")
    assert last.endswith("): 18 events; rank 0; steps 10-11")

    refused = cli("export", job, "--format", "perfetto", "-o", tmp_path / "out", "--steps", "7")
    assert (refused.returncode, refused.stderr) == (
        2,
        "stepscope: there is no trace of step 7; there is of 10-12, 20-21\n",
    )
