"""Plain dumps of the flight recorder."""

import gzip
import json
import os
import pickle
import shutil

import pytest
from support import cli, kinds, op, report_of, shared, write

import stepscope

REAL, needs_real = shared("traces/nccl-flight-recorder")
GROUPS = {"0": [0, 1, 2, 3], "1": [0, 1], "2": [2, 3], "3": [1, 2]}


def call(name, number, done=False, group="0", size=4, backend="nccl", **more):
    p2p = name.startswith(("send", "recv"))
    return {
        "process_group": (group, "default_pg" if group == "0" else "undefined"),
        "pg_id": int(group),
        "profiling_name": f"{backend}:{name}",
        "collective_seq_id": 0 if p2p else number,
        "p2p_seq_id": number if p2p else 0,
        "is_p2p": p2p,
        "state": "completed" if done and backend == "nccl" else "scheduled",
        "retired": done,
        "input_sizes": [[size]],
        "input_dtypes": ["Float"],
        "frames": [
            {"filename": "/env/site-packages/torch/distributed/distributed_c10d.py", "line": 9, "name": name},
            {"filename": "train.py", "line": 40, "name": "main"},
        ],
    } | more


def done(count, first=1, **more):
    return [call("all_reduce", number, True, **more) for number in range(first, first + count)]


def dumps(folder, by_rank, form=pickle.dumps, first_record=0):
    for rank, calls in by_rank.items():
        groups = {name: {"name": name, "ranks": str(ranks)} for name, ranks in GROUPS.items() if rank in ranks}
        if any(each["profiling_name"].startswith("gloo") for each in calls):
            groups = {"": {"name": "", "ranks": "[]"}}
        entries = [each | {"record_id": first_record + n, "time_created_ns": 1 + n} for n, each in enumerate(calls)]
        (folder / f"trace_{rank}").write_bytes(form({"version": "2.10", "pg_config": groups, "entries": entries}))
    return folder


def verdict(folder):
    report = report_of(folder)
    assert kinds(report, "findings") == ["hang"]
    states = {rank: each["state"] for each in report["hangs"][0]["standings"] for rank in each["ranks"]}
    return {rank: states[rank] for rank in report["findings"][0]["ranks"]}, report["findings"][0]["evidence"]


WAITING = [*done(2), call("all_reduce", 3)]


@needs_real
@pytest.mark.parametrize(
    ("job", "culprits", "wait"),
    [
        ("lock_gil_1st", {9: "absent", 14: "absent"}, "Ranks 8, 10-13, 15 waited in nccl:all_to_all #45265"),
        ("gpu_error_1st", {12: "device_stopped", 14: "device_stopped"}, "Ranks 13-15 waited in nccl:all_to_all #20537"),
    ],
)
def test_the_injected_ranks_are_found(job, culprits, wait):
    found, evidence = verdict(REAL / job)
    assert found == culprits and wait in evidence


@needs_real
def test_one_dump_blames_no_other_rank_and_tells_its_own_by_its_groups(tmp_path):
    found, evidence = verdict(shutil.copy(REAL / "lock_gil_1st" / "_dump_8", tmp_path / "dump_31337"))
    assert found == {8: "waiting"} and "no dump of ranks 0-7, 9-15" in evidence


@needs_real
def test_two_jobs_are_not_blended():
    report = report_of(REAL)
    assert kinds(report) == ["mixed_jobs"] and report["findings"] == report["hangs"] == []


@pytest.mark.parametrize(
    "form",
    [pickle.dumps, lambda d: json.dumps(d, sort_keys=True).encode(), lambda d: gzip.compress(pickle.dumps(d, 2))],
)
def test_the_absent_rank_in_each_form(tmp_path, form):
    found, evidence = verdict(dumps(tmp_path, {0: WAITING, 1: WAITING, 2: done(2), 3: WAITING}, form))
    assert found == {2: "absent"}
    assert "Ranks 0-1, 3 waited in nccl:all_reduce #3 of the default group for rank 2" in evidence
    assert "called at train.py(40): main" in evidence


