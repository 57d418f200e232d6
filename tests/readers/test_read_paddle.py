"""Reading Paddle's two formats: a recorded pair, a GPU pair built after Paddle's source, and a live run."""

import gzip
import importlib.util
import json
import re
import shutil
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, execute, kinds, operators_of, report_of, sql

import stepscope
from stepscope._errors import InputError
from stepscope.readers.paddle import frames, wire
from stepscope.readers.paddle import protobuf as protobuf_reader
from stepscope.readers.paddle.events import MEMORY_TYPES, TYPES

JSON, PB = (ROOT / "tests/fixtures/paddle-3.3.1" / name for name in ("two_steps.json.gz", "two_steps.pb"))
EPOCH = 1_798_209_609_041_819_000

# Times count from the first range, since the JSON fixes their origin only to a few nanoseconds.
HOST = """SELECT own.kind, own.name, own.thread, own.start_ns - min(own.start_ns) OVER (), own.duration_ns, own.role,
    own.loader, own.phase, own.self_ns, own.input_shapes, own.input_types, parent.name
    FROM host_events AS own LEFT JOIN host_events AS parent ON parent.id = own.parent_id ORDER BY 4, 5"""
MEMORY = (
    "SELECT time_ns // 1000, device, address, bytes, allocated_bytes, reserved_bytes FROM memory_events ORDER BY ALL"
)


def varint(number):
    number &= 2**64 - 1
    return bytes([number & 0x7F | 0x80]) + varint(number >> 7) if number > 0x7F else bytes([number])


def message(*fields):
    """From pairs of a field's number and its value."""
    encoded = b""
    for number, value in fields:
        value = value.encode() if isinstance(value, str) else value
        if isinstance(value, bytes):
            encoded += varint(number << 3 | 2) + varint(len(value)) + value
        else:
            encoded += varint(number << 3) + varint(value)
    return encoded


def numbered(*values):
    return message(*enumerate(values, 1))


