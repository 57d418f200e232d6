"""`stepscope run` leaves the job's arguments, streams, signals and status alone."""

import os
import signal
import subprocess
import sys

import pytest
from support import STEPSCOPE, cli, execute

pytestmark = pytest.mark.heavy


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(text):
        (tmp_path / "job.py").write_text(text)
        return "job.py"

    return write


@pytest.mark.parametrize("job", [["job.py"], ["--", "job.py"], ["-m", "job"], ["--", sys.executable, "job.py"]])
def test_arguments_streams_and_status_are_the_jobs_own(script, job):
    script("import sys; print(__name__, sys.argv[1:], input()); print('err', file=sys.stderr); sys.exit(7)")
    words = ["-o", "x", "--steps", "--help", "--", "a b", "$HOME"]

    result = cli("run", "--steps", "1:2", *job, *words, input="typed\n")

    assert (result.returncode, result.stdout) == (7, f"__main__ {words} typed\n")
    assert result.stderr == "err\nstepscope: nothing was captured: the job exited with 7 without importing torch.\n"
    assert not os.path.exists("stepscope-runs")


def test_an_existing_sitecustomize_still_runs(script, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("WHOSE = 'theirs'")
    job = script("import sys; print(sys.modules['sitecustomize'].WHOSE, any('startup' in p for p in sys.path))")
    assert cli("run", job, env={"PYTHONPATH": str(tmp_path / "site")}).stdout == "theirs False\n"


def test_a_job_that_ignores_pythonpath_is_explained(script):
    assert "must keep PYTHONPATH" in cli("run", "--", sys.executable, "-I", script("")).stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL, signal.SIGINT])
def test_death_by_a_signal_is_passed_up(script, number):
    assert (
        cli("run", script(f"import os, time; os.kill(os.getpid(), {int(number)}); time.sleep(9)")).returncode == -number
    )


COUNTER = """
import signal, sys, time
seen = []
signal.signal(int(sys.argv[1]), lambda *_: seen.append(1))
print("ready", flush=True)
while not seen:
    time.sleep(0.01)
time.sleep(0.5)
sys.exit(40 + len(seen))
"""


def started(*words):
    process = subprocess.Popen([*STEPSCOPE, "run", *words], stdout=subprocess.PIPE, start_new_session=True)
    assert process.stdout.readline() == b"ready\n"
    return process


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGPROF])
def test_the_job_gets_each_signal_once(script, send, number):
    with started(script(COUNTER), str(int(number))) as process:
        send(process.pid, number)
        assert process.wait(60) == 41


def test_killing_the_command_kills_the_job(script):
    with started(script("import time; print('ready', flush=True); time.sleep(30); print('alive')")) as process:
        process.kill()
        assert process.stdout.read() == b""


def test_a_signal_that_was_ignored_stays_ignored(script):
    job = script("import signal; print(signal.getsignal(signal.SIGHUP).name)")
    assert cli("run", job, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)).stdout == "SIG_IGN\n"


@pytest.mark.parametrize("before", [[], ["--"]])
def test_the_job_does_not_get_the_settings_that_a_report_gives_numpy(tmp_path, monkeypatch, before):
    monkeypatch.delenv("OPENBLAS_THREAD_TIMEOUT", raising=False)
    job = ["sh", "-c", "echo [$OPENBLAS_THREAD_TIMEOUT]"]
    assert execute(sys.executable, "-m", "stepscope", *before, "run", "--", *job, cwd=tmp_path).stdout == "[]\n"
