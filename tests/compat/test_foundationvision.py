import re
import time

import pytest
import torch
from support.compat import events, names, reported, steps_in, work

from stepscope.compat.foundationvision import torch_profiler

pytestmark = pytest.mark.heavy


@pytest.fixture(autouse=True)
def switched_off_afterwards():
    yield
    torch_profiler.setup(enabled=False)


def train(count):
    for _ in range(count):
        with torch_profiler.mark("forward pass"):
            work()
        torch_profiler.step()


def test_cycles_and_reruns_within_one_second_never_overwrite(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1_800_000_000.0)
    for count in (18, 9):
        torch_profiler.setup(output_folder=str(tmp_path), file_prefix="var_", wait_steps=1)
        train(count)
    torch_profiler.setup(enabled=False)

    files = sorted(tmp_path.glob("*.json.gz"))
    assert [steps_in(path) for path in files] == [[4, 5, 6, 7, 8], [13, 14, 15, 16, 17], [4, 5, 6, 7, 8]]
    assert all(re.fullmatch(r"var_world_size-1-rank0-\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d\.json\.gz", f.name) for f in files)
    assert names(files[0]).count("forward pass") == 5 and "[memory]" not in names(files[0])
    assert any(event.get("cat") == "python_function" for event in events(files[0]))
    assert any("Input Dims" in event.get("args", {}) for event in events(files[0]))
    assert reported(tmp_path, attempt=1) == {0: [4, 5, 6, 7, 8, 13, 14, 15, 16, 17]}


def test_the_defaults_wait_thirty_steps_and_write_here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch_profiler.setup()
    train(39)
    torch_profiler.setup(enabled=False)
    assert [steps_in(path) for path in tmp_path.glob("world_size-1-rank0-*")] == [[33, 34, 35, 36, 37]]


def test_marks_and_steps_work_before_setup_and_when_off(tmp_path):
    train(2)
    torch_profiler.setup(enabled=False, output_folder=tmp_path / "out")
    train(2)
    assert not (tmp_path / "out").exists()


def test_switching_off_stops_the_earlier_profiler(tmp_path):
    torch_profiler.setup(output_folder=tmp_path / "out", wait_steps=0)
    assert (tmp_path / "out").is_dir()
    train(4)
    assert torch.autograd._profiler_enabled()
    torch_profiler.setup(enabled=False)
    train(20)
    assert not torch.autograd._profiler_enabled()
    assert reported(tmp_path) == {0: [3]}
