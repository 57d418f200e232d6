"""The Ascend backend, against a double of torch_npu and against its real Python code."""

import json
import os
import sys
import zipfile

import pytest
from support import DOUBLES, JOBS, ROOT, TOOLS, execute, manifests


def behaviour(folder, *wheel):
    (folder / "tmp").mkdir()
    paths = os.pathsep.join(map(str, (DOUBLES, ROOT / "tests")))
    result = execute(
        sys.executable, JOBS / "npu.py", folder, *wheel, env={"PYTHONPATH": paths, "TMPDIR": str(folder / "tmp")}
    )
    assert result.returncode == 0, result.stderr
    assert not list(folder.glob("tmp/stepscope-*"))
    return json.loads(result.stdout.splitlines()[-1]) | {"folder": folder}


@pytest.fixture(scope="module")
def double(tmp_path_factory):
    return behaviour(tmp_path_factory.mktemp("double"))


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    wheel = next(TOOLS.glob("torch_npu-*.whl"), None)
    if wheel is None:
        pytest.skip("needs the torch_npu wheel, which `make test-all` downloads")
    unpacked = tmp_path_factory.mktemp("wheel")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(unpacked, [name for name in archive.namelist() if name.endswith(".py")])
    return behaviour(tmp_path_factory.mktemp("real"), unpacked)


@pytest.mark.heavy
def test_the_default_backend_picks_the_npu_and_records_the_window_with_its_own_step_numbers(double):
    ranges = [call for call in double["default"]["calls"] if not call.startswith("end")]
    assert ranges == [
        "init",
        "start",
        "range ProfilerStep#2 in default",
        "range work 2 in default",
        "range stepscope%a %22b%22 in mine",
        "range ProfilerStep#3 in default",
        "range work 3 in default",
        "stop",
    ]
    assert double["default"]["calls"].count("end in default") == 4 and "end in mine" in double["default"]["calls"]
    assert double["default"]["captures"] == [["ascend", "complete", [2, 3], ["step2_ascend_pt"], None]]
    assert (double["default"]["said"], double["device"]) == ("", "Ascend910B")


def test_every_option_that_is_accepted_reaches_torch_npu_unchanged(double):
    assert len(double["accepted"]) == 39
    for asked, (level, metrics, mstx, simplification, exports), said in double["accepted"]:
        assert (level.lower(), mstx, simplification) == (asked["level"], asked["mstx"], asked["data_simplification"])
        assert (exports, said, metrics == "ACL_AICORE_NONE") == (sorted(asked["export"]), "", asked["metrics"] is None)
    assert len({used[1] for _, used, _ in double["accepted"]}) == 9


def test_a_job_that_ends_in_warm_up_leaves_nothing(double):
    assert double["ends in warm-up"] == {"calls": ["init", "start", "stop"], "captures": [], "said": ""}


def test_errors_that_torch_npu_swallows_are_noticed(double):
    ((_, status, _, files, reason),) = double["NPU_IS_BROKEN"]["captures"]
    assert (status, files) == ("failed", []) and "recorded nothing from the device" in reason
    ((_, status, _, _, reason),) = double["PROFILING_MODE"]["captures"]
    assert status == "skipped" and "under msprof" in reason


def test_analysis_runs_before_the_handler_and_its_failure_keeps_the_raw_data(double):
    assert double["ready"] == ["analysed_by", "ascend_pytorch_profiler.db", "trace_view.json"]
    (manifest,) = manifests(double["folder"] / "analysed")
    assert next(double["folder"].glob("analysed/**/analysed_by")).read_text() != str(manifest["pid"])
    (capture,) = manifests(double["folder"] / "unanalysed")[0]["captures"]
    assert capture["status"] == "complete" and "msprof command not found" in capture["faults"][0]
    assert list(double["folder"].glob("unanalysed/*/step0_ascend_pt/PROF_*"))


@pytest.mark.heavy
@pytest.mark.parametrize(
    "part", ["validation", "accepted", "default", "ends in warm-up", "NPU_IS_BROKEN", "PROFILING_MODE"]
)
def test_the_double_behaves_as_the_real_library_does(double, real, part):
    assert real[part] == double[part]


@pytest.mark.heavy
def test_the_jobs_own_npu_profiler_takes_over_and_keeps_its_folder(real):
    assert real["rival"] == [["cut_short", "skipped", "complete"], 1]
