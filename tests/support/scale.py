"""A small job of several ranks, and all that stepscope says of it."""

import json

import stepscope
from support import kernel, launch, op, step, write


def write_ranks(folder, count, late=1):
    """Each rank calls `mine::op` with a shape of its own. One comes late to each all-reduce."""
    for rank in range(count):
        events = []
        for number in range(3):
            start, delay, call = number * 100_000, 40_000 * (rank == late), 10 * number + 1
            shapes = {"Input Dims": [[64, 8 + rank]], "Input type": ["float"]}
            events += [step(number, start, 100_000), op("aten::index", start + 1, 100 + delay)]
            events += [op("mine::op", start + delay + 200, 50, args=shapes), launch(call, start + delay + 210)]
            events += [kernel("work", start + delay + 300, 50_000, call), launch(call + 1, start + delay + 400)]
            events += [kernel("ncclDevKernel_AllReduce_Sum_f32", start + delay + 50_400, 49_000 - delay, call + 1, 9)]
        write(folder / f"rank{rank}.json", events, rank, count)
    return folder


def everything(*paths, **options):
    run = stepscope.load(*paths, **options)
    report = run.report(peak_tflops=100)
    summary = run.summary(by_shape=True, children=True) if report.ranks else report
    return {"report": json.loads(report.to_json()), "summary": json.loads(summary.to_json()), "text": str(report)}
