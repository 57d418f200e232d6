import json
import logging
import re
import threading
import time

import pytest
import support
import torch
from support import kernel, launch, manifests, op, write
from support.allocator_double import device  # noqa: F401
from support.compat import names, reported, steps_in, work

from stepscope.compat import _child
from stepscope.compat.xformers import MemSnapshotsProfiler, PyTorchProfiler, profile, step

pytestmark = pytest.mark.heavy


def train(profiler, count, action=work):
    with profiler:
        for _ in range(count):
            action()
            step()
    return profiler


def diarist(diary, name="own"):
    class Stage:
        def __init__(self, main_profiler):
            self.main = main_profiler

        def __enter__(self):
            diary.append((name, "enter", self.main.done_steps))

        def step(self):
            diary.append((name, "step", self.main.done_steps))

        def __exit__(self, kind, error, traceback):
            diary.append((name, "exit", self.main.done_steps))
            self.main.summary.append((name, self.main._create_output_filename("own.txt").name))

    return Stage


def test_the_default_schedule_runs_without_cuda_and_logs_real_figures(tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        profiler = train(profile(tmp_path), 9, lambda: (work(64), time.sleep(0.02)))

    (path,) = tmp_path.glob("profile_CPU_CUDA_000007/*.pt.trace.json.gz")
    assert steps_in(path) == [6] and "[memory]" in names(path)
    assert len(list(path.parent.glob("kernels_rank0_*.csv"))) == 1
    assert reported(tmp_path) == {0: [6]}
    lines = dict(profiler.summary)
    assert float(lines["Step time (ms)"]) >= 20
    assert float(lines["TFlop/step"]) == pytest.approx(2 * 64**3 / 1e12, rel=1e-3)
    assert float(lines["TFlops"]) == pytest.approx(2 * 64**3 / 1e9 / float(lines["Step time (ms)"]), rel=2e-3)
    assert lines["HFU"].startswith("unknown") and lines["MFU"].startswith("unknown")
    assert "not running under nsys" in lines["NsightProfiler"] and "need a CUDA" in lines["MemTrace"]
    assert "the device alone" in lines["PyTorchProfiler_CUDAOnly"]
    assert caplog.text.count(profiler.format_summary()) == 1


def test_hfu_and_mfu_on_a_known_device(tmp_path):
    product = {"Input Dims": [[8192, 8192]] * 2, "Input type": ["c10::BFloat16"] * 2}
    events = [
        support.step(0, 0, 2000),
        op("aten::mm", 1, 10, args=product),
        launch(1, 2),
        kernel("gemm, 1", 5, 1900, 1),
    ]
    path = write(tmp_path / "a.json", events, deviceProperties=[{"id": 0, "name": "NVIDIA H100 80GB HBM3"}])
    lines = json.loads(_child.output_of("stepscope.batch.adapters.figures", path, tmp_path / "k.csv"))
    # 2 * 8192^3 FLOPs in 2 ms, of 989.4 TFLOP/s.
    assert lines == {"Step time (ms)": "2", "TFlop/step": "1.1", "TFlops": "549.8", "HFU": "0.5556", "MFU": "0.5556"}
    assert (tmp_path / "k.csv").read_text() == '"gemm, 1",1900.0\n'


def test_training_goes_on_during_the_analysis(tmp_path, monkeypatch):
    released, threads = threading.Event(), []

    def slow(*arguments):
        threads.append(threading.current_thread())
        return '{"waited": true}' if released.wait(60) else "{}"

    monkeypatch.setattr(_child, "output_of", slow)
    with profile(tmp_path, schedule=[(PyTorchProfiler, 0, 1), (PyTorchProfiler, 1, 2)]) as profiler:
        for _ in range(5):
            profiler.step()
        released.set()
    assert profiler.summary == [("waited", True)] * 2 and threading.current_thread() not in threads


def test_own_stages_run_in_any_order_with_xformers_calls(tmp_path):
    diary = []
    schedule = [(diarist(diary, "a"), 0, 1), (diarist(diary, "c"), 4, 9), (diarist(diary, "b"), 1, 3)]
    profiler = train(profile(tmp_path, torch.nn.Identity(), schedule), 5)
    assert [f"{name} {call} {number}" for name, call, number in diary] == [
        *("a enter 0", "a step 1", "a exit 1"),
        *("b enter 1", "b step 2", "b step 3", "b exit 3"),
        *("c enter 4", "c step 5", "c exit 5"),
    ]
    assert profiler.format_summary() == "summary:\n  a: 000001_own.txt\n  b: 000003_own.txt\n  c: 000005_own.txt"


def test_a_subclass_of_a_stage_records_with_its_own_activities(tmp_path):
    class HostOnly(PyTorchProfiler):
        ACTIVITIES = (torch.profiler.ProfilerActivity.CPU,)

        def step(self):
            super().step()
            self.main_profiler.summary.append(("stepped", 1))

    profiler = train(profile(tmp_path, schedule=[(HostOnly, 1, 3)]), 3)
    assert [steps_in(path) for path in tmp_path.glob("profile_CPU_000003/*.gz")] == [[1, 2]]
    assert [title for title, _ in profiler.summary][:3] == ["stepped", "stepped", "Step time (ms)"]


@pytest.mark.parametrize("spans", [[(0, 2), (1, 3)], [(2, 2)], [(-1, 2)], [(1, None)], [(1,)]])
def test_a_bad_schedule_is_refused(tmp_path, spans):
    with pytest.raises(ValueError, match=r"overlap|no step|whole number|must be \(class"):
        profile(tmp_path, schedule=[(PyTorchProfiler, *span) for span in spans])


def test_an_empty_schedule_warns(tmp_path, caplog):
    assert train(profile(tmp_path, schedule=[]), 2).format_summary() == ""
    assert "schedule is empty" in caplog.text
    step()


def test_one_is_active_at_a_time_and_a_failed_stage_blocks_nothing(tmp_path):
    class Broken(PyTorchProfiler):
        def __enter__(self):
            raise RuntimeError("planted")

    diary = []
    with profile(tmp_path / "a", schedule=[(Broken, 0, 2)]):
        assert not torch.autograd._profiler_enabled()
        with pytest.raises(ValueError, match="one xFormers profiler"):
            profile(tmp_path / "b").start()
    assert manifests(tmp_path / "a")[0]["captures"][0]["reason"] == "RuntimeError: planted"
    train(profile(tmp_path / "c", schedule=[(diarist(diary), 0, 1)]), 1)
    assert len(diary) == 3


def test_an_old_trigger_is_ignored_and_a_new_one_replays_even_before_the_schedule_ends(tmp_path, caplog):
    diary = []
    (tmp_path / "trigger").touch()
    schedule = [(diarist(diary, "a"), 0, 1), (diarist(diary, "b"), 2, 3)]
    with caplog.at_level(logging.INFO), profile(tmp_path, schedule=schedule) as profiler:
        for _ in range(80):
            time.sleep(0.01)
            profiler.step()
        assert len(diary) == 6
        (tmp_path / "trigger").touch()
        deadline = time.monotonic() + 60
        while len(diary) < 12 and time.monotonic() < deadline:
            time.sleep(0.01)
            profiler.step()
    first = diary[6][2]
    assert diary[6:] == [(name, call, first + number) for name, call, number in diary[:6]]
    assert profiler.summary == [("a", f"{first + 1:06}_own.txt"), ("b", f"{first + 3:06}_own.txt")]
    assert caplog.text.count("xFormers profiler done") == 2

    diary.clear()
    with profile(tmp_path, schedule=[(diarist(diary), 0, 500)]) as profiler:
        profiler.step()
        (tmp_path / "trigger").touch()
        while not list(tmp_path.glob(".triggers/*/*/plan.json"))[1:] and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(0.3)
        for _ in range(1010):
            profiler.step()
    assert [number for _, call, number in diary if call == "enter"] == [0, 501]


def snapshot_stage(tmp_path, action):
    profiler = train(profile(tmp_path, schedule=[(MemSnapshotsProfiler, 0, 2)]), 2, action)
    return dict(profiler.summary)["MemTrace"]


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_the_memory_page_is_offline_and_escaped_and_the_jobs_history_stays_on(tmp_path, device):  # noqa: F811
    def allocate():
        frames = [{"filename": "/job/<script>.py", "line": 7, "name": "a&b"}]
        number = len(device.events) + 1
        device.events.append(
            {"action": "alloc", "addr": number << 30, "size": 1 << 20, "stream": 0, "frames": frames, "time_us": number}
        )

    assert snapshot_stage(tmp_path / "none", work) == "(no allocation recorded)"
    assert device.history is None
    device.switch(max_entries=7)
    assert snapshot_stage(tmp_path, allocate) == str(tmp_path / "000002_memory_trace_plot.html")
    assert device.history["max_entries"] == 7

    page = (tmp_path / "000002_memory_trace_plot.html").read_text()
    assert "Memory over time" in page and "a&b" in page and "\\u003cscript>.py" in page
    assert not re.search(r"<script>\.py|https:| src=|url\((?!#)", page)
