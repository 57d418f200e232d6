import enum
import itertools
import json
import re

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import Diary, captures, loop, manifests

from stepscope import AscendBackend, MemoryBackend, PaddleBackend, Profiler, StepscopeError, TorchBackend, Window
from stepscope._numbers import parse_ranks
from stepscope.capture.ranks import Identity, identity_from
from stepscope.capture.schedule import make_schedule


@pytest.mark.parametrize(
    ("schedule", "text"),
    [
        ("10:13", "10:13"),
        (" 20:22 , 1:2", "1:2,20:22"),
        ((10, 13), "10:13"),
        ([10, 13], "10:13"),
        (Window(0, 1), "0:1"),
        ([(5, 6), "1:3", Window(3, 5)], "1:3,3:5,5:6"),
        ("7:", "7:"),
        ((7, None), "7:"),
        ("1:3/10x4,5:6/10", "1:3/10x4,5:6/10"),
        ([{"start": 1, "stop": 3, "every": 9}, {"steps": "4:5", "backend": "memory"}], "1:3/9,4:5"),
        (None, "none"),
    ],
)
def test_ways_to_write_a_schedule(schedule, text):
    assert make_schedule(schedule, Diary(), 1).describe() == text


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Profiler("x", "10-13"), "write START:STOP"),
        (lambda: Profiler("x", 10), "write START:STOP"),
        (lambda: Profiler("x", []), "write START:STOP"),
        (lambda: Profiler("x", "5:5"), "5:6 records step 5"),
        (lambda: Profiler("x", "1:5,4:6"), "1:5 and 4:6 overlap"),
        (lambda: Profiler("x", (1.5, 3)), "whole number"),
        (lambda: Profiler("x", ranks=[-1]), "whole number"),
        (lambda: Profiler("x", ranks="3-1"), "0,3 or 0-7"),
        (lambda: Profiler("x", ranks=[]), "enabled=False"),
        (lambda: Profiler("x", enabled="false"), "True or False"),
        (lambda: Profiler("x", first_step=-1), "first_step"),
        (lambda: Profiler(None), "must be a path"),
        (lambda: Window(1, 2, backend=TorchBackend), r"TorchBackend\(\)"),
        (lambda: Window(1, 2, backend="troch"), "did you mean torch"),
        (lambda: Window(1, 2, backend={"type": "torch", "stack": True}), "did you mean stacks"),
        (lambda: Window(1, 2, backend={"all_threads": True}), "needs its backend named: torch"),
        (lambda: Window(1, 5, every=3), "every must be from 4"),
        (lambda: Window(1, every=3), "give it a stop"),
        (lambda: Window(1, 2, repeat=2), "needs every"),
        (lambda: Window(1, 2, every=2, repeat=0), "leave repeat out"),
        (lambda: Profiler("x", "5:,90:91"), "overlap at step 90"),
        (lambda: Profiler("x", "0:1/1009,1:2/1013"), "overlap at step 255277"),
        (lambda: Profiler("x", 613), "YAML makes that of 10:13"),
        (lambda: Profiler("x", {"start": 1, "end": 2}), "no option 'end'"),
        (lambda: Profiler("x", {"start": 1}), "needs start and stop"),
        (lambda: Profiler("x", memory_budget=500), "such as 500MB"),
        (lambda: Profiler("x", on_trace_ready="f"), "must be a function"),
        (lambda: TorchBackend(memory=True, all_threads=True), "its own window"),
        (lambda: TorchBackend(host=False, device=False), "nothing to record"),
        (lambda: MemoryBackend(max_entries=0), "from 1"),
        (lambda: AscendBackend(level="level0", metrics="Memory"), "use level1 or level2"),
        (lambda: AscendBackend(level=1), "level_none, level0"),
        (lambda: AscendBackend(export=["text", "csv"]), "text, db"),
        (lambda: PaddleBackend(export=[]), "json, pb"),
        (lambda: TorchBackend(stacks="no"), "True or False"),
    ],
)
def test_bad_arguments_are_refused_at_once_with_the_fix(build, message):
    with pytest.raises(StepscopeError, match=message):
        build()


@st.composite
def windows(draw):
    start, length = draw(st.integers(0, 14)), draw(st.integers(1, 3))
    options = {"warmup": draw(st.none() | st.integers(0, 3))}
    kind = draw(st.sampled_from(["once"] * 4 + ["for ever", "some times", "some times", "until stopped"]))
    if kind in ("for ever", "some times"):
        options |= {
            "every": length + draw(st.integers(0, 9)),
            "repeat": None if kind == "for ever" else draw(st.integers(1, 3)),
        }
    return Window(start, None if kind == "until stopped" else start + length, **options)


