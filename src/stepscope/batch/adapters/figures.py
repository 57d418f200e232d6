"""Prints the lines of xFormers' summary, and writes its list of kernels. Arguments: TRACE CSV."""

from __future__ import annotations

import csv
import json
import sys
from pathlib import Path
from typing import Any

from stepscope._errors import StepscopeError
from stepscope._run import Run, load
from stepscope.runfolder.writing import PARTIAL_SUFFIX, move_to_free_name

_FIGURES = {"TFlop/step": "tflop_per_step", "TFlops": "tflops_per_s", "HFU": "hfu", "MFU": "mfu"}
_NO_PEAK = ("unknown_device", "unknown_peak", "above_peak")


def _summary_lines(report: dict[str, Any]) -> dict[str, str]:
    """From what `stepscope report --json` prints."""
    time, flops = report["ranks"][0]["step_time"], report["ranks"][0]["flops"] or {}
    if time is None:
        return dict.fromkeys(("Step time (ms)", *_FIGURES), "unknown (no whole step was recorded)")
    lines = {"Step time (ms)": _figure(time["mean_ms"])}
    why = "no FLOPs could be counted"
    if flops.get("tflop_per_step"):
        reasons = (notice["message"] for notice in report["warnings"] if notice["kind"] in _NO_PEAK)
        why = next(reasons, "the device's peak is not known")
    for title, key in _FIGURES.items():
        value = flops.get(key)
        lines[title] = _figure(value) + " (at least)" * flops["lower_bound"] if value else f"unknown ({why})"
    return lines


def _figure(value: float) -> str:
    """Little never looks like none."""
    return f"{value:.1f}" if value >= 100 else f"{value:.4g}"


def _write_kernels(run: Run, target: Path) -> None:
    """Name and microseconds, as `xformers.profiler.find_slowest` reads them."""
    rows = run.sql("SELECT name, duration_ns / 1000 FROM device_events WHERE duration_ns > 0 ORDER BY start_ns")
    partial = target.with_name(target.name + PARTIAL_SUFFIX)
    with partial.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    move_to_free_name(partial, target)


if __name__ == "__main__":
    try:
        run = load(sys.argv[1])
        _write_kernels(run, Path(sys.argv[2]))
        print(json.dumps(_summary_lines(run.report().to_dict())))
    except StepscopeError as error:
        sys.exit(str(error))
