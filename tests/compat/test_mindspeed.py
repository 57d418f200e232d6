import json
import os
import re
import sys
import time
from types import SimpleNamespace

import pytest
from support import DOUBLES, JOBS, execute, manifests
from support.compat import names, reported, steps_in, work

from stepscope.compat import _shared
from stepscope.compat.mindspeed import Profiler

pytestmark = pytest.mark.heavy

OFFLINE = [sys.executable, "-m", "stepscope.compat.mindspeed"]


def config(folder, *, enable=True, profile_type="static", ranks=(0,), **static):
    static = SimpleNamespace(**{"save_path": str(folder)} | static)
    return SimpleNamespace(enable=enable, profile_type=profile_type, ranks=list(ranks), static_param=static)


def train(profiler, count):
    profiler.start()
    for _ in range(count):
        work()
        profiler.step()
    profiler.stop()
    profiler.stop()


def test_the_window_is_recorded_once_in_tensorboards_layout(tmp_path):
    options = {"with_cpu": True, "with_stack": True, "with_memory": True, "record_shapes": True}
    train(Profiler(config(tmp_path, start_step=0, end_step=2, **options)), 6)
    (path,) = tmp_path.rglob("*.pt.trace.json*")
    assert path.parent == tmp_path and re.fullmatch(rf".+_{os.getpid()}\.\d+\.pt\.trace\.json", path.name)
    assert steps_in(path) == [0, 1] and "[memory]" in names(path)
    assert reported(tmp_path) == {0: [0, 1]}


def test_without_a_device_the_defaults_record_the_host_and_say_what_is_ignored(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(_shared, "_said", set())
    monkeypatch.chdir(tmp_path)
    train(Profiler({"enable": True}), 12)
    assert reported(tmp_path / "profiling") == {0: [10]}
    assert "although with_cpu is off" in caplog.text and "no NPU, so level, aic_metrics_type" in caplog.text


@pytest.mark.parametrize(
    "bad", [{"level": "level3"}, {"aic_metrics_type": "Memory"}, {"profile_type": "other"}, {"end_step": 10}]
)
def test_a_bad_value_is_refused_only_when_it_is_on(tmp_path, bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        Profiler(config(tmp_path, **bad))
    train(Profiler(config(tmp_path, enable=False, **bad)), 12)
    train(Profiler(SimpleNamespace(enable=False)), 1)
    train(Profiler(config(tmp_path, ranks=[1])), 12)
    assert not list(tmp_path.iterdir())


def test_the_dynamic_type_records_on_request(tmp_path):
    profiler = Profiler(config(tmp_path, profile_type="dynamic", start_step=0, end_step=2))
    profiler.start()
    for _ in range(5):
        profiler.step()
    assert not list(tmp_path.rglob("*.pt.trace.json"))
    (tmp_path / "trigger").touch()
    deadline = time.monotonic() + 60
    while not list(tmp_path.glob("*.pt.trace.json")) and time.monotonic() < deadline:
        time.sleep(0.01)
        work()
        profiler.step()
    profiler.stop()
    first, second = reported(tmp_path)[0]
    assert 5 < first == second - 1


def test_the_offline_command_needs_no_npu(tmp_path):
    train(Profiler(config(tmp_path / "in", start_step=1, end_step=2)), 3)
    flags = ["--profiler-path", "in", "--max-process-number", "1", "--export-type", "text", "--export-type", "db"]
    done = execute(*OFFLINE, *flags, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert {"tables.db", "report.json"} <= {path.name for path in tmp_path.glob("stepscope-analysis/in/*")}
    for flags, said in (([], "--profiler-path"), (["--profiler-path", "none"], "no such folder")):
        done = execute(*OFFLINE, *flags, cwd=tmp_path)
        assert done.returncode == 2 and said in done.stderr


def test_mindspeed_and_verl_reach_torch_npu(tmp_path):
    paths = os.pathsep.join([str(DOUBLES), *sys.path])
    done = execute(sys.executable, JOBS / "compat_npu.py", tmp_path, env={"PYTHONPATH": paths})
    assert done.returncode == 0, done.stderr

    def recorded(name, *keys):
        (record,) = manifests(tmp_path / name)[0]["captures"]
        assert re.fullmatch(r"\.\./(train/)?[^/]+_\d+_\d{17}_ascend_pt", *record["files"]), json.dumps(record)
        return [record["steps"], *(record["options"][key] for key in keys)]

    assert recorded("level2", "level", "metrics", "host") == [[1], "level2", "ArithmeticUtilization", False]
    assert recorded("level0", "level", "metrics") == [[1], "level0", None]
    assert recorded("verl", "level", "export", "modules", "mstx") == [[7], "level1", ["db"], True, True]
    assert len(list(tmp_path.glob("verl/train/*_ascend_pt/profiler_info*.json"))) == 1
