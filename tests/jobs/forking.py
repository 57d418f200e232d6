"""Runs each of many jobs in a forked child that ends as a program does, so that torch is imported once."""

import gc
import json
import os
import signal
import sys
import time
from pathlib import Path


def run_each(jobs, folder):
    """Each child poses as one rank. Its output, errors, status, time and peak memory are left in `folder`."""
    folder, results = Path(folder), {}
    folder.mkdir(parents=True, exist_ok=True)
    gc.freeze()  # or each child would spend a second on torch's objects as it exits
    for rank, (name, job) in enumerate(jobs.items()):
        began = time.monotonic()
        if (child := os.fork()) == 0:
            signal.alarm(120)
            os.environ.update(RANK=str(rank), WORLD_SIZE=str(len(jobs)))
            for stream, suffix in ((1, "out"), (2, "err")):
                os.dup2(os.open(folder / f"{name}.{suffix}", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
            job()
            sys.exit()
        _, status, usage = os.wait4(child, 0)
        results[name] = {
            "pid": child,
            "status": os.waitstatus_to_exitcode(status),
            "wall_s": time.monotonic() - began,
            "cpu_s": usage.ru_utime + usage.ru_stime,
            "peak_mb": usage.ru_maxrss / 1000,
            "out": (folder / f"{name}.out").read_text(),
            "err": (folder / f"{name}.err").read_text(),
        }
    (folder / "results.json").write_text(json.dumps(results))
