"""Reading Nsight Systems: exports built here, published ones, and those of real nsys."""

import importlib.util
import json
import shutil
import sqlite3
import sys

import pytest
from support import JOBS, cli, execute, kinds, nsys_path, operators_of, report_of, shared, sql

import stepscope
from stepscope._errors import InputError

EPOCH = 1_798_209_638_398_813_175
CLOCK = 1_508_254_252_763
UUID = "5a5a0f0d-5961-4168-b88d-e002401a61e9"
PUBLISHED, needs_published = shared("traces/nsys-2gpu")


class Export:
    """Rows for a file as nsys writes it. A table has only the columns that its rows use."""

    def __init__(self):
        self.tables = {"StringIds": []}

    def add(self, table, **row):
        self.tables.setdefault(table, []).append(row)
        return self

    def string(self, text):
        self.add("StringIds", id=len(self.tables["StringIds"]), value=text)
        return len(self.tables["StringIds"]) - 1

    def session(self, uuid=UUID, clock=CLOCK, **environment):
        self.add("TARGET_INFO_SESSION_START_TIME", utcEpochNs=EPOCH)
        self.add("ANALYSIS_DETAILS", duration=10_000, startTime=clock, stopTime=clock + 10_000)
        self.add("META_DATA_CAPTURE", name="PROFILING_SESSION_UUID", value=uuid)
        for name, value in environment.items():
            self.add("META_DATA_CAPTURE", name="PROCESS_0:ENVIRONMENT_VARIABLE", value=f'{name}="{value}"')
        return self

    def range(self, text, start, end, pid=10, tid=None, type=59, **more):
        thread = global_id(pid, tid or pid)
        return self.add("NVTX_EVENTS", start=start, end=end, eventType=type, text=text, globalTid=thread, **more)

    def call(self, name, start, correlation, pid=10, **more):
        row = {"globalTid": global_id(pid, pid), "correlationId": correlation, "nameId": self.string(name)}
        return self.add("CUPTI_ACTIVITY_KIND_RUNTIME", start=start, end=start + 5, **row, **more)

    def work(self, table, start, end, correlation, pid=10, device=0, **more):
        row = {"deviceId": device, "streamId": 7, "correlationId": correlation, "globalPid": pid and global_id(pid)}
        return self.add(f"CUPTI_ACTIVITY_KIND_{table}", start=start, end=end, **row, **more)

    def kernel(self, name, start, end, correlation=None, **more):
        return self.work("KERNEL", start, end, correlation, demangledName=self.string(name), **more)

    def write(self, path):
        connection = sqlite3.connect(path)
        for table, rows in self.tables.items():
            names = list({name: None for row in rows for name in row}) or ["id", "value"]
            connection.execute(f"CREATE TABLE {table} ({', '.join(map(json.dumps, names))})")
            values = ([row.get(name) for name in names] for row in rows)
            connection.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(names))})", values)
        connection.commit()
        connection.close()
        return path


def global_id(pid, tid=0):
    return 1 << 48 | pid << 24 | tid


def report_file(path, uuid=UUID, clock=CLOCK):
    """Only the parts of a .nsys-rep that tell which recording it is."""
    varint = bytes(clock >> shift & 0x7F | (0x80 if clock >> shift + 7 else 0) for shift in range(0, 42, 7))
    path.write_bytes(b"NVIDIA Tegra Profiler Report 37166530.\n" + uuid.encode() + b"\x08" + varint)
    return path


def ranks_of(*paths):
    return {capture.header.pid: capture.rank for capture in stepscope.load(*paths)._dataset.captures}


@pytest.fixture
def no_nsys(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path / "nothing"))


