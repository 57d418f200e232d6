"""Capture on a real device: `pytest -m gpu`."""

import pickle
import shutil
import sqlite3
import sys
import time

import pytest
import torch
from support import STEPSCOPE, captures, cli, execute, kinds, loop, manifests, nsys_path, operators_of, report_of, sql

import stepscope
from stepscope import MemoryBackend, Profiler, TorchBackend, Window

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA or ROCm device")]

JOB = """
import sys, time, torch
class Slow(list):
    def __getitem__(self, index):
        time.sleep(0.05)
        return torch.full((256, 1024), index / 10)
torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4))).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for batch in torch.utils.data.DataLoader(Slow(range(15)), num_workers=int(sys.argv[1])):
    optimizer.zero_grad()
    loss = model(batch.cuda()).square().mean()
    loss.backward()
    optimizer.step()
    print(loss.item())
"""


@pytest.mark.parametrize("workers", [0, 1])
def test_an_unmodified_gpu_job_is_explained_and_unchanged(tmp_path, workers):
    (tmp_path / "job.py").write_text(JOB)
    without = execute(sys.executable, tmp_path / "job.py", workers)
    profiled = cli("run", "-o", tmp_path / "run", "--warmup", "8", tmp_path / "job.py", workers)

    assert (profiled.returncode, profiled.stdout) == (0, without.stdout)
    report = report_of(tmp_path / "run")
    (rank,) = report["ranks"]
    assert rank["device"] == manifests(tmp_path / "run")[0]["device"] == torch.cuda.get_device_name()
    assert [step["step"] for step in rank["steps"] if step["device_work_ms"]] == [10, 11, 12]
    assert kinds(report, "findings") == ["input_bound"]


def test_kernels_belong_to_their_operators_and_to_backward(tmp_path):
    weight = torch.ones(2048, 2048, device="cuda", requires_grad=True)
    with stepscope.Profiler(tmp_path, "2:4") as profiler:
        for _ in range(5):
            loss = (weight @ weight).sum()
            with stepscope.mark("backward"):
                loss.backward()
            torch.cuda.synchronize()
            time.sleep(0.001)
            profiler.step()

    rows = operators_of(tmp_path)
    assert rows["aten::mm"]["calls"] == 6
    assert rows["backward"]["device_total_ms"] > rows["aten::mm"]["device_self_ms"] / 2 > 0
    assert report_of(tmp_path)["warnings"] == []


def multiplying(count):
    matrix = torch.ones(2048, 2048, device="cuda")
    return dict.fromkeys(range(count), lambda: matrix @ matrix)


def test_the_device_alone_has_kernels_steps_and_marks_and_no_operators(tmp_path):
    loop(Profiler(tmp_path, "2:4", backend=TorchBackend(host=False, synchronize=True)), 5, actions=multiplying(5))
    assert set(operators_of(tmp_path)) >= {"work 2", "work 3"}
    assert sql(tmp_path, "SELECT name FROM host_events WHERE kind = 'operator'") == []
    assert [step["step"] for step in report_of(tmp_path)["ranks"][0]["steps"] if step["device_work_ms"]] == [2, 3]


def test_the_host_alone_has_no_kernels_and_says_so(tmp_path):
    loop(Profiler(tmp_path, "2:4", backend=TorchBackend(device=False)), 5, actions=multiplying(5))
    assert sql(tmp_path, "SELECT name FROM device_events") == []
    assert "no_device_events" in kinds(report_of(tmp_path))


def test_synchronised_edges_keep_earlier_kernels_out(tmp_path):
    matrix = torch.ones(8192, 8192, device="cuda")
    actions = {1: lambda: [matrix @ matrix for _ in range(20)], 2: matrix.neg}
    loop(Profiler(tmp_path, "2:3", backend=TorchBackend(synchronize=True)), 3, actions=actions)
    assert sql(tmp_path, "SELECT count(*) FROM device_events WHERE kind = 'kernel'") == [(1,)]


def test_windows_of_every_torch_kind_follow_each_other(tmp_path):
    options = [{"memory": True}, {"stacks": True}, {"all_threads": True}, {"host": False}, {}]
    windows = [Window(n + 1, n + 2, backend=TorchBackend(**each)) for n, each in enumerate(options)]
    loop(Profiler(tmp_path, windows), 6, actions=multiplying(6))
    assert captures(tmp_path) == [("complete", [step]) for step in range(1, 6)]
    assert all(count > 0 for (count,) in sql(tmp_path, "SELECT count(*) FROM device_events"))
    assert sql(tmp_path, "SELECT count(*) > 0 FROM memory_events WHERE device != 'cpu'")[0] == (True,)


