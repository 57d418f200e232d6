"""Records the planted-fault suite, or judges it: `python -m benchmarks.faults [record|judge|whatif] FOLDER`.

Recording wants an idle machine, and takes up where it was stopped. The other two only read the folder.
"""

import argparse
import re
import statistics
import sys
import time
from pathlib import Path

from .cases import draw


def record_all(cases, folder, seconds):
    from .recording import record

    deadline = time.monotonic() + seconds
    for case in cases:
        if time.monotonic() > deadline:
            sys.exit(f"Stopped before {case.name}. Run it again to go on.")
        for each in (case, case.twin):
            record(each, folder / each.name)


def judge_all(cases, folder):
    from .judging import judge, line, totals

    scores = []
    recorded = [case for case in cases if (folder / case.twin.name / "done").exists()]
    for case in recorded:
        scores.append(judge(case, folder))
        print(line(case, scores[-1]), flush=True)
    print(f"\n{len(recorded)} of {len(cases)} cases are recorded")
    for words, passed, count, _ in totals(scores):
        print(f"{words}: {passed} of {count}")
    for words, figure in (("saving", "error"), ("stopwatch", "inside_error")):
        if errors := [abs(error) for score in scores if (error := getattr(score, figure)) is not None]:
            print(f"median error against the {words}: {statistics.median(errors):.1%}")
    sys.exit(not scores or any(passed < least * count for _, passed, count, least in totals(scores)))


parser = argparse.ArgumentParser("python -m benchmarks.faults", description=__doc__)
parser.add_argument("stage", choices=("record", "judge", "whatif"))
parser.add_argument("folder", type=Path)
parser.add_argument("--seed", type=int, default=0, help="draws other sizes, models and ranks")
parser.add_argument("--only", default="", help="a pattern that the names of cases must begin with")
parser.add_argument("--seconds", type=float, default=float("inf"), help="begin no case after this long")
options = parser.parse_args()
chosen = [case for case in draw(options.seed) if re.match(options.only, case.name)]
root = options.folder.absolute() / f"seed{options.seed}"
if options.stage == "record":
    record_all(chosen, root, options.seconds)
elif options.stage == "whatif":
    from .predicting import predict_all

    predict_all(chosen, root)
else:
    judge_all(chosen, root)
