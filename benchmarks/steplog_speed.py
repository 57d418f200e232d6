"""What long step logs cost to report on and to watch. `python benchmarks/steplog_speed.py [RANKS]`."""

import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from process_tree import run_report

from stepscope.analysis.steplog.following import Follower

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support.steplog import Writer, slowed, write_job

STEPS = 100_000


def job(pair, folder, ranks):
    """Rank 1 slows down, and the others share one victim's files."""
    for rank in range(ranks):
        writer = Writer(folder, rank, ranks, status="running")
        shutil.copytree(
            pair / f"rank{int(rank == 1)}/steplog", writer.folder / "steplog", copy_function=os.link, dirs_exist_ok=True
        )
    return folder


def seconds(work):
    began = time.perf_counter()
    return work(), time.perf_counter() - began


def report(folder):
    used = run_report(folder)
    assert "from step 90000" in used.output and "Ranks  1\n" in used.output, used.output
    return used.seconds, used.megabytes


def main(ranks):
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        pair = write_job(root / "pair", STEPS, slowed([1], 90_000), 2)
        few, many = (job(pair, root / str(count), count) for count in (ranks // 8, ranks))
        (few_s, few_mb), (many_s, many_mb) = report(few), report(many)
        print(f"report, {ranks // 8} ranks of {STEPS:,} steps: {few_s:.1f} s, {few_mb:.0f} MB")
        print(
            f"report, {ranks} ranks: {many_s:.1f} s ({many_s / few_s:.1f}x), {many_mb:.0f} MB ({many_mb / few_mb:.1f}x)"
        )
        follower = Follower(many)
        for what in ("every log has grown", "none has"):
            took = seconds(follower.look)[1]
            print(f"a refresh of watch, when {what}: {took:.2f} s ({took / many_s:.3f}x the report)")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 128)