def test_device_work_of_every_kind_joins_its_launch(tmp_path):
    export = Export().session().range("ProfilerStep#4", 0, 1000, type=60).range("forward", 10, 200)
    export.add("TARGET_INFO_GPU", id=0, name="Other").add("TARGET_INFO_GPU", id=3, name="NVIDIA H100")
    export.add("TARGET_INFO_CUDA_DEVICE", pid=10, cudaId=0, gpuId=3)
    sizes = {"gridX": 8, "gridY": 2, "gridZ": 1, "blockX": 128, "blockY": 1, "blockZ": 1}
    export.call("cudaLaunchKernel_v7000", 20, 1).kernel("gemm", 100, 300, 1, **sizes)
    export.call("cuLaunchKernelEx", 210, 2).kernel("ncclDevKernel_AllReduce_Sum(args)", 250, 400, 2)
    export.call("cudaMemcpyAsync_v3020", 220, 3).work("MEMCPY", 400, 450, 3, bytes=64, copyKind=1, srcKind=0, dstKind=2)
    export.call("cudaMemsetAsync_v3020", 230, 4).work("MEMSET", 450, 460, 4, pid=None, bytes=8, memKind=2)
    export.call("cudaGraphLaunch_v10000", 240, 5).work("GRAPH_TRACE", 500, 600, 5, graphId=2)
    export.work("SYNCHRONIZATION", 0, 900, 6).call("cudaLaunchKernel_v7000", 250, 7, returnValue=1)
    export.call("cudaStreamBeginCapture_v10000", 260, 8).call("cudaLaunchKernel_v7000", 270, 9)
    export.call("cudaStreamEndCapture_v10000", 280, 10)
    path = export.write(tmp_path / "it's [a] файл")

    query = f"""SELECT work.kind, work.name, work.start_ns - {EPOCH}, work.duration_ns, bytes, work.collective,
        launch.name, work.phase FROM device_events AS work
        JOIN host_events AS launch ON launch.id = launch_id ORDER BY 3"""
    assert sql(path, query) == [
        ("kernel", "gemm", 100, 200, None, None, "cudaLaunchKernel", "forward"),
        ("collective", "ncclDevKernel_AllReduce_Sum(args)", 250, 150, None, "allreduce", "cuLaunchKernelEx", "other"),
        ("copy", "Memcpy HtoD (Pageable -> Device)", 400, 50, 64, None, "cudaMemcpyAsync", "other"),
        ("memset", "Memset (Device)", 450, 10, 8, None, "cudaMemsetAsync", "other"),
        ("kernel", "CUDA graph 2", 500, 100, None, None, "cudaGraphLaunch", "other"),
    ]
    assert sql(path, "SELECT grid, block FROM device_events WHERE name = 'gemm'") == [("[8, 2, 1]", "[128, 1, 1]")]
    report = report_of(path)
    assert (report["ranks"][0]["device"], kinds(report)) == ("NVIDIA H100", ["opaque_graphs"])


def test_nvtx_names_become_operators_phases_and_marks(tmp_path):
    export = Export().range("stepscope::window", 0, 999, type=60).range("ProfilerStep#3, op_id = 1", 1, 900)
    export.range("stepscope::data#train.py:7", 2, 9, type=60)
    export.range(None, 10, 20, textId=export.string("stepscope%line%0Abreak"))
    export.range("aten::mm, seq = 5, op_id = 9, sizes = [[2, 3], [3, 4]], input_op_ids = [(0,-1), (7,0)]", 30, 40)
    export.range("aten::relu, seq=6, sizes=[[2, 4]]", 41, 45).range("aten::empty", 46, 47)
    export.range("FSDP::pre_forward (a, b), op_id = 10", 50, 60).range("MmBackward0, seq = 5, op_id = 11", 70, 80)
    export.range("ReluBackward, stashed seq=6", 81, 85).range("ncclGroupStart", 86, 87).range("ncclAllGather", 88, 90)
    export.range("here", 95, None, type=34).range("NCCL", 0, None, type=75).range("trainer", 0, None, type=39)
    path = export.add("PROCESSES", pid=10, name="python").write(tmp_path / "a")

    query = "SELECT kind, name, role, sequence_number, input_shapes, duration_ns FROM host_events ORDER BY start_ns"
    assert sql(path, query) == [
        ("step", "ProfilerStep#3", None, None, None, 899),
        ("phase", "train.py:7", "data", None, None, 7),
        ("mark", "line\nbreak", None, None, None, 10),
        ("operator", "aten::mm", None, 5, "[[2, 3], [3, 4]]", 10),
        ("operator", "aten::relu", None, 6, "[[2, 4]]", 4),
        ("operator", "aten::empty", None, None, None, 1),
        ("mark", "FSDP::pre_forward (a, b)", None, None, None, 10),
        ("operator", "MmBackward0", "backward", 5, None, 10),
        ("operator", "ReluBackward", "backward", 6, None, 4),
        ("runtime", "ncclGroupStart", None, None, None, 1),
        ("collective", "ncclAllGather", None, None, None, 2),
        ("mark", "here", None, None, None, 0),
    ]
    assert sql(path, "FROM tracks ORDER BY name") == [("10", None, "python"), ("10", "10", "trainer")]


