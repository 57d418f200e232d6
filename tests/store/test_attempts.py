"""Each process is written as (rank, second at which it began training, second at which its command began)."""

from pathlib import Path

import pytest

from stepscope.runfolder.attempts import Process, group_attempts, main_attempt
from stepscope.runfolder.manifest import CaptureRecord, Manifest


def process(rank, started, launched=None, steps=(1,), source="optimizer"):
    options = {} if launched is None else {"run_id": f"run{launched}", "launched_ns": launched * 10**9}
    captures = [CaptureRecord("torch", 1, steps=list(steps), files=["trace"])]
    manifest = Manifest(
        rank, 2, "host", 1, started * 10**9, options=options | {"steps_from": source}, captures=captures
    )
    return Process(Path(f"{rank}-{started}"), manifest)


@pytest.mark.parametrize(
    "attempts",
    [
        pytest.param([[(0, 1), (1, 2)], [(0, 51), (1, 50)]], id="a rerun"),
        pytest.param([[(0, 1)], [(0, 51), (1, 50)]], id="the first lacked a rank"),
        pytest.param([[(0, 1), (1, 2)], [(0, 50)]], id="the second lacks a rank"),
        pytest.param([[(0, 5, 1)], [(1, 55, 50)]], id="each lacks the other's rank"),
        pytest.param([[(0, 5, 1), (1, 6, 2)]], id="a command for each rank"),
    ],
)
def test_attempts_are_told_apart(attempts):
    wanted = [[process(*fields) for fields in attempt] for attempt in attempts]
    assert group_attempts(each for attempt in wanted for each in attempt) == wanted


def test_a_helper_does_not_hide_the_training_but_a_rerun_does():
    training, helper = [process(0, 5, 1)], [process(0, 9, 1, source="batches")]
    assert main_attempt([training, helper]) == 1
    assert main_attempt([training, helper, [process(0, 55, 50, steps=())]]) == 3