CASES = {
    "a rank without a dump": ({0: WAITING, 1: WAITING, 3: WAITING}, {2: "no_dump"}),
    "a chain": (
        {0: WAITING, 1: [*done(2), call("broadcast", 1, group="3")], 2: [*done(2), call("barrier", 1, group="2")]}
        | {3: done(2)},
        {3: "absent"},
    ),
    "a receive": (
        {0: WAITING, 1: WAITING, 2: [*done(2), call("recv 0<-1", 1, group="2")], 3: done(2)},
        {3: "absent"},
    ),
    "two receives": (
        {0: WAITING, 1: WAITING}
        | {2: [*done(2), call("recv 0<-1", 1, group="2")], 3: [*done(2), call("recv 1<-0", 1, group="2")]},
        {2: "deadlocked", 3: "deadlocked"},
    ),
    "another call": ({0: WAITING, 1: [*done(2), call("broadcast", 3)], 2: WAITING, 3: WAITING}, {1: "mismatched"}),
    "another size": (
        {0: WAITING, 1: WAITING, 2: WAITING, 3: [*done(2), call("all_reduce", 3, size=5)]},
        {3: "mismatched"},
    ),
    "a ring that has lost the group": (
        {0: WAITING, 1: done(20, 500, group="1"), 2: WAITING, 3: WAITING},
        {1: "absent"},
    ),
    "all have entered": (dict.fromkeys(range(4), WAITING), dict.fromkeys(range(4), "waiting")),
    "gloo": (
        {0: done(2, backend="gloo"), 1: [*done(2, backend="gloo"), call("barrier", 3, backend="gloo")]},
        {0: "absent"},
    ),
    "gloo after its timeout": ({0: done(3, backend="gloo"), 1: done(2, backend="gloo")}, {1: "absent"}),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.heavy
def test_who_is_named(tmp_path, case):
    by_rank, culprits = CASES[case]
    assert verdict(dumps(tmp_path, by_rank, first_record=7000))[0] == culprits


BATCH = [call("send 0->1", 1), call("recv 0<-1", 1), call("coalesced", 0, True, is_p2p=True, p2p_seq_id=1)]
HEALTHY = {
    "all ended": dict.fromkeys(range(4), done(3)),
    "gloo": dict.fromkeys(range(4), done(3, backend="gloo")),
    "a batch that ended": {0: done(3) + BATCH, 1: done(3), 2: done(3), 3: done(3)},
    "taken at different times": {0: WAITING} | {rank: [*done(9), call("all_reduce", 10)] for rank in (1, 2, 3)},
    "gloo at different times": {0: done(3, backend="gloo"), 1: done(9, backend="gloo")},
}


@pytest.mark.parametrize("case", HEALTHY)
def test_dumps_of_a_healthy_job(tmp_path, case):
    report = report_of(dumps(tmp_path, HEALTHY[case]))
    assert report["findings"] == [] and report["checks"][0]["kind"] == "hang"


def test_a_pickle_that_names_a_global_is_refused(tmp_path):
    (tmp_path / "trace_0").write_bytes(pickle.dumps({"pg_config": {}, "entries": [os.getcwd]}))
    result = cli("report", tmp_path)
    assert result.returncode == 2 and "only plain data" in result.stderr


def test_a_damaged_dump_is_reported_and_the_rest_is_used(tmp_path):
    dumps(tmp_path, {0: WAITING, 1: WAITING, 2: done(2), 3: WAITING})
    (tmp_path / "trace_3").write_bytes((tmp_path / "trace_3").read_bytes()[:200])
    report = report_of(tmp_path)
    assert kinds(report) == ["unreadable_file"] and report["findings"][0]["ranks"] == [2]


@pytest.mark.parametrize("value", [None, "x\x1b[2J[red]", -1, 1e400, [[None]], {"a": []}, 10**30])
def test_any_field_may_hold_anything(tmp_path, value):
    odd = [
        call("all_reduce", 3) | {key: value} for key in call("", 0) if key not in ("process_group", "profiling_name")
    ]
    text = str(stepscope.load(dumps(tmp_path, {0: done(2) + odd, 1: done(2)})).report())
    assert "The job hangs" in text and "\x1b" not in text


@pytest.mark.heavy
def test_other_commands(tmp_path):
    folder = tmp_path / "in"
    folder.mkdir()
    dumps(folder, {0: WAITING, 1: WAITING, 2: done(2), 3: WAITING})
    result = cli("summary", folder)
    assert result.returncode == 2 and "stepscope report reads its flight-recorder dumps" in result.stderr
    assert "ranks 0-3; hang" in cli("analyse", folder, "-o", tmp_path / "out").stdout


def test_an_export_never_replaces_a_dump_among_its_inputs(tmp_path):
    (tmp_path / "job").mkdir()
    dumps(tmp_path / "job", {0: done(2)})
    (dump,) = (tmp_path / "job").iterdir()
    write(tmp_path / "job" / "trace.json", [op("aten::mm", 0, 9)])
    with pytest.raises(stepscope.StepscopeError, match="is an input"):
        stepscope.load(tmp_path / "job").export(dump, format="db", force=True)
