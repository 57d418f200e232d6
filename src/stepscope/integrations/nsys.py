"""Runs a job under Nsight Systems, and keeps nsys out of the job's way.

nsys puts its program in a new session, pipes that program's output through its own, and adds its
progress to it. So nsys writes to a log, and its program is this module, which gives the job back our
streams, takes our signals, and notes how the job ended.
"""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from stepscope._errors import UsageError
from stepscope.capture.backends.nsys_session import CAPTURE_RANGE, under_nsys
from stepscope.integrations.nsys_files import remove_environments
from stepscope.integrations.supervise import run_job, supervise

_KEPT_OPTIONS = ("-o", "--output", "-c", "--capture-range", "--capture-range-end", "--kill", "-p", "--nvtx-capture")
_ENDING_OPTIONS = ("-d", "--duration", "--stop-on-range-end", "--command-file")

_INSIDE = "import sys; sys.path.insert(0, sys.argv[1]); from stepscope.integrations.nsys import inside; inside()"


@dataclass(frozen=True)
class Nsys:
    program: str
    options: list[str]
    folder: Path
    keeps_reports: bool

    @classmethod
    def find(cls, folder: Path, written_options: str, keeps_reports: bool) -> Nsys:
        if under_nsys():
            raise UsageError("this command is under nsys already; pass --backend nsight in place of --nsys")
        program = shutil.which("nsys")
        if program is None or os.name != "posix":
            raise UsageError("--nsys needs Nsight Systems: put its nsys on PATH")
        try:
            options = shlex.split(written_options)
        except ValueError as error:
            raise UsageError(f"cannot read --nsys-options: {error}") from None
        for name in _names(options) & {*_KEPT_OPTIONS, *_ENDING_OPTIONS}:
            raise UsageError(f"--nsys-options cannot hold {name}: stepscope decides when nsys records, and where to")
        return cls(program, options, folder, keeps_reports)

    def run(self, command: Sequence[str], environment: Mapping[str, str]) -> int:
        self.folder.mkdir(parents=True)
        mode = self.folder.stat().st_mode
        self._set_mode(mode & ~0o077)  # for as long as it holds environment variables, as it does if we are killed
        with tempfile.TemporaryDirectory(prefix="stepscope-nsys-", ignore_cleanup_errors=True) as mailbox:
            Path(mailbox, "job").write_text(json.dumps(list(command)))
            status = supervise(lambda: _Job(self, Path(mailbox), environment))
        if left := [] if self.keeps_reports else remove_environments(self.folder):
            with contextlib.suppress(OSError, ValueError):
                print(f"stepscope: {left[0]} holds environment variables, and was kept.", file=sys.stderr)
        else:
            self._set_mode(mode)
        return status

    def _set_mode(self, mode: int) -> None:
        with contextlib.suppress(OSError):  # not every file system has modes
            self.folder.chmod(mode)

    def files(self) -> list[Path]:
        return sorted(path for path in self.folder.glob("report*") if path.suffix in (".nsys-rep", ".sqlite"))

    def command(self) -> list[str]:
        given = _names(self.options)
        defaults = (
            (("--trace", "-t"), "cuda,nvtx"),
            (("--sample", "-s"), "none"),  # sampling needs privileges, and costs the most
            (("--cpuctxsw",), "none"),
            (("--export",), "sqlite"),
            (("--wait",), "primary"),  # a server that the job leaves behind must not hold up the exit
        )
        return [
            self.program,
            "profile",
            *(f"{names[0]}={value}" for names, value in defaults if not given & set(names)),
            *self.options,
            "--capture-range=nvtx",
            f"--nvtx-capture={CAPTURE_RANGE}@*",
            "--capture-range-end=repeat",  # by default nsys kills the job after the first window
            "--kill=none",
            "--output=" + str(self.folder.absolute() / "report").replace("%", "%%"),
        ]


class _Job:
    """The job, as seen from outside nsys."""

    def __init__(self, nsys: Nsys, mailbox: Path, environment: Mapping[str, str]) -> None:
        self._mailbox = mailbox
        streams = {number: os.dup(number) for number in range(3) if _is_open(number)}
        for copy in streams.values():
            os.set_inheritable(copy, True)
        package_parent = str(Path(__file__).parents[2])
        program = [sys.executable, "-I", "-S", "-c", _INSIDE, package_parent, str(mailbox)]
        program += [f"{number}:{copy}" for number, copy in streams.items()]
        log = nsys.folder / "nsys.log"
        with log.open("wb") as file:
            self._nsys = subprocess.Popen(
                [*nsys.command(), *program],
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                # torch's NVTX calls, unlike the nvtx package's, do not register their strings.
                env={**environment, "NSYS_NVTX_PROFILER_REGISTER_ONLY": "0"},
                close_fds=False,
                start_new_session=True,
            )
        for copy in streams.values():
            os.close(copy)
        while (pid := self._read("pid")) is None:
            if self._nsys.poll() is not None and self._read("pid") is None:
                said = next((line for line in log.read_text(errors="replace").splitlines() if line.strip()), "")
                raise UsageError(f"nsys did not start the job: {said.strip()} (see {log})")
            time.sleep(0.02)
        self.pid = pid

    def pass_on(self, number: int, to_group: bool) -> None:
        with contextlib.suppress(OSError):
            if self._read("status") is None:
                os.killpg(os.getpgid(self.pid), number) if to_group else os.kill(self.pid, number)

    def wait(self) -> int:
        self._nsys.wait()
        while self._read("status") is None and _is_alive(self.pid):  # nsys has died, and the job goes on
            time.sleep(0.1)
        status = self._read("status")
        return -signal.SIGKILL if status is None else status

    def _read(self, name: str) -> int | None:
        try:
            return int((self._mailbox / name).read_text())
        except (OSError, ValueError):
            return None


def inside() -> None:
    """What nsys runs."""
    mailbox = Path(sys.argv[2])
    command = json.loads((mailbox / "job").read_text())
    for pair in sys.argv[3:]:
        number, copy = map(int, pair.split(":"))
        os.dup2(copy, number)
        os.close(copy)

    def post(name: str, value: int) -> None:
        mailbox.mkdir(exist_ok=True)  # after a job of weeks, a cleaner of temporary files may have taken it
        (mailbox / "next").write_text(str(value))
        (mailbox / "next").rename(mailbox / name)

    post("pid", os.getpid())
    try:
        status = run_job(command, os.environ)
    except OSError as error:
        print(f"stepscope: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        status = 2
    post("status", status)


def _names(options: Sequence[str]) -> set[str]:
    return {word.partition("=")[0] if word.startswith("--") else word[:2] for word in options if word.startswith("-")}


def _is_open(number: int) -> bool:
    try:
        os.fstat(number)
    except OSError:
        return False
    return True


def _is_alive(pid: int) -> bool:
    try:
        return Path("/proc", str(pid), "stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
