"""Paddle's interface over torch here, and over real Paddle in a job."""

import itertools
import json
import re
import sys
import time

import pytest
import torch
from support import JOBS, execute, kinds, report_of
from support.compat import names, reported, steps_in, work

import stepscope
from stepscope.batch.adapters.paddle_tables import tables
from stepscope.compat.paddle import (
    Profiler,
    ProfilerState,
    ProfilerTarget,
    RecordEvent,
    SortedKeys,
    SummaryView,
    TracerEventType,
    export_chrome_tracing,
    export_protobuf,
    make_scheduler,
)

pytestmark = pytest.mark.heavy

CLOSED, READY, RECORD, LAST = ProfilerState


def train(profiler, count):
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
    with profiler:
        for _ in range(count):
            with RecordEvent("mine"):
                work()
            optimizer.step()
            profiler.step()
    return profiler


def test_the_scheduler_cycles():
    scheduler = make_scheduler(closed=1, ready=1, record=2, repeat=2, skip_first=1)
    assert [scheduler(step).value for step in range(11)] == [0, 0, 1, 2, 3, 0, 1, 2, 3, 0, 0]
    with pytest.warns(UserWarning, match="ready=0"):
        assert make_scheduler(closed=0, ready=0, record=1)(10**9) == LAST
    for bad in ({"record": 0}, {"closed": -1}, {"repeat": 0.5}):
        with pytest.raises(ValueError, match=next(iter(bad))):
            make_scheduler(**{"closed": 1, "ready": 1, "record": 1} | bad)
    assert [Profiler(scheduler=(2, 4)).scheduler(step) for step in range(5)] == [CLOSED, READY, RECORD, LAST, CLOSED]


@pytest.mark.parametrize("scheduler", ["2:4", 3, (1, 2, 3), (4, 2), (1, None), lambda step: "yes"])
def test_an_invalid_scheduler_is_refused(scheduler):
    with pytest.raises(ValueError, match=r"scheduler|holds no step|no ProfilerState"):
        Profiler(scheduler=scheduler)


def test_the_default_handler_writes_json_and_the_constructor_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    unpatched = torch.optim.SGD([torch.ones(1)]).step.__func__, torch.utils.data.dataloader._BaseDataLoaderIter.__next__
    with pytest.warns(UserWarning, match="GPU cannot be profiled"):
        profiler = Profiler(targets=[ProfilerTarget.CPU, ProfilerTarget.GPU], scheduler=(1, 3))
    assert not list(tmp_path.iterdir())
    train(profiler, 5)

    (path,) = tmp_path.glob("profiler_log/*.json")
    assert re.fullmatch(r"host_.+pid_\d+_rank0_time_\d{4}(_\d\d){5}_\d{6}\.paddle_trace\.json", path.name)
    assert {"ProfileStep#1", "ProfileStep#2", "mine", "Optimizer.step#SGD.step"} <= set(names(path))
    assert reported(tmp_path / "profiler_log") == {0: [1, 2]}
    assert unpatched == (torch.optim.SGD.step, torch.utils.data.dataloader._BaseDataLoaderIter.__next__)


def test_leaving_record_for_any_state_delivers_and_a_second_stop_does_not(tmp_path):
    states, seen = [RECORD, CLOSED, RECORD, RECORD, READY, LAST, RECORD, RECORD], []

    def handler(profiler):
        time.sleep(0.05)
        seen.append(profiler.step_num)
        profiler.export(tmp_path / f"{profiler.step_num}.json")

    profiler = train(Profiler(scheduler=lambda step: states[step].value, on_trace_ready=handler), 7)
    profiler.stop()
    assert seen == [1, 4, 6, 7]
    assert [steps_in(tmp_path / f"{step}.json") for step in seen] == [[0], [2, 3], [5], [6, 7]]


def test_without_a_scheduler_it_records_until_stop_and_can_start_again(tmp_path):
    profiler = train(train(Profiler(on_trace_ready=export_chrome_tracing(tmp_path, "w")), 2), 1)
    assert len(list(tmp_path.glob("w_time_*.paddle_trace.json"))) == 2
    assert (reported(tmp_path), profiler.step_num) == ({0: [0, 1, 2]}, 3)


