"""The Paddle backend, with real Paddle."""

import gzip
import importlib.util
import json
import sys
from urllib.parse import unquote

import pytest
from support import JOBS, captures, execute, kinds, manifests, operators_of, report_of

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(not importlib.util.find_spec("paddle"), reason="needs Paddle, which `make test-all` installs"),
]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("paddle")
    return folder, execute(sys.executable, JOBS / "paddle_job.py", folder, cwd=folder)


def events(folder, first_step):
    trace = json.loads(gzip.decompress(next(folder.glob(f"*/step{first_step}.paddle_trace.json.gz")).read_bytes()))
    return [event for event in trace["traceEvents"] if event.get("ph") in ("X", "i")]


def names(folder, first_step, category):
    found = [event["name"].rpartition("[")[0] for event in events(folder, first_step) if event["cat"] == category]
    return [unquote(name.removeprefix("stepscope%")) for name in found]


def test_the_losses_are_unchanged(job):
    folder, result = job
    losses = [line for line in result.stdout.splitlines() if line.startswith("[0.")]
    assert len(losses) == 6 and len(set(losses)) == 1, result.stderr
    assert not (folder / "profiler_log").exists() and "stepscope cannot" not in result.stderr


def test_the_default_backend_picks_paddle_and_records_exactly_the_steps(job):
    folder = job[0] / "default"
    assert captures(folder) == [("complete", [102, 103]), ("complete", [105])]
    assert names(folder, 102, "ProfileStep") == ["ProfileStep#102", "ProfileStep#103"]
    assert sorted(names(folder, 102, "PythonUserDefined")) == ['größe "2"', 'größe "3"', "stepscope::stop"]
    assert len(names(folder, 102, "Optimization")) == len(names(folder, 102, "Backward")) == 2
    assert (manifests(folder)[0]["device"], manifests(folder)[0]["versions"]["paddle"]) == ("cpu", "3.3.1")


def test_json_and_protobuf_come_from_one_recording(job):
    folder = job[0] / "both"
    assert manifests(folder)[0]["captures"][0]["files"] == ["step1.paddle_trace.json.gz", "step1.paddle_trace.pb"]
    protobuf = next(folder.glob("*/*.pb")).read_bytes()
    assert all(name.encode() in protobuf for name in ["ProfileStep#1", *names(folder, 1, "Operator")])
    assert "Allocate" in {event["cat"] for event in events(folder, 1)}


@pytest.mark.parametrize(("run", "numbers", "ending"), [("default", [102, 103, 105], "json.gz"), ("both", [1], "pb")])
def test_the_run_folder_reports(job, run, numbers, ending):
    report = report_of(job[0] / run)
    (rank,) = report["ranks"]
    assert [(step["step"], step["complete"]) for step in rank["steps"]] == [(number, True) for number in numbers]
    assert all(step["phases_ms"][phase] > 0 for step in rank["steps"] for phase in ("forward", "backward", "optimizer"))
    assert all(file.endswith(ending) for file in rank["files"])
    assert set(kinds(report)) <= {"uneven_steps", "no_shapes", "uncounted_flops"}
    assert operators_of(job[0] / run)[f'größe "{numbers[0] % 100}"']["calls"] == 1


def test_ranges_that_cross_do_not_cost_the_trace(job):
    assert captures(job[0] / "crossing") == [("complete", [1, 2, 3])]
    assert {"crosses", "roams", "never ends"} <= set(names(job[0] / "crossing", 1, "PythonUserDefined"))
    assert [step["step"] for step in report_of(job[0] / "crossing")["ranks"][0]["steps"]] == [1, 2, 3]


def test_the_jobs_own_paddle_profiler_takes_over(job):
    assert captures(job[0] / "rival") == [("cut_short", [1]), ("complete", [5])]
    steps = report_of(job[0] / "rival")["ranks"][0]["steps"]
    assert [(step["step"], step["state"]) for step in steps] == [(1, "complete"), (2, "cut_off"), (5, "complete")]
    assert len(list(job[0].glob("theirs/*.json"))) == 1


def test_sigterm_saves_the_window_and_then_reaches_paddles_native_handler(job):
    folder, result = job
    assert (captures(folder / "warming"), captures(folder / "terminated")) == ([], [("cut_short", [1])])
    assert result.returncode == -15 and "Termination signal" in result.stdout