def plain_spans(window, horizon):
    """The steps of each capture, by counting."""
    if window.stop is None:
        return [list(range(window.start, horizon))]
    turns = 1 if window.every is None else window.repeat or horizon
    spans = [range(window.start + n * (window.every or 0), window.stop + n * (window.every or 0)) for n in range(turns)]
    return [[step for step in span if step < horizon] for span in spans]


def collide(chosen):
    steps = [step for window in chosen for span in plain_spans(window, 400) for step in span]
    return len(steps) > len(set(steps))


@settings(max_examples=300)
@given(st.lists(windows(), min_size=2, max_size=3))
def test_schedules_are_refused_exactly_when_two_windows_share_a_step(chosen):
    if collide(chosen):
        with pytest.raises(StepscopeError, match="overlap"):
            Profiler("x", chosen)
    else:
        Profiler("x", chosen)


@settings(max_examples=120)
@given(st.lists(windows(), min_size=1, max_size=3), st.integers(0, 8), st.integers(0, 30), st.booleans())
@pytest.mark.heavy
def test_exactly_the_steps_asked_for_are_recorded(tmp_path_factory, chosen, first, count, one_backend):
    assume(not collide(chosen))
    folder, common = tmp_path_factory.mktemp("run"), Diary()
    backends = [common if one_backend else Diary() for _ in chosen]
    schedule = [Window(**vars(window) | {"backend": backend}) for window, backend in zip(chosen, backends, strict=True)]

    loop(Profiler(folder, schedule, first_step=first), count, first)

    spans = [
        [step for step in span if step >= first] for window in chosen for span in plain_spans(window, first + count)
    ]
    saved = [capture for capture in manifests(folder)[0]["captures"] if capture["steps"]]
    assert [capture["steps"] for capture in saved] == sorted(filter(None, spans))
    for capture in saved:
        labels = json.loads(next(folder.glob(f"*/{capture['files'][0]}")).read_text())
        assert [text for text in labels if text.startswith("work")] == [f"work {n}" for n in capture["steps"]]
    for backend in backends:
        assert re.fullmatch("(prepare (start stop|cancel) )*", "".join(f"{call} " for call in backend.calls))
    assert manifests(folder)[0]["steps_seen"] == count


State = enum.Enum("State", "CLOSED READY RECORD RECORD_AND_RETURN")


@settings(max_examples=60)
@given(st.lists(st.sampled_from(State), max_size=12))
@pytest.mark.heavy
def test_any_function_of_the_step_is_followed(tmp_path_factory, states):
    folder, wanted = tmp_path_factory.mktemp("run"), []
    for step, (before, state) in enumerate(itertools.pairwise([State.CLOSED, *states])):
        if state in (State.RECORD, State.RECORD_AND_RETURN):
            wanted += [] if before == State.RECORD else [[]]
            wanted[-1].append(step)

    loop(Profiler(folder, [*states, State.CLOSED].__getitem__, backend=Diary()), len(states))

    assert [steps for status, steps in captures(folder) if status != "skipped"] == wanted


@pytest.mark.parametrize(("ranks", "wanted"), [("all", None), (3, {3}), ("0, 2-4", {0, 2, 3, 4}), (range(2), {0, 1})])
def test_ways_to_choose_ranks(ranks, wanted):
    assert parse_ranks(ranks) == wanted


SLURM = {"SLURM_PROCID": "1", "SLURM_NTASKS": "2"}


@pytest.mark.parametrize(
    ("environment", "identity"),
    [
        ({}, None),
        ({"RANK": "-1", "WORLD_SIZE": "1"}, None),
        (SLURM, Identity(1, 2)),
        (SLURM | {"SLURM_STEP_NUM_TASKS": "8"}, Identity(1, 8)),
        (SLURM | {"RANK": "11", "WORLD_SIZE": "16"}, Identity(11, 16)),
        (SLURM | {"OMPI_COMM_WORLD_RANK": "5", "OMPI_COMM_WORLD_SIZE": "8"}, Identity(5, 8)),
        ({"PMI_RANK": "3", "PMI_SIZE": "4"}, Identity(3, 4)),
    ],
)
def test_the_innermost_launcher_gives_the_rank(environment, identity):
    assert identity_from(environment) == identity
