"""`stepscope analyse`."""

import json
import os
import shutil

import pytest
from support import DOUBLES, ROOT, cli, op, report_of, step, write
from support.ascend_files import write_capture

import stepscope
from stepscope.runfolder.writing import PARTIAL_SUFFIX

pytestmark = pytest.mark.heavy

WITH_TORCH_NPU = {"PYTHONPATH": os.pathsep.join(map(str, (DOUBLES, ROOT / "tests", ROOT / "src")))}


def files_under(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_each_job_of_a_tree_gets_its_own_results_and_the_tree_is_untouched(tmp_path):
    tree = tmp_path / "tree"
    shutil.copytree(ROOT / "tests" / "fixtures" / "run-format-1", tree / "run")
    for rank in range(2):
        write(tree / "it's [loose]" / f"rank{rank}" / "t.json", [step(1, 0, 2000), op("aten::mm", 1, 9)])
        write(tree / "two runs" / f"{rank}.json", [step(1, 0, 2000), op("aten::mm", 1, 9 + rank)])
    write_capture(tree / "npu" / "a_ascend_pt", "text")
    (tree / "bad.trace.json").write_text("{")
    (tree / "archive").mkdir()
    shutil.copy(ROOT / "tests" / "fixtures" / "export-format-1.db", tree / "archive")
    before = files_under(tree)

    result = cli("analyse", ".", "--jobs", 2, "--export-type", "db", "--export-type", "text", cwd=tree)

    assert result.returncode == 2 and "bad.trace.json" in result.stderr, result.stderr
    lines = dict(line.split(": ", 1) for line in result.stdout.splitlines())
    assert list(lines) == ["archive", "it's [loose]", "npu", "run", "two runs"]
    assert lines["it's [loose]"] == "ranks 0-1; step 2.0 ms" and "input_bound" in lines["run"]
    assert "step" not in lines["two runs"] and "mixes" in lines["two runs"]
    assert files_under(tree) == before
    out = tmp_path / "stepscope-analysis" / "tree" / "run"
    assert sorted(os.listdir(out)) == ["report.json", "report.txt", "summary.json", "summary.txt", "tables.db"]
    assert json.loads((out / "report.json").read_text())["findings"] == report_of(out / "tables.db")["findings"]


def test_the_results_are_those_of_a_run_and_a_pool_leaves_nothing_where_the_cache_is_unusable(tmp_path):
    for name in ("a", "b"):
        shutil.copytree(ROOT / "tests" / "fixtures" / "run-format-1", tmp_path / "tree" / name)
    for folder in ("temporary", "out/a"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "out" / "a" / f".stepscope-of-a-killed-worker{PARTIAL_SUFFIX}").touch()
    env = {"STEPSCOPE_CACHE_DIR": "/dev/null/cache", "TMPDIR": str(tmp_path / "temporary")}

    result = cli("analyse", tmp_path / "tree", "-o", "out", "--jobs", 2, cwd=tmp_path, env=env)

    assert result.returncode == 0 and not os.listdir(tmp_path / "temporary"), result.stderr
    run, written = stepscope.load(tmp_path / "tree" / "a"), files_under(tmp_path / "out" / "a")
    assert len(written) == 4
    for name, value in {"report": run.report(), "summary": run.summary()}.items():
        assert written[f"{name}.json"].decode() == value.to_json() + "\n"


def test_raw_ascend_data_without_torch_npu_gets_one_line_and_the_rest_is_done(tmp_path):
    for name in ("a", "b"):
        write_capture(tmp_path / "tree" / "raw" / f"{name}_ascend_pt")
    write(tmp_path / "tree" / "t.json", [step(1, 0, 100)])

    result = cli("analyse", "tree", "-o", "out", cwd=tmp_path)

    assert result.returncode == 2 and (tmp_path / "out" / "report.txt").exists()
    assert "a_ascend_pt and 1 more: raw Ascend data needs torch_npu" in result.stderr
    assert len(result.stderr.splitlines()) == 2


def test_raw_ascend_data_goes_to_torch_npu_once_and_earlier_exports_survive(tmp_path):
    output = write_capture(tmp_path / "tree" / "a_ascend_pt") / "ASCEND_PROFILER_OUTPUT"

    def analyse(*words, **env):
        return cli("analyse", "tree", *words, cwd=tmp_path, env=WITH_TORCH_NPU | env)

    first = analyse()
    assert first.returncode == 0 and first.stdout.startswith("tree: rank 1; step"), first.stderr
    text = files_under(output)
    assert "torch_npu" not in analyse().stderr

    failed = analyse("--export-type", "db", MSPROF_IS_MISSING="1")
    assert failed.returncode == 2 and "wrote no db export ([ERROR] msprof command not found)" in failed.stderr
    assert files_under(output) == text

    assert analyse("--export-type", "db").returncode == 0
    assert files_under(output).keys() - text.keys() == {"ascend_pytorch_profiler.db"}


@pytest.mark.parametrize(
    ("words", "message"),
    [(["."], "no trace was found"), (["absent"], "no such folder"), ([".", "--export-type", "xml"], "text or db")],
)
def test_bad_input_gets_one_line(tmp_path, words, message):
    result = cli("analyse", *words, cwd=tmp_path)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1) and message in result.stderr
