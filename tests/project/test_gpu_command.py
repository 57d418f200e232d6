"""`python -m benchmarks.gpu`, rehearsed on the CPU."""

import json
import os
import re
import sys
import time
import zipfile

import pytest
from support import ROOT, execute, kinds, report_of

pytestmark = pytest.mark.heavy


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    import benchmarks.gpu.runner

    return benchmarks.gpu


def command(*words):
    return execute(sys.executable, "-m", "benchmarks.gpu", *words, cwd=ROOT)


def outcomes(folder):
    return dict(re.findall(r"^== (\S+): ([^(\n]*\w)", (folder / "summary.txt").read_text(), re.M))


def test_the_pairs_come_with_their_savings(gpu, tmp_path):
    result = command(tmp_path / "out", "--rehearse", "--only", "pairs")
    assert result.returncode == 0, result.stdout
    assert sorted(os.listdir(tmp_path / "out")) == ["log.txt", "pairs.zip", "summary.txt"]

    zipfile.ZipFile(tmp_path / "out/pairs.zip").extractall(tmp_path)
    for name in gpu.parts.PAIRS:
        measured = json.loads((tmp_path / "pairs" / name / "about.json").read_text())["measured"]
        assert measured["saving_ms"] == pytest.approx(measured["step_ms"]["before"] - measured["step_ms"]["after"])
        for side in ("before", "after"):
            assert [step["step"] for step in report_of(tmp_path / "pairs" / name / side)["ranks"][0]["steps"]] == [
                10,
                11,
                12,
            ]
    assert "input_bound" in kinds(report_of(tmp_path / "pairs/loader/before"), "findings")


@pytest.mark.parametrize("chosen", [("tests", "cost/monitor", "cost/window"), ("cost/lasting",), ("samples",)])
def test_the_other_parts_pass(gpu, tmp_path, chosen):
    result = command(tmp_path, "--rehearse", "--only", *chosen)
    names = [part.name for part in gpu.parts.choose(tmp_path, "cpu", chosen) if not part.repeats]
    assert (result.returncode, outcomes(tmp_path)) == (0, dict.fromkeys(["machine", *names], "passed")), result.stdout


def test_a_part_that_fails_or_hangs_stops_no_other_and_leaves_no_process(gpu, tmp_path):
    pid, part = tmp_path / "hangs" / "pid", gpu.parts.Part
    pid.parent.mkdir()
    hangs = f"""import os, signal, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
if not os.fork(): open({str(pid)!r}, "w").write(str(os.getpid()))
time.sleep(99)"""
    parts = [
        part("flaky", ["-c", "exit(1)"], 2),
        part("again", ["-c", ""], 2, repeats="flaky"),
        part("hangs", ["-c", hangs], 1),
        part("not again", ["-c", ""], 1, repeats="hangs"),
        part("fails", ["-c", "exit(3)"], 4),
        part("spare", ["-c", "print('last words')"]),
    ]
    began = time.monotonic()
    assert not gpu.runner.Runner(tmp_path / "out", tmp_path, os.environ, 18).run_all(parts)

    assert time.monotonic() - began < 18
    assert outcomes(tmp_path / "out") == {
        "flaky": "failed with status 1",
        "again": "passed",
        "hangs": "ran out of time",
        "fails": "failed with status 3",
        "spare": "passed",
    }
    assert (tmp_path / "out/summary.txt").read_text().endswith("last words\nFailed: hangs, fails\n")
    assert zipfile.ZipFile(tmp_path / "out/hangs.zip").namelist() == ["hangs/pid"]
    assert execute("ps", "-o", "stat=", "-p", pid.read_text()).stdout[:1] in ("", "Z")


def test_a_folder_in_use_is_refused(tmp_path):
    (tmp_path / "summary.txt").write_text("mine")
    assert (command(tmp_path, "--rehearse").returncode, (tmp_path / "summary.txt").read_text()) == (2, "mine")
