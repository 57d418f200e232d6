"""Chrome traces that torch did not write, and Kineto's rarer devices."""

import pytest
from support import event, kernel, kinds, launch, op, report_of, step, write

import stepscope


def half(ph, ts, name=None, tid=1, **more):
    return {"ph": ph, "ts": ts, "pid": 1, "tid": tid, **({"name": name} if name else {}), **more}


def named(kind, pid, name, tid=0):
    return {"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": {"name": name}}


def test_pairs_become_ranges_in_whatever_order_the_file_has_them(tmp_path):
    events = [
        half("E", 1),
        half("E", 50),
        half("B", 10, "outer"),
        half("B", 20, "inner"),
        half("B", 25, "other thread", tid=2),
        half("E", 30),
        half("B", 30, "next"),
        half("E", 40, "next"),
        half("b", 12, "request", id=7, cat="net"),
        half("b", 13, "request", id2={"local": "0x8"}, cat="net"),
        half("e", 60, "request", tid=2, id=7, cat="net"),
        half("e", 70, "request", id2={"local": "0x8"}, cat="net"),
        half("i", 45, "moment"),
    ]
    run = stepscope.load(write(tmp_path / "t.json", events))

    assert run.sql(
        "SELECT name, start_ns / 1e3, duration_ns / 1e3, self_ns / 1e3, finished FROM host_events ORDER BY 2"
    ) == [
        ("outer", 10, 40, 20, True),
        ("request", 12, 48, 48, True),
        ("request", 13, 57, 57, True),
        ("inner", 20, 10, 10, True),
        ("other thread", 25, 45, 45, False),
        ("next", 30, 10, 10, True),
        ("moment", 45, 0, 0, True),
    ]
    assert {notice.kind for notice in run.report().warnings} == {"unopened_ranges", "no_steps", "cut_off_ranges"}
    assert run.sql("SELECT format FROM captures") == [("chrome",)]


def test_counters_and_track_names_are_kept(tmp_path):
    events = [
        named("process_name", 1, "trainer"),
        named("thread_name", 1, "main", tid=1),
        half("X", 0, "work", dur=5),
        half("C", 1, "loss", args={"value": 0.5}),
        half("C", 2, "memory", args={"used": 3, "it's free": "4", "note": "text"}),
        half("C", 3, "empty"),
    ]
    path = write(tmp_path / "t.json", events, baseTimeNanoseconds=10)
    path.write_text(path.read_text().replace('"ts": 1,', '"ts": 1712195495505582.001,'))
    run = stepscope.load(path)

    assert run.sql("SELECT name, time_ns, value FROM counters ORDER BY id") == [
        ("loss", 1712195495505582011, 0.5),
        ("memory.used", 2010, 3),
        ("memory.it's free", 2010, 4),
    ]
    assert run.sql("SELECT process, thread, name FROM tracks ORDER BY name") == [
        ("1", "1", "main"),
        ("1", None, "trainer"),
    ]


@pytest.mark.heavy
def test_jax_steps_are_steps_and_unknown_ranges_on_a_device_are_not_guessed_at(tmp_path):
    host = [half("X", 100 * n, "train", dur=100, args={"step_num": str(n)}) for n in (4, 5)]
    device = [named("process_name", 2, "/device:TPU:0"), half("X", 410, "fusion.1", dur=50) | {"pid": 2}]

    alone = report_of(write(tmp_path / "host.json", [*host, {}]))
    both = report_of(write(tmp_path / "both.json", host + device))

    assert [each["step"] for each in alone["ranks"][0]["steps"]] == [4, 5] and alone["warnings"] == []
    assert kinds(both) == ["unread_events", "no_device_events"]
    assert (both["ranks"][0]["device"], both["ranks"][0]["device_time"]) == (None, None)


@pytest.mark.parametrize(
    "work",
    [
        pytest.param(
            [
                event("mtia_runtime", "runFunction - job_prep", 12, 1, args={"correlation": 1}),
                event("mtia_ccp_events", "fc-dtype_Float", 20, 30, 4, 9, {"correlation": 1, "stream": 1}),
                event("mtia_ccp_events", "dma_request", 50, 10, 4, 9, {"size": 16, "stream": 1}),
                event("mtia_ccp_events", "event_wait", 60, 20, 4, 9, {"stream": 1}),
                event("mtia_ccp_events", "hccl_all_reduce", 80, 5, 4, 9, {"stream": 1}),
            ],
            id="mtia",
        ),
        pytest.param(
            [
                launch(1, 12, name="urEnqueueKernelLaunch") | {"cat": "xpu_runtime"},
                kernel("gemm_kernel", 20, 30, 1),
                kernel("Memcpy M2D", 50, 10, cat="gpu_memcpy"),
                kernel("oneccl_allreduce_pcie", 80, 5),
            ],
            id="xpu",
        ),
    ],
)
def test_other_vendors_work_is_sorted_and_linked(tmp_path, work):
    run = stepscope.load(write(tmp_path / "t.json", [step(1, 0, 100), op("aten::mm", 10, 5), *work]))
    time = run.report().ranks[0].device_time
    assert (time.compute_ms, time.exposed_copy_ms, time.comm_ms, time.busy_ms) == (0.03, 0.01, 0.005, 0.045)
    assert run.sql("SELECT device_self_ns FROM host_events WHERE kind = 'operator'") == [(30_000,)]
    assert run.report().warnings == []


@pytest.mark.parametrize(
    ("halves", "durations"),
    [
        ("b load 0, b decode 10, e load 50, e decode 500", {"load": 50, "decode": 490}),
        ("B a 0, B b 100, E a 100, E b 150", {"a": 100, "b": 50}),
        ("B step 0, E lost 20, B b 30, E b 40, E step 1000", {"step": 1000, "b": 10}),
        ("B a 0, B b 10, E exit 20, E exit 50", {"a": 50, "b": 10}),
    ],
)
@pytest.mark.heavy
def test_ends_pair_by_name_where_they_have_their_beginnings_names(tmp_path, halves, durations):
    events = [half(ph, int(ts), name, id=1) for ph, name, ts in map(str.split, halves.split(","))]
    run = stepscope.load(write(tmp_path / "t.json", events))
    assert dict(run.sql("SELECT name, duration_ns / 1e3 FROM host_events")) == durations


def test_arguments_and_names_that_only_look_special_are_not(tmp_path):
    events = [named("process_name", 1, "gpu-node-07: train.py --gpu 0")]
    for number in (1, 2):
        args = {"step_num": number, "rank": number}
        events += [
            half("X", number * 100, name, dur=dur, cat="trace", args=args) for name, dur in (("a", 9), ("b", 99))
        ]
    report = report_of(write(tmp_path / "t.json", events))
    assert [[each["duration_ms"] for each in rank["steps"]] for rank in report["ranks"]] == [[0.099, 0.1]]