def test_no_capture_begins_while_a_graph_is_being_captured(tmp_path):
    vector, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    with Profiler(tmp_path, None) as profiler:
        with torch.cuda.graph(graph):
            assert not profiler.start_capture()
            vector.add_(1)
        with profiler.capture("replay"):
            graph.replay()
    assert vector.tolist() == [2] * 4 and sql(tmp_path, "SELECT count(*) > 0 FROM device_events") == [(True,)]


def history(folder, pattern):
    snapshot = pickle.loads(next(folder.glob(f"*/{pattern}")).read_bytes())
    return snapshot["device_traces"][torch.cuda.current_device()]


def test_a_snapshot_holds_its_windows_allocations_with_their_lines(tmp_path):
    actions = {
        step: lambda step=step: torch.empty(step << 20, dtype=torch.uint8, device="cuda") for step in range(1, 5)
    }
    loop(Profiler(tmp_path, "2:4", backend="memory"), 5, actions=actions)
    allocations = [entry for entry in history(tmp_path, "step2.memory.pickle") if entry["action"] == "alloc"]
    assert [entry["size"] >> 20 for entry in allocations] == [2, 3]
    assert __file__ in [frame["filename"] for frame in allocations[0]["frames"]]
    assert not torch._C._cuda_isHistoryEnabled()


@pytest.mark.parametrize("when", [0, 2])
def test_the_jobs_own_memory_history_stays_on(tmp_path, when):
    loop(Profiler(tmp_path, "2:4", backend="memory"), 5, actions={when: torch.cuda.memory._record_memory_history})
    still_on = torch._C._cuda_isHistoryEnabled()
    torch.cuda.memory._record_memory_history(None)
    assert still_on and captures(tmp_path) == [("complete", [2, 3])]


def test_running_out_of_memory_leaves_a_dump_and_the_jobs_own_error(tmp_path):
    actions = multiplying(2) | {2: lambda: torch.empty(1 << 42, dtype=torch.uint8, device="cuda")}
    with pytest.raises(torch.cuda.OutOfMemoryError):
        loop(Profiler(tmp_path, None, backend=MemoryBackend(keep_history=True)), 3, actions=actions)
    assert {"alloc", "oom"} <= {entry["action"] for entry in history(tmp_path, "step2_out-of-memory.memory.pickle")}


needs_nsys = pytest.mark.skipif(not shutil.which("nsys", path=nsys_path()), reason="needs nsys")


def kernel_count(export):
    with sqlite3.connect(export) as connection:
        return connection.execute("SELECT count(*) FROM CUPTI_ACTIVITY_KIND_KERNEL").fetchone()[0]


@needs_nsys
def test_run_under_nsys_records_kernels_and_keeps_torchs_tracer_out(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    (tmp_path / "c.json").write_text('{"schedule": ["3:5", {"steps": "8:9", "backend": "torch"}]}')
    without = execute(sys.executable, "job.py", 0, cwd=tmp_path)
    result = cli(
        "run", "--nsys", "--config", "c.json", "-o", "run", "job.py", 0, cwd=tmp_path, env={"PATH": nsys_path()}
    )

    assert (result.returncode, result.stdout) == (0, without.stdout)
    assert captures(tmp_path / "run") == [("complete", [3, 4]), ("skipped", [])]
    assert kernel_count(next(tmp_path.glob("run/nsys_*/*.sqlite"))) > 0


@needs_nsys
def test_cudas_profiler_api_opens_a_capture_range_too(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    nsys = ["nsys", "profile", "-t", "cuda,nvtx", "-s", "none", "--cpuctxsw=none", "--export=sqlite", "-o", "out"]
    nsys += ["-c", "cudaProfilerApi", "--capture-range-end=repeat"]
    job = [*STEPSCOPE, "run", "-o", "run", "--backend", "nsight", "--steps", "3:5,8:9", "job.py", 0]
    assert execute(*nsys, *job, cwd=tmp_path, env={"PATH": nsys_path()}).returncode == 0
    assert kernel_count(tmp_path / "out.1.sqlite") == 2 * kernel_count(tmp_path / "out.2.sqlite") > 0
