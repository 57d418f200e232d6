"""No command replaces a file that stepscope did not write, or an output that was changed, unless it is forced to."""

import os
import shutil

import pytest
from support import ROOT, write
from support.export import query, training

import stepscope
from stepscope.cli.main import _run
from stepscope.export import exporting
from stepscope.runfolder.requests import Request, write_request

FIXTURES = ROOT / "tests" / "fixtures"
WRITERS = {
    "page.html": "report in --html out/page.html",
    "diff.html": "diff in in --html out/diff.html",
    "t.pftrace": "export in -o out/t.pftrace",
    "t.json.gz": "export in -o out/t.json.gz",
    "t.db": "export in -o out/t.db",
    "steps.csv": "export in -o out/",
    "summary.json": "analyse in -o out",
    "tables.db": "analyse in -o out --export-type db --export-type text",
}
QUICK = ("page.html", "summary.json")


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command in this process, beside a trace in `in` and an empty `out`. Gives its status and its errors."""
    write(tmp_path / "in" / "t.json", training([1, 2, 3]))
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path)

    def run(words):
        capsys.readouterr()
        try:
            return _run(words.split()) or 0, capsys.readouterr().err
        except stepscope.StepscopeError as error:
            return 2, f"{error}\n"

    return run


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.heavy] * (name not in QUICK)) for name in WRITERS]
)
@pytest.mark.heavy
def test_a_file_of_the_users_and_a_changed_output_need_force_and_a_rerun_does_not(command, tmp_path, name):
    path = tmp_path / "out" / name

    def is_refused():
        before = contents(tmp_path)
        status, said = command(WRITERS[name])
        return (status, said.count("\n"), contents(tmp_path)) == (2, 1, before) and name in said and "--force" in said

    path.write_text("<!doctype html>mine")
    assert is_refused()
    assert command(f"{WRITERS[name]} --force")[0] == 0 and b">mine" not in path.read_bytes()
    write(tmp_path / "in" / "t.json", training([4, 5, 6]))
    assert command(WRITERS[name])[0] == 0

    written = path.stat()
    if name.endswith(".db"):
        query(path, "CREATE TABLE notes (text)")
    else:
        path.write_bytes(path.read_bytes()[:-1] + b"!")
    os.utime(path, ns=(written.st_atime_ns, written.st_mtime_ns))
    assert is_refused()


@pytest.mark.parametrize("lost", [{"cache"}, {"time"}, {"cache", "time"}])
@pytest.mark.heavy
def test_an_output_is_known_without_the_cache_or_without_its_time(command, tmp_path, monkeypatch, lost):
    command(WRITERS["page.html"])
    if "cache" in lost:
        monkeypatch.setenv("STEPSCOPE_CACHE_DIR", str(tmp_path / "another cache"))
    if "time" in lost:
        os.utime(tmp_path / "out" / "page.html", (1_700_000_000, 1_700_000_000))
    assert command(WRITERS["diff.html"].replace("diff.html", "page.html"))[0] == (2 if len(lost) == 2 else 0)


def test_analyse_into_its_input_keeps_the_traces_and_can_be_run_again(command, tmp_path):
    assert command("analyse in -o in")[0] == command("analyse in -o in")[0] == 0
    (tmp_path / "in" / "t.json").replace(tmp_path / "in" / "report.json")
    before = contents(tmp_path)
    status, said = command("analyse in -o in --force")
    assert (status, contents(tmp_path)) == (2, before) and "report.json: it is an input" in said


@pytest.mark.parametrize("words", ["report out/t.db", "diff in out/t.db"])
@pytest.mark.heavy
def test_a_page_does_not_replace_the_export_that_it_is_made_from(command, tmp_path, words):
    command(WRITERS["t.db"])
    before = contents(tmp_path)
    assert (command(f"{words} --html out/t.db --force")[0], contents(tmp_path)) == (2, before)


def test_nothing_that_a_process_recorded_is_replaced_even_by_force(command, tmp_path):
    folder = next(shutil.copytree(FIXTURES / "run-format-1", tmp_path / "run").glob("rank0*"))
    (folder / "steplog").mkdir(exist_ok=True)
    (folder / "steplog" / "0-9.steps").write_bytes(b"stepslog")
    (folder / "hang-9.json").write_text("{}")
    report = stepscope.load("in").report()
    for path in contents(folder):
        with pytest.raises(stepscope.StepscopeError, match="is a recording"):
            report.to_html(path, force=True)


def test_an_output_of_an_earlier_release_needs_force_once(command, tmp_path):
    shutil.copy(FIXTURES / "export-format-1.db", tmp_path / "out" / "t.db")
    assert [command(WRITERS["t.db"] + flag)[0] for flag in ("", " --force", "")] == [2, 0, 0]


def test_a_file_that_appears_during_a_long_export_is_kept(command, tmp_path, monkeypatch):
    write_database, out = exporting.write_database, tmp_path / "out" / "t.db"
    monkeypatch.setattr(exporting, "write_database", lambda *given: (out.write_text("mine"), write_database(*given)))
    assert (command(WRITERS["t.db"])[0], contents(out.parent)) == (2, {out: b"mine"})


def test_a_request_replaces_only_a_request(tmp_path):
    (tmp_path / "trigger").touch()
    write_request(tmp_path, Request("first"))
    write_request(tmp_path, Request("second"))
    assert "second" in (tmp_path / "trigger").read_text()
    (tmp_path / "trigger").write_text("#!/bin/sh")
    with pytest.raises(FileExistsError, match="holds no request"):
        write_request(tmp_path, Request("third"))
    assert (tmp_path / "trigger").read_text() == "#!/bin/sh"
