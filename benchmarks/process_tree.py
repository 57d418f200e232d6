"""Measures a whole `stepscope report` together with its workers, through Linux's /proc."""

import contextlib
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple


class Usage(NamedTuple):
    output: str
    seconds: float
    cores: float
    megabytes: float
    """The most that the live processes' own peaks ever added up to."""
    main_megabytes: float


def _peaks(pid):
    peaks = [0]
    with contextlib.suppress(OSError, IndexError):
        peaks = [int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6]
        for listing in Path(f"/proc/{pid}/task").glob("*/children"):
            peaks += [peak for child in listing.read_text().split() for peak in _peaks(child)]
    return peaks


def run_report(*words, **environment):
    return run_measured([sys.executable, "-m", "stepscope", "report", *words], **environment)


def run_measured(command, *, may_fail=False, **environment):
    began, before, most, main = time.perf_counter(), sum(os.times()[2:4]), 0, 0
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(
            command, stdout=output, stderr=output if may_fail else None, env=os.environ | environment
        )
        waiter = threading.Thread(target=process.wait)
        waiter.start()
        while waiter.is_alive():
            peaks = _peaks(process.pid)
            most, main = max(most, sum(peaks)), max(main, peaks[0])
            waiter.join(0.05)  # looking takes time from the cores that are measured
        seconds = time.perf_counter() - began
        if process.returncode:
            assert may_fail, command
            return None
        output.seek(0)
        return Usage(output.read(), seconds, (sum(os.times()[2:4]) - before) / seconds, most, main)