@pytest.mark.parametrize(("clock", "shift"), [(CLOCK, 0), (CLOCK, EPOCH), (7, 0)])
@pytest.mark.heavy
def test_ranges_left_open_last_until_the_last_event_on_the_right_clock(tmp_path, clock, shift):
    export = Export().session(clock=clock + shift)
    export.add("META_DATA_EXPORT", name="EXPORT_CONFIG_TIME_SHIFT", value=str(shift))
    export.range("closed", shift + 400, shift + 500).range("started", shift + 100, shift + clock + 10_000, type=60)
    export.range("pushed", shift + clock + 200, shift + clock + 500).range("old", shift + 300, None)
    query = f"SELECT name, start_ns - {EPOCH}, duration_ns, finished FROM host_events ORDER BY 2"
    assert sql(export.write(tmp_path / "a"), query) == [
        ("started", 100, 400, False),
        ("pushed", 200, 300, False),
        ("old", 300, 200, False),
        ("closed", 400, 100, True),
    ]


@pytest.mark.parametrize(
    ("ranges", "steps"),
    [
        ([("step 12", 0, 90), ("Step 13", 100, 190)], [12, 13]),
        ([("iteration_3", 0, 40), ("iteration_5", 100, 140), ("step", 30, 40), ("step", 130, 140)], [3, 5]),
        ([("train_step", 0, 90), ("train_step", 100, 190), ("step 0", 5, 45), ("step 1", 45, 85)], [0, 1]),
        ([("train_step", 0, 90, 7), ("train_step", 100, 190, 8)], [7, 8]),
        ([("iter [4/100]", 0, 90)], [4]),
        ([("ProfilerStep#9", 0, 190), ("step 1", 0, 90), ("step 2", 100, 190)], [9]),
        ([("train_step", 0, 90)], [0]),
        ([("step", 80, 100), ("step", 180, 200), ("batch 0", 0, 60), ("batch 1", 100, 160)], [0, 1]),
        ([("step 0", 0, 50), ("step 1", 50, 100), ("step 0", 100, 150)], [0, 1, 2]),
        ([("step 0", 0, 150), ("step 1", 50, 200), ("optimizer_step 1", 0, 90), ("timestep 4", 0, 200)], [0, 1]),
    ],
)
@pytest.mark.heavy
def test_the_users_ranges_are_steps_and_keep_their_numbers_where_those_rise(tmp_path, ranges, steps):
    export = Export()
    for name, start, end, *payload in ranges:
        export.range(name, start, end, int64Value=next(iter(payload), None))
    report = report_of(export.write(tmp_path / "a"))
    assert [step["step"] for step in report["ranks"][0]["steps"]] == steps
    assert ("guessed_steps" in kinds(report)) == (steps != [9])


def two_ranks(**environment):
    """Both use correlation id 1, and the lower pid has the higher GPU."""
    export = Export().session(**environment).range("worker", 0, 10, pid=30)
    for pid, device in ((10, 1), (20, 0)):
        export.call("cudaLaunchKernel", pid, 1, pid=pid).kernel(f"of {pid}", 100, 200, 1, pid=pid, device=device)
        export.add("GPU_METRICS", timestamp=5, typeId=0x1000100000000 + device, metricId=3, value=pid)
        export.add("TARGET_INFO_GPU_METRICS", typeId=0x1000100000000 + device, metricId=3, metricName="SMs Active")
    return export


def test_each_working_process_is_a_capture_with_its_own_ids_counters_and_losses(tmp_path):
    export = two_ranks()
    export.add("DIAGNOSTIC_EVENT", globalPid=global_id(10), text="CUPTI dropped 12 records. Some might be missing.")
    for start, operation in ((1, 0), (2, 1)):
        row = {"globalPid": global_id(20), "deviceId": 0, "address": -16, "bytes": 512, "memKind": 2}
        export.add("CUDA_GPU_MEMORY_USAGE_EVENTS", start=start, memoryOperationType=operation, **row)
    path = export.write(tmp_path / "a")

    query = "SELECT work.name, process FROM device_events AS work JOIN host_events AS call ON call.id = launch_id"
    assert sql(path, query) == [("of 20", "20"), ("of 10", "10")]
    assert sql(path, "SELECT name, value FROM counters") == [("SMs Active.gpu0", 20), ("SMs Active.gpu1", 10)]
    memory = sql(path, "SELECT device, address, bytes FROM memory_events ORDER BY time_ns")
    assert memory == [("0", 2**64 - 16, 512), ("0", 2**64 - 16, -512)]
    said = {warning["kind"]: warning["message"] for warning in report_of(path)["warnings"]}
    assert said["lost_events"].startswith("Rank 1: nsys dropped 12") and said["guessed_ranks"].startswith("Ranks 0-1")
    assert "1 event of 1 process" in said["other_processes"]


