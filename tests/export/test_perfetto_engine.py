"""Perfetto's own engine loads both formats whole."""

import gzip
import json
from collections import Counter

import pytest
import torch
from support import shared
from support.export import EPOCH_NS, report_without_files, tables_of, write_job, write_nasty
from support.perfetto import ask_engine, read_trace, unpack_engine

import stepscope

pytestmark = pytest.mark.heavy
TRACES, needs_traces = shared("traces")
SHARED = (
    *("nv-recsys-2of128rank", "mi300-resnet18-train", "rocm-graph-replay", "mi210-gpu-only"),
    *("ascend-2rank/text/level1", "nsys-2gpu/mfu_2gpu_after.sqlite"),
)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    return unpack_engine(tmp_path_factory.mktemp("engine"))


def load_whole(engine, written, *queries):
    errors, counts, *answers = ask_engine(
        engine,
        written.path,
        "SELECT name, value FROM stats WHERE severity IN ('error', 'data_loss') AND value > 0",
        "SELECT (SELECT count(*) FROM slice WHERE dur >= 0), (SELECT count(*) FROM flow)",
        *queries,
    )
    assert errors == []
    assert counts == [(written.slices, written.flows)]
    return answers


def test_the_engine_does_drop_what_is_not_repaired(engine, tmp_path):
    events = [{"ph": "X", "name": "a", "pid": 1, "tid": 1, "ts": start, "dur": 10} for start in (0, 5)]
    (tmp_path / "t.json").write_text(json.dumps({"traceEvents": events}))
    query = "SELECT name FROM stats WHERE severity IN ('error', 'data_loss') AND value > 0"
    assert ask_engine(engine, tmp_path / "t.json", query) == [[("slice_drop_overlapping_complete_event",)]]


@pytest.mark.parametrize(("name", "prefix"), [("out.pftrace", "debug"), ("out.json", "args")])
def test_a_nasty_trace_keeps_every_nanosecond(engine, tmp_path, name, prefix):
    run = stepscope.load(write_nasty(tmp_path / "in"))
    slices, crossed = load_whole(
        engine,
        run.export(tmp_path / name),
        "SELECT coalesce(name, ''), ts, dur FROM slice WHERE category != 'memory'",
        f"""WITH launch AS (SELECT id, extract_arg(arg_set_id, '{prefix}.correlation_id') AS correlation FROM slice)
        SELECT count(*) FROM flow JOIN launch AS a ON a.id = slice_out JOIN launch AS b ON b.id = slice_in
        WHERE coalesce(a.correlation != b.correlation, true)""",
    )
    tables = tables_of(run)
    rows = tables["host_events"] + tables["device_events"]
    # JSON cannot hold the years between the ranks' clocks.
    closed = EPOCH_NS - 60_000 - (5_399_000 + 10**9) if prefix == "args" else 0
    assert Counter(each[1:] for each in slices) == Counter(
        (row["start_ns"] + 60_000 - closed * row["rank"], row["duration_ns"]) for row in rows
    )
    if prefix == "debug":  # the engine shows a name from JSON with its escapes as they are written
        assert Counter(each[0] for each in slices) == Counter(row["name"] for row in rows)
    assert crossed == [(0,)]


@pytest.mark.parametrize(("name", "prefix"), [("out.pftrace.gz", "debug"), ("out.json.gz", "args")])
def test_names_arguments_and_counters_show(engine, tmp_path, name, prefix):
    products, counters = load_whole(
        engine,
        stepscope.load(write_job(tmp_path / "in")).export(tmp_path / name),
        f"""SELECT process.name, thread.name, extract_arg(slice.arg_set_id, '{prefix}.input_shapes'), count(*)
        FROM slice JOIN thread_track ON track_id = thread_track.id JOIN thread USING (utid) JOIN process USING (upid)
        WHERE slice.name = 'aten::mm' GROUP BY upid, 2, 3 ORDER BY 1""",
        """SELECT process.name, max(value) FROM counter JOIN process_counter_track AS track ON track_id = track.id
        JOIN process USING (upid) WHERE track.name LIKE 'allocated bytes%' GROUP BY 1""",
    )
    assert products == [(f"Rank {rank}: python 10", "main", "[[2,3],[3,4]]", calls) for rank, calls in ((0, 3), (1, 5))]
    assert counters == [("Rank 0: memory", 1536), ("Rank 1: memory", 1536)]


def test_a_live_trace_loads_with_the_arrows_that_torch_drew(engine, tmp_path):
    model = torch.nn.TransformerEncoderLayer(16, 2, 32)
    optimizer = torch.optim.AdamW(model.parameters())
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(
        activities=activities,
        schedule=torch.profiler.schedule(wait=0, warmup=1, active=3, repeat=1),
        on_trace_ready=lambda done: done.export_chrome_trace(str(tmp_path / "t.json.gz")),
        record_shapes=True,
        with_stack=True,
        profile_memory=True,
    ) as profiler:
        for _ in range(4):
            with torch.profiler.record_function("forward"):
                loss = model(torch.randn(4, 2, 16)).sum()
            loss.backward()
            optimizer.step()
            profiler.step()
    run = stepscope.load(tmp_path / "t.json.gz")
    for name in ("out.pftrace", "out.json"):
        load_whole(engine, run.export(tmp_path / f"part.{name}", steps=2, python=False))
        load_whole(engine, run.export(tmp_path / name))
    assert report_without_files(stepscope.load(tmp_path / "out.json")) == report_without_files(run)

    document = json.loads(gzip.decompress((tmp_path / "t.json.gz").read_bytes()))
    drawn = [each["ts"] for each in document["traceEvents"] if (each.get("cat"), each["ph"]) == ("fwdbwd", "s")]
    sources = [source["start"] for source, _ in read_trace(tmp_path / "out.pftrace")[1]]
    assert len(drawn) > 100
    assert sorted(sources) == sorted(document["baseTimeNanoseconds"] + round(ts * 1000) for ts in drawn)


@needs_traces
@pytest.mark.parametrize("folder", SHARED)
def test_real_traces_load_and_come_back_the_same(engine, tmp_path, folder):
    run = stepscope.load(TRACES / folder)
    for name in ("out.pftrace", "out.json"):
        load_whole(engine, run.export(tmp_path / name))
    for path in (tmp_path / "out.json", run.export(tmp_path / "out.db").path):
        assert report_without_files(stepscope.load(path)) == report_without_files(run)
