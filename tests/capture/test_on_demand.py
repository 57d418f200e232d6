"""Captures that the job's own code starts and stops."""

import asyncio
import threading
import time

import pytest
import torch
from support import Diary, captures, loop, manifests, operators_of, report_of

from stepscope import Profiler, Window, mark


def test_start_now_and_stop_later(tmp_path):
    profiler = Profiler(tmp_path, None)
    loop(profiler, 8, actions={2: profiler.start_capture, 5: profiler.stop_capture})

    assert captures(tmp_path) == [("complete", [3, 4])]
    assert set(operators_of(tmp_path)) == {"work 3", "work 4", "work 5"}
    steps = report_of(tmp_path)["ranks"][0]["steps"]
    assert [step["step"] for step in steps if step["complete"]] == [3, 4]


@pytest.mark.heavy
def test_each_marked_call_is_captured_alone_under_its_own_name(tmp_path):
    artifacts = []
    with Profiler(tmp_path, None, on_trace_ready=artifacts.append) as profiler:

        @profiler.capture("roll/out")
        def rollout():
            return torch.ones(2).neg()

        @profiler.capture("awaited")
        async def awaited():
            await asyncio.sleep(0)
            torch.ones(2).cos()

        for _ in range(2):
            torch.ones(2).sin()
            assert rollout().sum() == -2
        asyncio.run(awaited())

    names = [artifact.files[0].name.partition(".")[0] for artifact in artifacts]
    assert names == ["step0_roll_out", "step0_roll_out~2", "step0_awaited"]
    assert [artifact.label for artifact in artifacts] == ["roll/out", "roll/out", "awaited"]
    calls = {name: row["calls"] for name, row in operators_of(tmp_path).items()}
    assert (calls["roll/out"], calls["aten::neg"], calls["aten::cos"]) == (2, 2, 1) and "aten::sin" not in calls


def test_inside_a_window_a_capture_is_a_mark_and_leaves_the_window_whole(tmp_path):
    profiler = Profiler(tmp_path, "1:4", backend=(backend := Diary()))
    actions = {
        1: profiler.capture("call")(lambda: None),
        2: lambda: (profiler.start_capture(), profiler.stop_capture()),
    }
    loop(profiler, 5, actions=actions)
    assert captures(tmp_path) == [("complete", [1, 2, 3])] and "call" in backend.labels


def test_a_capture_during_warm_up_does_not_cost_the_window(tmp_path):
    profiler = Profiler(tmp_path, Window(3, 4, warmup=3))
    loop(profiler, 5, actions={1: profiler.capture("call")(torch.ones(1).neg)})
    assert captures(tmp_path) == [("complete", []), ("complete", [3])]


def test_a_window_that_falls_inside_a_capture_says_that_it_was_skipped(tmp_path):
    profiler = Profiler(tmp_path, "2:5,6:7", backend=Diary())
    loop(profiler, 8, actions={0: profiler.start_capture, 3: profiler.stop_capture})
    assert captures(tmp_path) == [("complete", [1, 2]), ("skipped", []), ("complete", [6])]
    assert manifests(tmp_path)[0]["captures"][1]["reason"] == "a capture on demand was under way"


def test_a_window_without_a_stop_is_whole_wherever_it_is_stopped(tmp_path):
    loop(Profiler(tmp_path / "end", "2:", backend=Diary()), 4)
    profiler = Profiler(tmp_path / "told", "2:", backend=Diary())
    loop(profiler, 9, actions={4: profiler.stop_capture})
    assert captures(tmp_path / "end") == captures(tmp_path / "told") == [("complete", [2, 3])]


def test_a_stop_from_another_thread_takes_effect_at_the_next_step(tmp_path):
    profiler = Profiler(tmp_path, None)
    other = threading.Thread(target=profiler.stop_capture)
    loop(profiler, 5, actions={0: profiler.start_capture, 2: lambda: (other.start(), other.join())})
    assert captures(tmp_path) == [("complete", [1, 2])]