@pytest.mark.heavy
def test_ranks_come_from_mpi_the_environment_or_the_host(tmp_path):
    mpi = two_ranks().add("MPI_RANKS", globalTid=global_id(10, 10), rank=4)
    mpi = mpi.add("MPI_RANKS", globalTid=global_id(20, 20), rank=5).write(tmp_path / "mpi")
    assert ranks_of(mpi) == {10: 4, 20: 5} and "guessed_ranks" not in kinds(report_of(mpi))
    second_host = two_ranks(SLURM_PROCID=1, SLURM_STEP_NUM_TASKS=2).write(tmp_path / "host")
    assert ranks_of(second_host) == {20: 2, 10: 3}
    alone = Export().session(RANK=3, WORLD_SIZE=4, SLURM_PROCID=0, SLURM_STEP_NUM_TASKS=1).range("a", 0, 9)
    report = report_of(alone.write(tmp_path / "alone"))
    assert (report["ranks"][0]["rank"], report["world_size"]) == (3, 4) and "guessed_ranks" not in kinds(report)


def test_an_old_export_with_damaged_rows_keeps_the_rest(tmp_path):
    export = Export().add("EXPORT_META_DATA", name="EXPORT_SCHEMA_VERSION", value="2.3.0")
    export.add("TARGET_INFO_CUDA_GPU", deviceId=0, name="Tesla V100").kernel("good", 0, 1000)
    export.kernel("backwards", 9, 3).kernel("text", "soon", 3).kernel("vast", -(2**63), 2**63 - 1)
    report = report_of(export.write(tmp_path / "a"))
    assert (report["ranks"][0]["device"], report["ranks"][0]["device_time"]["busy_ms"]) == ("Tesla V100", 0.001)
    assert "Left out 3 events" in report["warnings"][0]["message"]


def test_nvtx_alone_on_a_gpu_host_leaves_device_time_unknown(tmp_path):
    report = report_of(Export().add("TARGET_INFO_GPU", id=0, name="A100").range("a", 0, 9).write(tmp_path / "a"))
    assert "no_device_events" in kinds(report) and report["ranks"][0]["device"] != "cpu"


