"""Runs torch_npu's analysis of a raw capture, in a process of its own. Both halves need it."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

# Older releases take no export type, and write what was asked for at recording.
_PROGRAM = """import inspect, sys
from torch_npu.profiler.profiler import analyse
takes_type = sys.argv[2:] and "export_type" in inspect.signature(analyse).parameters
analyse(sys.argv[1], max_process_number=1, **({"export_type": sys.argv[2:]} if takes_type else {}))"""


def run_analysis(capture: Path, exports: Iterable[str] = ()) -> str:
    """Return the line that best explains a missing export. torch_npu only prints its errors, so look for the files."""
    done = subprocess.run(
        [sys.executable, "-c", _PROGRAM, str(capture.absolute()), *sorted(exports)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={name: value for name, value in os.environ.items() if not name.startswith("STEPSCOPE_RUN")},
        errors="replace",
    )
    lines = done.stdout.strip().splitlines() or ["is CANN's msprof on PATH?"]
    return next((line for line in lines if "[ERROR]" in line), lines[-1])[:300]