def test_paddles_launcher_puts_the_rank_in_the_name(tmp_path, monkeypatch):
    monkeypatch.setenv("PADDLE_TRAINER_ID", "3")
    monkeypatch.setenv("PADDLE_TRAINERS_NUM", "4")
    train(Profiler(on_trace_ready=export_chrome_tracing(tmp_path, "w")), 1)
    assert (len(list(tmp_path.glob("w_rank3_time_*.json"))), reported(tmp_path)) == (1, {3: [0]})


def test_protobuf_is_perfettos_and_the_trace_can_be_exported_again(tmp_path):
    profiler = train(Profiler(scheduler=(0, 2), on_trace_ready=export_protobuf(tmp_path / "out", "w")), 2)
    (path,) = tmp_path.glob("out/w_time_*.paddle_trace.pb")
    stepscope.load(tmp_path / "out").export(tmp_path / "own.pftrace")
    assert path.read_bytes()[0] == (tmp_path / "own.pftrace").read_bytes()[0] and b"aten::mm" in path.read_bytes()
    assert reported(tmp_path / "out") == {0: [0, 1]}
    assert "unreadable_file" not in kinds(report_of(tmp_path / "out"))

    for _ in range(2):
        profiler.export(tmp_path / "again.json")
    assert steps_in(tmp_path / "again.json") == [0, 1]
    with pytest.raises(ValueError, match="format"):
        profiler.export(tmp_path / "a.csv", "csv")


def test_summary_and_export_say_that_there_is_no_trace_yet(tmp_path, caplog):
    profiler = Profiler()
    profiler.summary()
    profiler.export(tmp_path / "a.json")
    assert caplog.text.count("has no trace") == 2 and not list(tmp_path.iterdir())
    with pytest.raises(ValueError, match="time_unit"):
        profiler.summary(time_unit="h")


def rows(text, title):
    """The cells of a table's rows."""
    return [re.split(r"\s{2,}", line.strip()) for line in text.partition(title)[2].split("\n\n")[0].splitlines()[3:]]


def test_summary_prints_tables_and_event_types_set_the_phase(tmp_path, capsys):
    @RecordEvent("load", TracerEventType.Dataloader)
    def load():
        time.sleep(0.02)

    with Profiler(on_trace_ready=lambda _: None, profile_memory=True) as profiler:
        for _ in range(2):
            load()
            event = RecordEvent('größe "[bold]"')
            event.begin()
            work()
            event.end()
            event.end()
            with pytest.warns(UserWarning, match="only with the types"), RecordEvent("no", TracerEventType.Kernel):
                pass
            profiler.step()
    profiler.summary(sorted_by=SortedKeys.CPUMax, time_unit="us")

    text = capsys.readouterr().out
    assert [row[:2] for row in rows(text, "UserDefined Summary") if ">" not in row[0]] == [
        ["load", "2"],
        ['größe "[bold]"', "2"],
    ]
    assert ["aten::mm", "2"] in [row[:2] for row in rows(text, "Operator Summary")]
    name, total, *_ = rows(text, "Model Summary")[0]
    assert name == "Dataloader" and float(total.replace(",", "")) > 40_000
    assert rows(text, "Memory Summary")[0][:2] == ["cpu", "6"]
    profiler.summary(views=SummaryView.UDFView, op_detail=False)
    assert re.findall(r"\w+ Summary|  >", capsys.readouterr().out) == ["UserDefined Summary"]


