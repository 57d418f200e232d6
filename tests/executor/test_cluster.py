"""`--ray`, on a real cluster of two nodes inside a loopback-only network namespace."""

import importlib.util
import json
import os
import sys

import pytest
from support import JOBS, ROOT, kinds
from support.namespaces import execute_offline

pytestmark = [pytest.mark.heavy, pytest.mark.skipif(importlib.util.find_spec("ray") is None, reason="needs ray")]


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    env = {"PYTHONPATH": os.pathsep.join(map(str, (ROOT / "tests", ROOT / "src")))}
    result = execute_offline(sys.executable, JOBS / "ray_reports.py", "seen.json", cwd=folder, env=env)
    assert result.returncode == 0, result.stderr
    return json.loads((folder / "seen.json").read_text())


def test_several_workers_share_the_work_and_the_results_are_those_of_one_process(seen):
    assert seen["nodes"] == 2 and seen["workers"] > 1 and seen["on_ray"] == seen["alone"] and seen["still_connected"]
    traces, logs = (each["report"] for each in seen["on_ray"])
    assert [rank["flops"]["executed"] for rank in traces["ranks"]] == [24, 27, 30, 33, 36]
    assert "unreadable_file" in kinds(traces)
    assert [report["findings"][0]["ranks"] for report in (traces, logs)] == [[1], [2]]


def test_the_command_prints_the_same_json_and_nothing_else(seen):
    assert seen["command"] == [0, seen["command_alone"], ""] and json.loads(seen["command_alone"])["findings"]


def test_a_killed_worker_is_retried(seen):
    assert seen["kills"] == ["item0", True, "item2", [2, 3, 1]]


def test_ctrl_c_frees_the_cluster_and_a_rerun_reuses_the_finished_ranks(seen):
    ended = seen["interrupt"]
    assert (ended["status"], ended["late"], ended["reused"]) == (130, [1], True) and 0 < ended["kept"] < 32
    assert "Traceback" not in ended["said"]


def test_a_cluster_that_cannot_do_the_work_gets_one_line(seen):
    assert seen["usage"] == "bad usage" and "shared file system" in seen["unshared"]
    assert "another version of stepscope" in seen["version"]
    status, said = seen["gone"]
    assert (status, said.count("\n")) == (2, 1) and "no Ray cluster answers" in said