def test_files_with_nothing_to_read_get_one_line(tmp_path, no_nsys):
    whole = two_ranks().write(tmp_path / "whole").read_bytes()
    (tmp_path / "cut").write_bytes(whole[: len(whole) // 2])
    Export().session().write(tmp_path / "empty")
    report_file(tmp_path / "report")
    (tmp_path / "whole").unlink()
    (tmp_path / "empty").rename(tmp_path.parent / "empty")
    for path, cause in (("cut", "damaged"), ("../empty", "--trace=cuda,nvtx"), ("report", "put nsys on PATH")):
        with pytest.raises(InputError, match=cause) as error:
            stepscope.load(tmp_path / path)
        assert "\n" not in str(error.value)


def test_a_report_and_its_exports_are_one_recording_whatever_their_names(tmp_path, no_nsys):
    Export().session().range("once", 0, 9).write(tmp_path / "b")
    shutil.copy(tmp_path / "b", tmp_path / "c")
    report = report_file(tmp_path / "a")
    assert operators_of(tmp_path)["once"]["calls"] == operators_of(report)["once"]["calls"] == 1
    assert "unreadable_file" not in kinds(report_of(tmp_path))


@pytest.mark.parametrize("other", [{"uuid": UUID.replace("5", "6")}, {"clock": CLOCK + 1}])
def test_the_export_of_another_run_or_window_does_not_stand_for_a_report(tmp_path, no_nsys, other):
    Export().session(**other).range("stale", 0, 9).write(tmp_path / "a.sqlite")
    with pytest.raises(InputError, match="nsys export"):
        stepscope.load(report_file(tmp_path / "a.nsys-rep"))


@needs_published
@pytest.mark.parametrize("which", [0, 1])
@pytest.mark.heavy
def test_the_published_totals_and_counts(which):
    totals, more = (each["values"] for each in json.loads((PUBLISHED / "about.json").read_text())["published"])
    path = PUBLISHED / f"mfu_2gpu_{('before', 'after')[which]}.sqlite"
    query = """SELECT sum(duration_ns), count(*) FILTER (contains(name, 'flash_fwd_kernel<')),
        count(*) FILTER (collective = 'sendrecv') FROM device_events WHERE kind IN ('kernel', 'collective')"""
    total_ns, flash, exchanges = map(sum, zip(*sql(path, query), strict=True))

    assert total_ns / 1e6 == pytest.approx(totals["total_gpu_ms"][which], abs=0.005)
    assert (flash, exchanges) == (
        totals["flash_fwd_kernel"]["calls"][which],
        more["ncclDevKernel_SendRecv_calls"][which],
    )
    times = [rank["device_time"] for rank in report_of(path)["ranks"]]
    assert len(times) == 2
    # The publisher adds the two GPUs.
    assert sum(time["exposed_comm_ms"] for time in times) == pytest.approx(more["exposed_comm_ms"][which], abs=0.015)


@pytest.mark.heavy
@pytest.mark.skipif(
    not shutil.which("nsys", path=nsys_path()) or not importlib.util.find_spec("nvtx"), reason="needs nvtx and nsys"
)
class TestWithRealNsys:
    @pytest.fixture(autouse=True)
    def nsys_on_path(self, monkeypatch, tmp_path):
        monkeypatch.setenv("PATH", nsys_path())
        monkeypatch.chdir(tmp_path)

    def test_a_run_reports_the_steps_and_marks_of_each_window(self, tmp_path, monkeypatch):
        (tmp_path / "job.py").write_text(
            "import time, stepscope, torch\n"
            "model = torch.nn.Linear(2, 2)\n"
            "optimizer = torch.optim.SGD(model.parameters())\n"
            "for batch in torch.utils.data.DataLoader(torch.ones(9, 2)):\n"
            "    with stepscope.mark('größe\\n\"a\"', domain='mine'): time.sleep(0.02)\n"
            "    model(batch).sum().backward()\n"
            "    optimizer.step()\n"
        )
        assert cli("run", "--nsys", "-o", "run", "--steps", "2:4/4", "job.py").returncode == 0
        monkeypatch.setenv("PATH", str(tmp_path))

        report = report_of("run")
        steps = report["ranks"][0]["steps"]
        assert [(step["step"], step["complete"]) for step in steps] == [(number, True) for number in (2, 3, 6, 7)]
        assert all(step["phases_ms"][phase] > 0 for step in steps for phase in ("data", "forward", "backward"))
        assert set(kinds(report)) <= {"uneven_steps", "no_shapes"}
        mark = operators_of("run")['größe\n"a"']
        assert mark["calls"] == 4 and 80 < mark["host_total_ms"] < sum(step["duration_ms"] for step in steps)

    def test_two_ranks_keep_their_own_ranks_with_and_without_the_run_folder(self, tmp_path):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
        torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", JOBS / "ddp.py", tmp_path / "a"]
        assert cli("run", "--nsys", "-o", "run", "--steps", "3:6", "--", *torchrun).returncode == 0

        (export,) = tmp_path.glob("run/nsys_*/*.sqlite")
        for path in ("run", export, shutil.copy(export, "moved")):
            report = report_of(path)
            steps = {rank["rank"]: [step["step"] for step in rank["steps"]] for rank in report["ranks"]}
            assert steps == {0: [3, 4, 5], 1: [3, 4, 5]} and ("guessed_ranks" in kinds(report)) == (path == "moved")

    def test_a_report_alone_is_exported_and_its_folder_is_left_as_it_was(self, tmp_path, monkeypatch):
        script = (
            "import nvtx, time\n"
            "for number in range(3):\n"
            "    nvtx.push_range(f'step {number}'); nvtx.push_range('inner'); time.sleep(0.01); nvtx.mark('here')\n"
            "    if number < 2: nvtx.pop_range(); nvtx.pop_range()\n"
        )
        nsys = ["nsys", "profile", "-t", "nvtx", "-s", "none", "--cpuctxsw=none", "-o", "out"]
        execute(*nsys, sys.executable, "-c", script, env={"RANK": "3", "WORLD_SIZE": "4"})
        folder = tmp_path / "100%p [in]"
        folder.mkdir()
        content = (tmp_path / "out.nsys-rep").rename(folder / "-data").read_bytes()
        monkeypatch.setenv("STEPSCOPE_CACHE_DIR", str(tmp_path / "%h cache"))

        (rank,) = report_of(folder)["ranks"]
        assert (rank["rank"], [step["state"] for step in rank["steps"]]) == (3, ["complete", "complete", "cut_off"])
        assert all(10 <= step["duration_ms"] < 2000 for step in rank["steps"])
        assert [(path.name, path.read_bytes()) for path in folder.iterdir()] == [("-data", content)]
        (tmp_path / "cut").write_bytes(content[: len(content) // 2])
        result = cli("report", "cut")
        assert (result.returncode, result.stderr.count("\n")) == (2, 1) and "nsys cannot export it" in result.stderr


def test_exports_of_other_processes_are_not_windows_of_one_run(tmp_path):
    for pid in (10, 20):
        Export().range("work", pid * 100, pid * 100 + 9, pid=pid).write(tmp_path / str(pid))
    assert "mixed_jobs" in kinds(report_of(tmp_path))
