"""What the adapters' tests share."""

import gzip
import json

import torch

from support import report_of


def work(width=8):
    return torch.mm(torch.ones(width, width), torch.ones(width, width))


def events(path):
    return json.loads(gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes())["traceEvents"]


def names(path):
    return [event["name"] for event in events(path)]


def steps_in(path):
    return sorted(
        int(name.partition("#")[2]) for name in names(path) if name.startswith(("ProfilerStep#", "ProfileStep#"))
    )


def reported(folder, **options):
    """The complete steps of each rank."""
    ranks = report_of(folder, **options)["ranks"]
    return {rank["rank"]: [step["step"] for step in rank["steps"] if step["complete"]] for rank in ranks}