class Recording:
    """Events for both formats at once. Times are nanoseconds from EPOCH."""

    def __init__(self):
        self.events, self.nodes = [], [numbered(0, -1, numbered("root node", 7, 0, -1, 0, 0))]

    def event(self, type, name, start, end, pid=5, tid="5(C++)", **args):
        times = {"ts": (EPOCH + start) // 1000, "dur": (end - start) / 1000}
        args = {"start_time": f"{start / 1000:.3f} us", **args}
        name = f"{name}[{(end - start) / 1000:.3f} us]"
        self.events.append({"name": name, "pid": pid, "tid": tid, **times, "ph": "X", "cat": type, "args": args})

    def host(self, type, name, start, end, shapes=None, dtypes=None):
        self.event(type, name, start, end, input_shapes=shapes or {}, input_dtypes=dtypes or {})
        self.nodes.append(
            numbered(len(self.nodes), 0, numbered(name, TYPES.index(type), EPOCH + start, EPOCH + end, 5, 5))
        )
        if shapes:
            sizes = ([(1, message(*((1, size) for size in shape))) for shape in each] for each in shapes.values())
            names = [(1, name) for name in shapes]
            shape_message = message(*names, *((2, message(*each)) for each in sizes))
            dtype_message = message(
                *names, *((2, message(*((1, dtype) for dtype in each))) for each in dtypes.values())
            )
            self.nodes[-1] += message((6, numbered(numbered(EPOCH, name, 5, 5, shape_message, dtype_message, ""))))

    def launch(self, call, at, type, name, start, end):
        """From within the latest host range."""
        link = {"correlation id": at}
        more = {"grid": [4, 2, 1], "block": [128, 1, 1]} if type == "Kernel" else {"bytes": 64}
        self.event("CudaRuntime", call, at, at + 10, **link)
        self.events.append({"name": "launch", "id": at, "pid": 5, "tid": "5(C++)", "ts": 1, "ph": "s", "cat": "async"})
        self.event(type, name, start, end, pid=1, tid=7, stream=7, **link, **more)
        kernel = numbered(128, 1, 1, 4, 2, 1) + b"\x7d\0\0\x80\x3f"  # and a float
        details = {"Kernel": (9, kernel), "Memcpy": (10, numbered(64, "")), "Memset": (11, numbered(64, "Device", 0))}
        work = numbered(name, TYPES.index(type), EPOCH + start, EPOCH + end, 1, 1, 7, at) + message(details[type])
        runtime = numbered(call, EPOCH + at, EPOCH + at + 10, 5, 5, at, 211)
        self.nodes[-1] += message((4, numbered(runtime, numbered(work))))

    def memory(self, type, at, size, place):
        args = {"place": place, "addr": "4096", "increase_bytes": size, "current_allocated": 8, "current_reserved": 9}
        self.events.append({"name": "[memory]", "ts": (EPOCH + at) // 1000, "ph": "i", "cat": type, "args": args})
        self.nodes[-1] += message(
            (5, numbered(numbered(EPOCH + at, MEMORY_TYPES.index(type), 4096, 5, 5, size, place, 8, 9)))
        )

    def write(self, folder):
        extra_info = {"5": "MainThread", "Process Cpu Utilization": "0.5"}
        devices = [{"id": 0, "name": "Other"}, {"id": 1, "name": "NVIDIA A100"}]
        header = {"span_index": "0", "deviceProperties": devices}
        (folder / "a.json").write_text(
            json.dumps({**header, "traceEvents": [*self.events, {}], "ExtraInfo": extra_info})
        )
        thread = message((1, 5), *((2, node) for node in self.nodes))
        trailer = [(4, numbered(*each)) for each in extra_info.items()] + [
            (5, numbered(*each.values())) for each in devices
        ]
        (folder / "a.pb").write_bytes(numbered("1.0.2", 0, thread) + message(*trailer))
        return folder / "a.json", folder / "a.pb"


def test_the_recorded_pair_agrees_to_the_nanosecond():
    rows = sql(PB, HOST)
    assert sql(JSON, HOST) == rows and len(rows) == gzip.decompress(JSON.read_bytes()).count(b'"ph": "X"')
    assert sql(JSON, MEMORY) == sql(PB, MEMORY) and len(sql(PB, MEMORY)) == 35
    assert rows[1] == (
        *("mark", "_DataLoaderIterSingleProcess", "31662", 12_023, 88_676, "data", "inline", "data", 88_676),
        *(None, None, None),
    )
    assert sql(JSON, "FROM tracks ORDER BY ALL") == sql(PB, "FROM tracks ORDER BY ALL") != []


def test_the_recorded_pair_gives_the_figures_that_paddle_printed():
    report = report_of(PB)
    steps = report["ranks"][0]["steps"]
    ranges = sql(PB, "SELECT step_label, round(duration_ns / 1e6, 2) FROM host_events WHERE kind = 'step' ORDER BY 1")
    assert ranges == [(1, 2.97), (2, 1.09)]  # the second step also has the 0.02 ms between them
    assert [(step["step"], round(step["duration_ms"], 2)) for step in steps] == [(1, 2.97), (2, 1.11)]
    phases = {phase: round(sum(step["phases_ms"][phase] for step in steps), 2) for phase in steps[0]["phases_ms"]}
    assert phases == {"data": 0.14, "forward": 0.94, "backward": 0.45, "optimizer": 0.69, "other": 1.88}
    assert (report["ranks"][0]["device"], kinds(report)) == ("cpu", ["no_shapes"])


@pytest.mark.heavy
def test_device_work_shapes_and_memory_in_both_formats(tmp_path):
    made = Recording()
    made.host("ProfileStep", "ProfileStep#7", 0, 9000)
    made.host("Forward", "Net", 100, 3000)
    made.host(
        "Operator",
        "sum",
        200,
        900,
        {"A": [[-1, 4]], "B": [[2], []], "C": []},
        {"A": ["FP32"], "B": ["I", "I"], "C": []},
    )
    made.host("OperatorInner", "compute", 300, 800)
    made.launch("cudaLaunchKernel_v7000", 310, "Kernel", "void add<float[2]>()", 1001, 2500)
    made.launch("cudaMemcpyAsync_v3020", 330, "Memcpy", "MEMCPY_HtoD", 2500, 2600)
    made.launch("cudaMemsetAsync_v3020", 350, "Memset", "MEMSET", 2600, 2650)
    made.memory("ReservedAllocate", 1000, 1024, "Place(gpu:1)")
    made.memory("Free", 2000, -1, "Place(gpu:1)")
    made.memory("Allocate", 3000, 16, "Place(gpu_pinned)")
    made.host("Communication", "allreduce", 4000, 4100)
    made.launch("Runtime API 430", 4010, "Kernel", "ncclKernel_AllReduce", 4200, 5000)
    made.host("PythonUserDefined", "stepscope%gr%C3%B6%C3%9Fe [1 us]", 6000, 7000)

    for path in made.write(tmp_path):
        work = f"""SELECT work.kind, work.name, device, stream, work.start_ns - {EPOCH}, work.duration_ns, bytes, grid,
            block, work.phase, caller.name FROM device_events AS work
            JOIN host_events AS caller ON caller.id = operator_id ORDER BY 5"""
        sizes = ("[4, 2, 1]", "[128, 1, 1]")
        assert sql(path, work) == [
            ("kernel", "void add<float[2]>()", "1", "7", 1001, 1499, None, *sizes, "forward", "sum compute"),
            ("copy", "MEMCPY_HtoD", "1", "7", 2500, 100, 64, None, None, "forward", "sum compute"),
            ("memset", "MEMSET", "1", "7", 2600, 50, 64, None, None, "forward", "sum compute"),
            ("collective", "ncclKernel_AllReduce", "1", "7", 4200, 800, None, *sizes, "other", "allreduce"),
        ]
        host = {row[1]: row for row in sql(path, HOST)}
        assert host["sum"][9:11] == ("[[-1, 4], [[2], []], []]", '["FP32", ["I", "I"], []]')
        assert [host[name][0] for name in ("größe [1 us]", "allreduce", "cudaLaunchKernel")] == [
            "mark",
            "collective",
            "runtime",
        ]
        memory = [("1", None, 0, 8, 9), ("1", 4096, -1, 8, 9), ("cpu", 4096, 16, None, None)]
        assert [row[1:] for row in sql(path, MEMORY)] == memory
        report = report_of(path)
        assert (report["ranks"][0]["device"], kinds(report)) == ("NVIDIA A100", [])


@pytest.mark.parametrize(
    ("names", "used"),
    [(("a.json", "a.pb"), "a.pb"), (("1.paddle_trace.json", "2.pb"), "2.pb"), (("x", "y"), "x")],
)
@pytest.mark.heavy
def test_one_recording_in_both_forms_counts_once(tmp_path, names, used):
    for fixture, name in zip((JSON, PB), names, strict=True):
        shutil.copy(fixture, tmp_path / name)
    (capture,) = stepscope.load(tmp_path)._dataset.captures
    assert capture.source.name == used


@pytest.mark.heavy
def test_a_namesake_of_another_recording_is_read_and_a_cut_twin_gives_way(tmp_path):
    other = Recording()
    other.host("Operator", "other", 0, 10)
    other.write(tmp_path)[1].write_bytes(PB.read_bytes())
    assert {"other", "my mark"} <= set(operators_of(tmp_path))

    shutil.copy(JSON, tmp_path / "a.json")
    (tmp_path / "a.pb").write_bytes(PB.read_bytes()[:5000])
    report = report_of(tmp_path)
    assert (len(report["ranks"][0]["steps"]), kinds(report)) == (2, ["no_shapes"])


def test_a_step_recorded_in_parts_is_one_and_the_stop_mark_cuts_off_the_last(tmp_path):
    made = Recording()
    for number, start, end in ((1, 0, 400), (1, 500, 1000), (2, 1000, 3000), (3, 3000, 4000)):
        made.host("ProfileStep", f"ProfileStep#{number}", start, end)
    made.host("PythonUserDefined", "stepscope::stop", 3900, 3910)
    steps = sql(made.write(tmp_path)[1], "SELECT step, duration_ns, state FROM steps ORDER BY 1")
    assert steps == [(1, 1000, "complete"), (2, 2000, "complete"), (3, 1000, "cut_off")]


def test_resaved_and_compressed_files_read_the_same(tmp_path):
    document = json.loads(gzip.decompress(JSON.read_bytes()))
    text = json.dumps({"traceEvents": document["traceEvents"][::-1]}, sort_keys=True, indent=2)
    (tmp_path / "it's [1]").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    (tmp_path / "файл").write_bytes(gzip.compress(PB.read_bytes()))
    assert sql(tmp_path / "it's [1]", HOST) == sql(tmp_path / "файл", HOST) == sql(PB, HOST)


def test_a_name_that_paddle_wrote_unescaped_is_repaired(tmp_path):
    (tmp_path / "a").write_bytes(gzip.decompress(JSON.read_bytes()).replace(b"my mark", b'my "mark"'))
    assert operators_of(tmp_path / "a")['my "mark"']["calls"] == 2


@pytest.mark.heavy
def test_a_damaged_protobuf_keeps_what_is_whole_and_says_so(tmp_path):
    content, whole = PB.read_bytes(), {row[1:5] for row in sql(PB, HOST)}
    inside = content.index(b"my mark") - 2
    late = content.index(b"my mark") + 28  # the highest byte of its end
    for name, damaged, kind, least in (
        ("cut", content[:5000], "truncated", 40),
        ("unended", content[: content.index(b"MainThread")], "truncated", len(whole)),
        ("flipped", content[:inside] + b"\x0f" + content[inside + 1 :], "lost_events", len(whole) - 1),
        ("mistimed", content[:late] + b"\x19" + content[late + 1 :], "lost_events", len(whole) - 1),
        ("zeroed", content[:4000] + bytes(500) + content[4500:], "lost_events", 30),
    ):
        (tmp_path / name).write_bytes(damaged)
        kept = {row[1:5] for row in sql(tmp_path / name, HOST)}
        assert kept <= whole and len(kept) >= least and kind in kinds(report_of(tmp_path / name)), name
    (tmp_path / "stub").write_bytes(content[:20])
    with pytest.raises(InputError, match="cut short or damaged before its first event"):
        stepscope.load(tmp_path / "stub")


def test_a_node_past_the_limit_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(frames, "MAX_NODE_BYTES", 30_000)
    made = Recording()
    made.host("Operator", "long" * 7000, 0, 10)
    assert operators_of(made.write(tmp_path)[1])["long" * 7000]["calls"] == 1
    made.host("Operator", "long" * 8000, 20, 30)
    with pytest.raises(InputError, match="one range and its calls take over"):
        stepscope.load(made.write(tmp_path)[1])


def test_small_batches_change_nothing(monkeypatch, tmp_path):
    monkeypatch.setattr(protobuf_reader, "_BATCH_BYTES", 3000)
    monkeypatch.setattr("stepscope.readers.stream._BLOCK", 37)
    assert sql(shutil.copy(PB, tmp_path), HOST) == sql(PB, HOST)


FIELDS = st.lists(st.tuples(st.integers(1, 40), st.integers(-(2**63), 2**63 - 1) | st.binary(max_size=9)), max_size=5)


@given(st.lists(st.builds(lambda fields, junk: message(*fields) + junk, FIELDS, st.binary(max_size=12)), min_size=1))
def test_decoding_together_agrees_with_decoding_one_by_one(messages):
    def fields(decoded, index):
        own = decoded.owner == index
        return bool(decoded.broken[index]), decoded.key[own].tolist(), decoded.value[own].tolist()

    together = wire.decode(messages * 30)
    for index, each in enumerate(messages):
        assert fields(together, index) == fields(wire.decode([each]), 0)


STEP_RANGES = """SELECT sum(duration_ns) / 1e6, (max(start_ns + duration_ns) - min(start_ns) - sum(duration_ns)) / 1e6
    FROM host_events WHERE kind = 'step'"""
LIVE = """
import numpy, paddle, paddle.profiler as profiler
class Data(paddle.io.Dataset):
    def __len__(self): return 64
    def __getitem__(self, index): return numpy.ones(32, "float32")
model = paddle.nn.Sequential(paddle.nn.Linear(32, 64), paddle.nn.ReLU(), paddle.nn.Linear(64, 1))
optimizer = paddle.optimizer.Adam(parameters=model.parameters())
save = lambda done: [done.export(f"live.{form}", form) for form in ("json", "pb")]
with profiler.Profiler(scheduler=(2, 6), on_trace_ready=save, profile_memory=True) as running:
    for batch in paddle.io.DataLoader(Data(), batch_size=8):
        with profiler.RecordEvent("mine"):
            loss = model(batch).mean()
        loss.backward(); optimizer.step(); optimizer.clear_grad(); running.step()
running.summary(time_unit="us", op_detail=False)
"""


@pytest.mark.heavy
@pytest.mark.skipif(not importlib.util.find_spec("paddle"), reason="needs Paddle, which `make test-all` installs")
def test_a_live_run_agrees_with_paddles_own_summary(tmp_path):
    printed = execute(sys.executable, "-c", LIVE, cwd=tmp_path).stdout
    rows = re.findall(r"^ *(\S.*?)  +(\d+) +([\d.]+) / ", printed, re.MULTILINE)
    theirs = {name: (int(calls), float(total) / 1000) for name, calls, total in rows}
    # The JSON's starts are rounded, by more the longer the run has taken.
    for row, exact in zip(sql(tmp_path / "live.json", HOST), sql(tmp_path / "live.pb", HOST), strict=True):
        assert row == pytest.approx(exact, abs=100)

    steps = report_of(tmp_path)["ranks"][0]["steps"]
    ((marked_ms, between_ms),) = sql(tmp_path / "live.pb", STEP_RANGES)
    assert (len(steps), marked_ms) == pytest.approx(theirs.pop("ProfileStep"), abs=1e-5)
    assert sum(step["duration_ms"] for step in steps) == pytest.approx(marked_ms + between_ms, abs=1e-3)
    phases = {"data": "Dataloader", "forward": "Forward", "backward": "Backward", "optimizer": "Optimization"}
    for phase, name in phases.items():
        assert sum(step["phases_ms"][phase] for step in steps) == pytest.approx(theirs.pop(name)[1], abs=1e-5)
    ours = operators_of(tmp_path)
    assert len(theirs) > 8 and "mine" in theirs
    for name, figures in theirs.items():
        assert (ours[name]["calls"], ours[name]["host_total_ms"]) == pytest.approx(figures, abs=1e-5), name
