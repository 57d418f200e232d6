"""Files as a spreadsheet saves them again, or as gunzip leaves them."""

import gzip
import shutil

import pytest
from support import ROOT, kinds, report_of, sql
from support.export import report_without_files

import stepscope

HEADINGS = "Name,Accelerator Core,Start Time(us),Duration(us),aic_total_cycles"
ROWS = "MatMul,AI_CORE,1736413971558972.912\t,1234.5,5295467\nAdd,AI_VECTOR_CORE,1736413971568972.5\t,2500,12\n"
CLEAN = f"{HEADINGS}\n{ROWS}"
SEMICOLONS = CLEAN.replace(",", ";")
SAVED = {
    "title": f"Kernels of run 7,,,,\n\n,,,,\n{CLEAN}".encode(),
    "title in another encoding": "内核\r\n".encode("gbk") + CLEAN.replace("\n", "\r\n").encode(),
    "sep": f"sep=;\r{SEMICOLONS}".replace("\n", "\r").encode("utf-16"),
    "case": f"{HEADINGS.upper()}\n{ROWS}".encode("utf-8-sig"),
    "spelling": CLEAN.replace("(us)", " \uff08us\uff09").replace("Accelerator Core", "accelerator_core").encode(),
    "empty rows": CLEAN.replace("\nAdd", "\n  \n,,,,\nAdd").encode() + b",,,,\n",
    "commas": CLEAN.replace("1234.5", '"1,234.5"')
    .replace("2500", '"2,500"')
    .replace("5295467", '"5,295,467"')
    .encode(),
    "points": SEMICOLONS.replace("1234.5", "1.234,5").replace("2500", "2.500").replace("5295467", "5.295.467").encode(),
    "spaces": SEMICOLONS.replace("1234.5", "1\xa0234,5").replace("2500", "2\u202f500").encode(),
}


@pytest.mark.parametrize("form", SAVED)
@pytest.mark.heavy
def test_a_table_of_kernels_gives_the_clean_files_result(tmp_path, form):
    (path := tmp_path / "kernel_details.csv").write_bytes(SAVED[form])
    query = "SELECT e.name, start_ns, duration_ns, value FROM device_events e JOIN device_metrics ON id = event_id"
    assert sql(path, f"{query} ORDER BY 2") == [
        ("MatMul", 1736413971558972912, 1234500, 5295467),
        ("Add", 1736413971568972500, 2500000, 12),
    ]
    assert {"lost_events", "bad_durations"}.isdisjoint(kinds(report_of(path)))


@pytest.mark.parametrize("rounded", ["1.73641E+15", '"1,736,413,971,558,970"'])
def test_rounded_start_times_are_named(tmp_path, rounded):
    (tmp_path / "k.csv").write_text(CLEAN.replace("1736413971558972.912\t", rounded))
    messages = [each["message"] for each in report_of(tmp_path / "k.csv")["warnings"]]
    assert any(f"a spreadsheet has rounded 1 start time, as in {rounded.strip(chr(34))};" in each for each in messages)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("kernel_details.csv", CLEAN.replace("Duration(us)", "Duration(ms)"), r"has no column 'Duration\(us\)'"),
        ("kernel_details.xlsx", "PK\x03\x04", "save its table as CSV"),
    ],
)
def test_a_table_that_cannot_be_read_gets_its_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    for path in (tmp_path / name, tmp_path)[: 1 + name.endswith(".csv")]:
        with pytest.raises(stepscope.StepscopeError, match=cause):
            stepscope.load(path)


@pytest.mark.parametrize("keeps_archive", [False, True])
@pytest.mark.heavy
def test_a_trace_that_is_unzipped_in_its_run_folder_is_found_once(tmp_path, keeps_archive):
    folder = shutil.copytree(ROOT / "tests/fixtures/run-format-1", tmp_path / "run")
    archives = sorted(folder.glob("*/*.json.gz"))
    before = [report_without_files(stepscope.load(path)) for path in (folder, archives[0])]
    for archive in archives:
        archive.with_suffix("").write_bytes(gzip.decompress(archive.read_bytes()))
        if not keeps_archive:
            archive.unlink()
    assert [report_without_files(stepscope.load(path)) for path in (folder, archives[0].with_suffix(""))] == before
