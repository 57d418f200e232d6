"""The executors themselves. tests/executor/test_cluster.py has Ray."""

import os
import signal
import subprocess
import sys
import tempfile

import pytest
from support import ROOT
from support.worker_tasks import attempts, is_running, results_of, until

import stepscope
from stepscope.executor import local, pool
from stepscope.executor.base import KILLED, InProcess
from stepscope.executor.choice import choose_executor
from stepscope.executor.pool import Pool

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize("executor", [InProcess(), Pool(2)], ids=["here", "pool"])
def test_results_keep_their_order_and_a_failure_costs_only_its_item(tmp_path, executor):
    slow, bad, fault, full, *rest = results_of(executor, tmp_path, 0.3, "bad input", "fault", "full", *[0] * 40)

    assert [each[0] for each in (slow, *rest)] == [f"item{number}" for number in (0, *range(4, 44))]
    assert (bad.about("x"), fault.about("x")) == ("bad input", "x: cannot read it (KeyError: 'fault')")
    assert "worker_tasks.py" in fault.trace and full.trace is None
    assert (os.getpid() in attempts(tmp_path)) == isinstance(executor, InProcess)


def test_a_killed_worker_is_replaced_and_its_item_tried_three_times(tmp_path):
    once, always, other = results_of(Pool(2), tmp_path, "die once", "die", 0)

    assert (once[0], always, other[0]) == ("item0", KILLED, "item2")
    assert [len(attempts(tmp_path, f"item{number}")) for number in range(3)] == [2, 3, 1]
    assert not any(map(is_running, attempts(tmp_path)))


def test_a_killed_worker_leaves_no_temporary_file(tmp_path, tmp_path_factory, monkeypatch):
    temporary = tmp_path_factory.mktemp("temporary")
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setattr(tempfile, "tempdir", None)
    assert results_of(Pool(2), tmp_path, "die with a temporary file", 0)[0] == KILLED
    assert not list(temporary.iterdir())


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_workers_leave_no_temporary_file_however_their_parent_ends(tmp_path, tmp_path_factory, ending):
    temporary = tmp_path_factory.mktemp("temporary")
    program = "import sys; from support import worker_tasks; from stepscope.executor.pool import Pool; "
    program += "worker_tasks.results_of(Pool(2), sys.argv[1], *['sleep with a temporary file'] * 2)"
    command, env = [sys.executable, "-c", program, tmp_path], os.environ | {"TMPDIR": str(temporary)}
    with subprocess.Popen(command, cwd=ROOT / "tests", env=env) as parent:
        try:
            until(lambda: len(list(temporary.rglob("held*"))) == 2)
        finally:
            parent.send_signal(ending)
    until(lambda: not any(map(is_running, attempts(tmp_path))))
    assert not list(temporary.iterdir())


def test_without_a_temporary_folder_workers_still_start(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    assert os.getpid() not in [pid for _, pid in results_of(Pool(2), tmp_path, 0, 0)]


def test_workers_that_were_killed_while_idle_use_up_no_attempt(tmp_path):
    results = results_of(Pool(4), tmp_path, "kill all", "meet", "meet", "meet")
    assert KILLED not in results and len(attempts(tmp_path, "item0")) == 2


def test_ctrl_c_in_a_query_ends_the_work_and_is_no_failure_of_the_item(tmp_path):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            results_of(InProcess(), tmp_path, "ctrl-c", 0)
    finally:
        signal.signal(signal.SIGINT, before)
    assert not attempts(tmp_path, "item1")


def test_bad_usage_ends_the_work_and_every_worker(tmp_path):
    with pytest.raises(stepscope.StepscopeError, match="bad usage"):
        results_of(Pool(2), tmp_path, 1.0, "bad usage", 600.0, 600.0)
    assert not any(map(is_running, attempts(tmp_path)))


@pytest.mark.parametrize("obstacle", ["no interpreter", "no import", "other code"])
def test_where_no_worker_can_start_this_process_does_the_work(tmp_path, monkeypatch, obstacle):
    if obstacle == "other code":
        monkeypatch.setattr(pool.worker, "code_identity", lambda: "older")
    else:
        monkeypatch.setattr(sys, "executable", "/absent/python" if obstacle == "no interpreter" else "/bin/false")
    assert [pid for _, pid in results_of(Pool(2), tmp_path, 0, 0, 0)] == [os.getpid()] * 3


@pytest.mark.parametrize(("seconds", "items", "here"), [(1, 8, 1), (0.01, 8, 8), (100, 4, 4)])
def test_a_pool_is_chosen_when_enough_work_is_left(tmp_path, monkeypatch, seconds, items, here):
    monkeypatch.setattr(local, "monotonic", lambda: seconds * len(attempts(tmp_path)))
    monkeypatch.setattr(local, "cores", lambda: 2)
    monkeypatch.setattr(local, "_room_for_workers", lambda: 2)
    pids = [pid for _, pid in results_of(choose_executor(), tmp_path, *[0] * items)]
    assert [pid == os.getpid() for pid in pids] == [True] * here + [False] * (items - here)


def test_a_pool_is_no_larger_than_the_machine():
    assert 1 <= local._room_for_workers() <= os.cpu_count()


@pytest.mark.parametrize(
    "options", [{"jobs": 0}, {"jobs": "2"}, {"ray": ""}, {"ray": "local"}, {"ray": "local://"}, {"ray": True}]
)
def test_bad_options_are_refused_and_no_cluster_is_started(options):
    with pytest.raises(stepscope.StepscopeError, match=r"whole number|running cluster's address"):
        choose_executor(**options)


def test_the_environment_cannot_have_a_cluster_started_either(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    with pytest.raises(stepscope.StepscopeError, match="running cluster's address"):
        choose_executor(ray="auto")


def test_without_ray_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(stepscope.StepscopeError, match=r"stepscope\[ray\]"):
        choose_executor(ray="127.0.0.1:6379")