def test_every_sort_key_detail_thread_and_unit(tmp_path):
    from support import kernel, launch, op, step, write

    # Each measure puts another operator first, and the device reverses the host.
    host = {"total": [30] * 5, "mean": [50, 10, 60], "max": [1, 1, 70], "min": [35, 36]}
    device = dict(zip(host, reversed(host.values()), strict=True))
    host["mean"], device["max"] = [55, 20, 60], [55, 20, 60]
    events, numbers = [step(0, 0, 5000), op("elsewhere", 0, 5, tid=11)], itertools.count(1)
    for name in host:
        for on_host, on_device in itertools.zip_longest(host[name], device[name]):
            if on_host is None:
                continue
            start = 200 * (number := next(numbers))
            events += [op(name, start, on_host), launch(number, start, 0.5)]
            events += [kernel(f"k_{name}", start + 1, on_device, number)] if on_device else []
    run = stepscope.load(write(tmp_path / "a.json", events))
    views = [view.name for view in SummaryView]

    for side, title in (("host", "Operator Summary (CPU)"), ("device", "Kernel Summary (GPU)")):
        for column, measure in enumerate(("total", "mean", "max", "min"), 2):
            table = rows(tables(run, f"{side}_{measure}", "us", False, False, views), title)
            figures = [float(row[column]) for row in table]
            assert len(figures) >= 4 and figures == sorted(figures, reverse=measure != "min")
            assert side == "device" or table[-(measure == "min")][0] == measure
    for unit, total in (("s", "0.000150"), ("ms", "0.150"), ("us", "150.0"), ("ns", "150,000")):
        assert rows(tables(run, "host_total", unit, False, False, views), "Operator Summary")[0][:3] == [
            "total",
            "5",
            total,
        ]
    for detail, by_thread in itertools.product((False, True), repeat=2):
        text = tables(run, "host_total", "ms", detail, by_thread, views)
        assert ("> cudaLaunchKernel" in text, "thread 11" in text) == (detail, by_thread)
        assert "Device Summary" in text and "nothing for MemoryManipulationView, UDFView, MemoryView" in text


def test_timer_only_gives_step_info_and_a_closing_table_and_no_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    loader = torch.utils.data.DataLoader(range(48), batch_size=4, collate_fn=lambda _: time.sleep(0.01))
    with Profiler(timer_only=True) as profiler:
        for _ in loader:
            profiler.step(num_samples=4)
        info = profiler.step_info("images")
        assert profiler.step_info("images") == ""
    pattern = r" reader_cost: (\d\.\d{5}) s batch_cost: (\d\.\d{5}) s ips: (\d+\.\d{3}) images/s"
    reader, batch, ips = map(float, re.fullmatch(pattern, info).groups())
    assert 0.01 <= reader <= batch and ips == pytest.approx(4 / batch, rel=0.01)
    assert re.search(r"Reader Ratio.*IPS Unit: images/s.*reader_cost.*batch_cost.*ips", capsys.readouterr().out, re.S)
    assert not list(tmp_path.iterdir())


def test_a_loader_inside_a_loader_is_timed_once():
    class Outer(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(torch.utils.data.DataLoader(range(4), collate_fn=lambda _: time.sleep(0.01) or 0))

    with Profiler(timer_only=True) as profiler:
        for _ in torch.utils.data.DataLoader(Outer()):
            profiler.step()
        reader, batch, _ = map(float, re.findall(r"\d+\.\d+", profiler.step_info()))
    assert 0.01 <= reader <= batch


def test_a_summary_that_fails_is_logged(tmp_path, caplog):
    with Profiler(scheduler=(0, 1), on_trace_ready=export_chrome_tracing(tmp_path)) as profiler:
        profiler.step()
    next(tmp_path.glob("*.json")).unlink()
    profiler.summary()
    assert "cannot print the summary" in caplog.text


def test_real_paddle(tmp_path):
    done = execute(sys.executable, JOBS / "compat_paddle.py", tmp_path)
    assert done.returncode == 0, done.stderr

    for folder, ending in (("json", "json"), ("pb", "pb")):
        assert len(list(tmp_path.glob(f"{folder}/w_time_*.paddle_trace.{ending}"))) == 2
        assert reported(tmp_path / folder) == {0: [2, 3, 6, 7]}
        assert not {"unreadable_file", "duplicate_trace"} & set(kinds(report_of(tmp_path / folder)))
    assert reported(tmp_path / "again.pb") == reported(tmp_path / "again.json") == {0: [6, 7]}
    found = {
        event.get("name", "").partition("[")[0]
        for event in json.loads((tmp_path / "again.json").read_text())["traceEvents"]
    }
    assert {"ProfileStep#6", "Optimization Step", "ours", "theirs"} <= found
    assert [row[0] for row in rows(done.stdout, "Model Summary")] == [
        *("Dataloader", "Forward", "Backward", "Optimization", "Others")
    ]
    assert ["ours", "2"] in [row[:2] for row in rows(done.stdout, "UserDefined Summary")]
    assert re.search(r" reader_cost: \S+ s batch_cost: \S+ s ips: \S+ images/s", done.stdout)
    assert "aten::neg" in names(next(tmp_path.glob("torch/*.json")))
