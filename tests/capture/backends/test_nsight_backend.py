"""The Nsight backend and `stepscope run --nsys`, with real nsys and NVTX."""

import importlib.util
import os
import re
import shutil
import signal
import sqlite3
import subprocess
import sys

import pytest
from support import JOBS, STEPSCOPE, captures, cli, execute, manifests, nsys_path

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(
        not shutil.which("nsys", path=nsys_path()) or not importlib.util.find_spec("nvtx"),
        reason="needs nvtx and nsys, which `make test-all` installs where it finds micromamba",
    ),
]

MARKED = """
import sys, stepscope
with stepscope.Profiler(sys.argv[1], "2:4,6:7", backend="nsight") as profiler:
    for number in range(9):
        with stepscope.mark(f'größe "{number}"', color="olive", domain="mine", category="kind"):
            handle = stepscope.start_mark("line\\nbreak", color="#ff0000", category=7)
        handle.end()
        stepscope.mark("odd", color="no such colour")(lambda: None)()
        profiler.step()
print("trained")
"""


@pytest.fixture(autouse=True)
def nsys_on_path(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", nsys_path())
    monkeypatch.chdir(tmp_path)


def ranges(export):
    """Text, colour, domain, category, process and length of each NVTX range."""
    with sqlite3.connect(export) as connection:
        text = "coalesce(text, (SELECT value FROM StringIds WHERE id = textId))"
        columns = f"eventType, {text}, color, domainId, category, globalTid >> 24, end - start"
        rows = connection.execute(f"SELECT {columns} FROM NVTX_EVENTS ORDER BY start").fetchall()
    domains = {row[3]: row[1] for row in rows if row[0] == 75}
    categories = {row[3:5]: row[1] for row in rows if row[0] == 33}
    return [
        (name, color, domains.get(domain), categories.get((domain, category), category), process, length)
        for kind, name, color, domain, category, process, length in rows
        if kind == 60
    ]


def steps(rows):
    return [int(row[0].partition("#")[2]) for row in rows if row[0].startswith("ProfilerStep#")]


def by_hand(tmp_path, *options):
    (tmp_path / "job.py").write_text(MARKED)
    start = [
        "nsys",
        "profile",
        "-t",
        "nvtx",
        "-s",
        "none",
        "--cpuctxsw=none",
        "--export=sqlite",
        "-o",
        tmp_path / "out",
    ]
    return execute(*start, "-c", "nvtx", "-p", "stepscope::window@*", *options, sys.executable, "job.py", "run")


def test_each_window_is_a_capture_range_with_styled_marks(tmp_path):
    result = by_hand(tmp_path, "--capture-range-end=repeat")

    assert result.returncode == 0 and "trained" in result.stdout
    first, second = ranges(tmp_path / "out.1.sqlite"), ranges(tmp_path / "out.2.sqlite")
    assert (steps(first), steps(second)) == ([2, 3], [6])
    styles = {row[0]: row[1:4] for row in second}
    assert styles['größe "6"'] == (0x808000, "mine", "kind")
    assert styles["stepscope%line%0Abreak"] == (0xFF0000, None, 7) and "odd" in styles
    assert captures(tmp_path / "run") == [("complete", [2, 3]), ("complete", [6])]


def test_an_nsys_that_would_kill_the_job_is_given_no_range(tmp_path):
    result = by_hand(tmp_path)
    assert result.returncode == 0 and "trained" in result.stdout
    assert "--capture-range-end=repeat" in manifests(tmp_path / "run")[0]["captures"][0]["reason"]


def test_run_records_an_unmodified_job_and_keeps_its_streams_and_status(tmp_path):
    (tmp_path / "job.py").write_text(
        "import sys, torch\n"
        "model = torch.nn.Linear(2, 2)\n"
        "optimizer = torch.optim.SGD(model.parameters())\n"
        "for _ in range(9):\n"
        "    model(torch.ones(2)).sum().backward()\n"
        "    optimizer.step()\n"
        "print(input(), sys.argv[1:]); print('err', file=sys.stderr); sys.exit(7)"
    )
    result = cli("run", "--nsys-reports", "-o", "100% run", "--steps", "2:4/4", "job.py", "-o", "%p", input="typed\n")

    assert (result.returncode, result.stdout) == (7, "typed ['-o', '%p']\n")
    folder = tmp_path / "100% run" / manifests(tmp_path / "100% run")[0]["options"]["nsys_folder"]
    exports = sorted(folder.glob("*.sqlite"))
    assert [steps(ranges(export)) for export in exports] == [[2, 3], [6, 7]]
    assert "stepscope::backward" in [row[0] for row in ranges(exports[0])]
    assert result.stderr.startswith("err\n") and "Step time" in result.stderr
    assert re.findall(r"/(report\.\d\.[\w-]+)$", result.stderr, re.MULTILINE) == [
        f"report.{number}.{kind}" for number in (1, 2) for kind in ("nsys-rep", "sqlite")
    ]


TRAINING = """
import os, torch
weight = torch.ones(1, requires_grad=True)
optimizer = torch.optim.SGD([weight])
for _ in range(9):
    weight.sum().backward()
    optimizer.step()
print(os.environ["HF_TOKEN"])
"""


def test_nothing_that_is_kept_holds_the_jobs_variables_or_arguments(tmp_path):
    (tmp_path / "job.py").write_text(TRAINING)
    words = "run", "--nsys", "-o", "run", "--steps", "2:4/4", "job.py", "--key=hf_argument"
    result = cli(*words, env={"HF_TOKEN": "hf_variable"})

    assert (result.returncode, result.stdout) == (0, "hf_variable\n") and "Step time" in result.stderr
    (folder,) = tmp_path.glob("run/nsys_*")
    assert sorted(path.name for path in folder.iterdir()) == ["nsys.log", "report.1.sqlite", "report.2.sqlite"]
    assert [steps(ranges(export)) for export in sorted(folder.glob("*.sqlite"))] == [[2, 3], [6, 7]]
    assert folder.stat().st_mode == folder.parent.stat().st_mode
    for path in filter(os.path.isfile, tmp_path.glob("run/**/*")):
        assert not re.search(rb"hf_variable|hf_argument|\bPATH=", path.read_bytes()), path


def test_a_report_without_an_export_is_kept_for_its_owner_alone(tmp_path):
    (tmp_path / "job.py").write_text(TRAINING)
    result = cli("run", "--nsys-options=--export=none", "-o", "run", "--steps", "2:4", "job.py", env={"HF_TOKEN": "x"})
    (report,) = tmp_path.glob("run/nsys_*/*.nsys-rep")
    assert f"{report.name} holds environment variables" in result.stderr and not report.parent.stat().st_mode & 0o077


def test_a_rank_that_finishes_first_does_not_cut_off_the_other(tmp_path):
    (tmp_path / "job.py").write_text(
        "import multiprocessing, time, stepscope\n"
        "def rank(number, barrier):\n"
        "    with stepscope.Profiler('run', '1:3', backend='nsight') as profiler:\n"
        "        for _ in range(4):\n"
        "            barrier.wait(); time.sleep(0.4 * number); profiler.step()\n"
        "if __name__ == '__main__':\n"
        "    spawn = multiprocessing.get_context('spawn'); barrier = spawn.Barrier(2)\n"
        "    for number in range(2): spawn.Process(target=rank, args=(number, barrier)).start()\n"
        "    for child in multiprocessing.active_children(): child.join()\n"
    )
    assert cli("run", "--nsys", "-o", "run", "job.py").returncode == 0
    (export,) = tmp_path.glob("run/nsys_*/*.sqlite")
    rows = [row for row in ranges(export) if row[0].startswith("ProfilerStep#")]
    assert sorted(steps(rows)) == [1, 1, 2, 2] and max(row[5] for row in rows) < 30e9


def test_two_gloo_ranks_under_nsys_give_both_ranks_steps(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", JOBS / "ddp.py", tmp_path / "a"]
    result = cli("run", "--nsys", "-o", "run", "--steps", "3:6", "--", *torchrun)
    assert result.returncode == 0 and len(result.stdout.splitlines()) == 2, result.stderr
    (export,) = tmp_path.glob("run/nsys_*/*.sqlite")
    assert sorted(steps(ranges(export))) == [3, 3, 4, 4, 5, 5]


@pytest.mark.parametrize(
    ("send", "number"), [(os.kill, signal.SIGTERM), (os.killpg, signal.SIGINT), (os.kill, signal.SIGKILL)]
)
def test_signals_reach_a_job_under_nsys_and_its_death_is_passed_up(tmp_path, send, number):
    (tmp_path / "job.py").write_text("import time; print('ready', flush=True); time.sleep(60); print('alive')")
    with subprocess.Popen(
        [*STEPSCOPE, "run", "--nsys", "job.py"], stdout=subprocess.PIPE, start_new_session=True
    ) as process:
        assert process.stdout.readline() == b"ready\n"
        send(process.pid, number)
        assert (process.stdout.read(), process.wait(60)) == (b"", -number)


@pytest.mark.parametrize(
    ("options", "message"), [("--no-such-flag", "nsys did not start the job"), ("--kill=9", "cannot hold --kill")]
)
def test_bad_nsys_options_get_one_line(tmp_path, options, message):
    (tmp_path / "job.py").write_text("print('ran')")
    result = cli("run", f"--nsys-options={options}", "job.py")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1) and message in result.stderr
