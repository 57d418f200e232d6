"""Runs each part in a process of its own, within one time limit, and saves what it leaves as soon as it ends."""

import contextlib
import os
import signal
import subprocess
import sys
import time
import zipfile

from .parts import ROOT

_GRACE_S = 4
"""After an interrupt, in which pytest can still say what has failed."""
_MOST_SPARE_S = 90
_ARCHIVE_BYTES = 15 << 20
_SHOWN_LINES = 12


class Runner:
    def __init__(self, out, scratch, environment, seconds):
        self._out, self._scratch, self._environment = out, scratch, environment
        self._deadline = time.monotonic() + seconds
        out.mkdir(parents=True, exist_ok=True)

    @property
    def left_s(self):
        return self._deadline - time.monotonic()

    def run_all(self, parts):
        """Whether none failed. One may take twice its share of the time that is left."""
        statuses = {}
        for place, part in enumerate(parts):
            if part.repeats and not statuses.get(part.repeats):  # it passed, or never came to its end
                continue
            if part.expected_s:
                share = part.expected_s / sum(each.expected_s for each in parts[place:])
                statuses[part.repeats or part.name] = self.run(part, min(1, 2 * share) * self.left_s)
            elif (status := self.run(part, min(_MOST_SPARE_S, self.left_s))) is not None:
                statuses[part.name] = status
        failed = [name for name, status in statuses.items() if status != 0]
        self._say(f"Failed: {', '.join(failed)}" if failed else "Nothing failed.")
        return not failed

    def run(self, part, limit_s):
        """The exit status, or None if time ran out."""
        if limit_s <= _GRACE_S:
            self._say(f"== {part.name}: not run, as no time was left")
            return None
        began, log = time.monotonic(), self._scratch / "log"
        with log.open("wb") as file:
            status = self._execute(part.arguments, file, limit_s - _GRACE_S)
        outcome = {0: "passed", None: "ran out of time"}.get(status, f"failed with status {status}")
        title, text = f"== {part.name}: {outcome} ({time.monotonic() - began:.0f} s)", log.read_text(errors="replace")
        with (self._out / "log.txt").open("a") as file:
            print(title, text, sep="\n", file=file)
        self._say(title, *(f"   {line[:200]}" for line in text.splitlines()[-_SHOWN_LINES:]))
        self._keep(part.name)
        return status

    def _execute(self, arguments, log, limit_s):
        """No process of its group outlives it."""
        command = [sys.executable, *map(str, arguments)]
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        process = subprocess.Popen(command, cwd=ROOT, env=self._environment, start_new_session=True, **streams)
        try:
            return process.wait(limit_s)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_S)
            return None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    def _keep(self, name):
        """The smallest files first, while the archive stays small enough to send on."""
        files = [
            path
            for path in (self._scratch / name).rglob("*")
            if path.is_file() and not any(each.startswith("cache") for each in path.relative_to(self._scratch).parts)
        ]
        if not files:
            return
        target = self._out / f"{name.partition('/')[0]}.zip"
        with zipfile.ZipFile(target, "a", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
            for place, path in enumerate(sorted(files, key=os.path.getsize)):
                if archive.fp.tell() + path.stat().st_size > _ARCHIVE_BYTES:
                    self._say(f"   {target.name} is full, so {len(files) - place} larger files were left out")
                    break
                archive.write(path, path.relative_to(self._scratch))

    def _say(self, *lines):
        with (self._out / "summary.txt").open("a") as file:
            for stream in (file, sys.stdout):
                print(*lines, sep="\n", file=stream, flush=True)