def test_nothing_starts_or_stops_inside_backward(tmp_path):
    profiler, began = Profiler(tmp_path, None), []

    def in_backward(action):
        loss = torch.ones(1, requires_grad=True).neg()
        loss.register_hook(lambda _: began.append(action()))
        return loss.backward

    actions = {0: in_backward(profiler.start_capture), 1: profiler.start_capture, 2: in_backward(profiler.stop_capture)}
    loop(profiler, 4, actions=actions)
    assert began == [False, None] and captures(tmp_path) == [("complete", [2])]


def test_a_capture_on_another_thread_costs_no_step_and_hides_no_window(tmp_path):
    class Slow(Diary):
        def start(self):
            super().start()
            begun.set()
            time.sleep(0.2)

    profiler = Profiler(tmp_path, "2:3,6:7", backend=(backend := Slow()))
    begun, release = threading.Event(), threading.Event()
    other = threading.Thread(target=profiler.capture("rollout")(release.wait))
    loop(profiler, 8, actions={0: lambda: (other.start(), begun.wait()), 3: lambda: (release.set(), other.join())})

    assert captures(tmp_path) == [("complete", []), ("skipped", []), ("complete", [6])]
    assert backend.labels == ["ProfilerStep#6", "work 6"]


def test_a_thread_that_ends_takes_only_its_own_capture_with_it(tmp_path):
    profiler = Profiler(tmp_path, "4:5")
    other = threading.Thread(target=profiler.start_capture)
    loop(profiler, 6, actions={0: lambda: (other.start(), other.join())})
    assert captures(tmp_path) == [("cut_short", []), ("complete", [4])]


def test_a_capture_that_the_loop_could_not_end_is_not_begun(tmp_path, caplog):
    profiler = Profiler(tmp_path, "4:5", backend=Diary())
    other = threading.Thread(target=profiler.start_capture)
    loop(profiler, 6, actions={1: lambda: (other.start(), other.join())})
    assert captures(tmp_path) == [("complete", [4])] and "only the thread that calls step()" in caplog.text


def test_a_backend_that_is_asked_at_every_step_and_cannot_work_does_not_fill_the_manifest(tmp_path):
    profiler = Profiler(tmp_path, None, backend="nsight")
    loop(profiler, 50, actions=dict.fromkeys(range(50), profiler.capture("call")(lambda: None)))
    assert [capture["repeats"] for capture in manifests(tmp_path)[0]["captures"]] == [0] * 9 + [40]


@pytest.mark.heavy
def test_a_generator_is_captured_whole_and_marked_item_by_item(tmp_path):
    with Profiler(tmp_path, None) as profiler:

        @profiler.capture("whole")
        @mark("item")
        def echo():
            try:
                yield (yield torch.ones(1).neg())
            except KeyError:
                return "caught"

        @profiler.capture("whole async")
        @mark("async item")
        async def stream():
            for _ in range(2):
                yield torch.ones(1).cos()

        async def drain():
            return [each async for each in stream()]

        items = echo()
        assert (next(items), items.send("sent")) == (-1, "sent")
        with pytest.raises(StopIteration, match="caught"):
            items.throw(KeyError())
        assert len(asyncio.run(drain())) == 2

    calls = {name: row["calls"] for name, row in operators_of(tmp_path).items()}
    names = ("whole", "item", "aten::neg", "whole async", "async item", "aten::cos")
    assert [calls[name] for name in names] == [1, 3, 1, 1, 3, 2]


def test_a_stop_from_another_thread_waits_for_the_end_of_the_step(tmp_path):
    def stop_from_elsewhere():
        threading.Thread(target=profiler.stop_capture).start()
        time.sleep(0.15)
        with mark("still recorded"):
            pass

    profiler = Profiler(tmp_path, "1:", backend=Diary())
    loop(profiler, 4, actions={2: stop_from_elsewhere})
    assert captures(tmp_path) == [("complete", [1, 2])]
