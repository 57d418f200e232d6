"""Memory snapshots, with torch's own Python functions over a double of the native allocator."""
# ruff: noqa: F811

import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import captures, loop, manifests, report_of
from support.allocator_double import device  # noqa: F401

from stepscope import MemoryBackend, Profiler, Window
from stepscope.capture.backends import memory

pytestmark = pytest.mark.heavy

HUGE = 1 << 50


def allocating(device, count):
    return {step: lambda step=step: device.allocate(step) for step in range(count)}


def sizes(folder, pattern):
    return [entry["size"] for entry in pickle.loads(next(folder.glob(f"*/{pattern}")).read_bytes())["device_traces"][0]]


def test_a_snapshot_holds_exactly_its_windows_steps(tmp_path, device):
    seen = []
    actions = allocating(device, 7) | {6: lambda: seen.append(device.history)}
    loop(Profiler(tmp_path, "1:2,3:5,6:7", backend=MemoryBackend(max_entries=50)), 7, actions=actions)
    assert (sizes(tmp_path, "step1.memory.pickle"), sizes(tmp_path, "step3.memory.pickle")) == ([1], [3, 4])
    assert (seen, device.history) == ([{"stacks": "python", "max_entries": 50}], None)


@pytest.mark.parametrize("when", [0, 2])
@pytest.mark.parametrize("keep_history", [False, True])
def test_history_that_the_job_switched_on_stays_on_as_the_job_set_it(tmp_path, device, when, keep_history):
    actions = {when: lambda: device.switch(max_entries=7)}
    loop(Profiler(tmp_path, "2:4", backend=MemoryBackend(keep_history=keep_history)), 5, actions=actions)
    assert device.history["max_entries"] == 7 and captures(tmp_path) == [("complete", [2, 3])]


def test_running_out_of_memory_leaves_a_dump_and_the_jobs_own_error(tmp_path, device):
    def on_autograds_thread():
        with ThreadPoolExecutor() as pool:
            pool.submit(device.allocate, HUGE).result()

    artifacts, windows = (
        [],
        [Window(50, 51, backend=MemoryBackend(keep_history=True)), Window(60, 61, backend="memory")],
    )
    with pytest.raises(MemoryError):
        loop(
            Profiler(tmp_path, windows, on_trace_ready=artifacts.append),
            9,
            actions=allocating(device, 2) | {2: on_autograds_thread},
        )

    assert sizes(tmp_path, "step2_out-of-memory.memory.pickle") == [0, 1, HUGE]
    assert [artifact.label for artifact in artifacts] == ["out-of-memory"] and device.history is None


def test_dumps_are_limited_and_end_with_the_profiler(tmp_path, device):
    def overflow():
        with pytest.raises(MemoryError):
            device.allocate(HUGE)

    for name in ("first", "second"):
        loop(Profiler(tmp_path / name, None, backend="memory"), 15, actions=dict.fromkeys(range(15), overflow))
    overflow()
    assert [len(manifests(tmp_path / name)[0]["captures"]) for name in ("first", "second")] == [memory.MOST_DUMPS] * 2
    assert len(device.observers) == 1


def test_the_device_is_left_alone_until_the_job_has_initialised_it(tmp_path, device):
    device.initialised, seen = False, []

    def look():
        seen.append((len(device.observers), device.history is not None))
        device.initialised = True

    loop(Profiler(tmp_path, None, backend=MemoryBackend(keep_history=True)), 3, actions={1: look, 2: look})
    assert seen == [(0, False), (1, True)]


def test_snapshots_and_dumps_reach_the_report(tmp_path, device, monkeypatch):
    block = {"size": 900, "state": "active_allocated"}
    segments = [{"address": 4096, "total_size": 1000, "blocks": [block, {"size": 100, "state": "inactive"}]}]
    monkeypatch.setattr(device, "segments", segments)
    with pytest.raises(MemoryError):
        loop(
            Profiler(tmp_path, "1:4", backend="memory"),
            6,
            actions=allocating(device, 5) | {5: lambda: device.allocate(HUGE)},
        )

    report = report_of(tmp_path)
    window, dump = report["ranks"][0]["memory"]
    assert [(each["step"], each["growth_bytes"]) for each in window["steps"]] == [(1, 1), (2, 2), (3, 3)]
    assert (dump["out_of_memory"]["cause"], dump["out_of_memory"]["requested_bytes"]) == ("size", HUGE)
    assert (dump["peak_bytes"], dump["allocated_bytes"], report["warnings"], report["step_time"]) == (
        None,
        900,
        [],
        None,
    )
