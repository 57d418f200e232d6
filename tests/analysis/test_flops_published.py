"""Against the tables that TraceLens published for the shared traces. Those add the bias, which stepscope does not."""

import ast
import csv
import json
from math import prod

import pytest
from support import kinds, report_of, shared

import stepscope

TRACES, needs_them = shared("traces")
pytestmark = [pytest.mark.heavy, needs_them]
ODD, _ = shared("odd-traces")


def roofline(path, **options):
    return {(row["name"], str(row["input_shapes"])): row for row in stepscope.load(path).summary(**options).roofline}


def bias_flops(name, shapes):
    return shapes[1][0] * shapes[2][1] if name == "aten::addmm" else 0


@pytest.mark.parametrize("tables", sorted(TRACES.glob("*-[hc][fo]*/reference/*")), ids=lambda path: path.name)
def test_every_published_row(tables):
    ours = roofline(tables.parent.parent / f"{tables.name}.json.gz")
    published = [
        row for path in tables.glob("[GCS][EOD]*.csv") for row in csv.DictReader(path.read_text().splitlines())
    ]
    assert len(published) == sum(row["flops_per_call"] is not None for row in ours.values()) > 3
    for row in published:
        shapes = [list(shape) for shape in ast.literal_eval(row["Input Dims_first"])]
        found = ours[row["name"], str(shapes)]
        assert found["flops_per_call"] + bias_flops(row["name"], shapes) == round(float(row["GFLOPS_first"]) * 1e9)
        assert found["bytes_per_call"] == float(row["Data Moved (MB)_first"]) * 2**20
        assert found["calls"] == int(row["name_count"])
        assert found["time_ms"] == pytest.approx(float(row["Kernel Time (µs)_sum"]) / 1e3, rel=0.002)


def test_the_published_rows_of_a_training_job():
    folder = TRACES / "mi300-ddp-4rank"
    ours = roofline(folder / "merged_all_events.json.gz", ranks=0)
    tables = json.loads((folder / "about.json").read_text())["published"]
    rows = [row for table in tables if table["definition"] == "tracelens.flops" for row in table["values"]]
    assert len(rows) == 9
    for row in rows:
        shapes = json.loads(row["input_dims"])
        found = ours[row["op"], str(shapes)]
        assert found["flops_per_call"] + bias_flops(row["op"], shapes) == round(row["gflop_per_call"] * 1e9)
        assert found["calls"] == row["calls"]


def test_a_replayed_graph_is_a_lower_bound():
    """The published table takes the other rows from a second trace, of the graph's capture."""
    report = report_of(TRACES / "rocm-graph-replay/vllm_decode_full")
    assert report["flops"]["executed"] == 2 * prod((32, 201088, 2880))
    assert report["flops"]["coverage"] < 0.05 and "uncounted_flops" in kinds(report)


def test_resnet50_without_recorded_scalars():
    """A forward pass is 4,089,184,256 multiply-adds, of which the first layer has 118,013,952."""
    flops = report_of(TRACES / "v100-resnet50-dataloader-pair/resnet50_num_workers_4")["flops"]
    assert (flops["executed"], flops["coverage"]) == (12 * 32 * 2 * (3 * 4_089_184_256 - 118_013_952), 1)


def test_autocast_counts_once_in_the_dtype_that_ran():
    flops = report_of(ODD / "31_autocast_flops.json")["ranks"][0]["flops"]
    assert (flops["executed"], list(flops["by_dtype"]), flops["coverage"]) == (8192, ["bf16"], 1)


def test_an_unknown_operator_makes_a_lower_bound():
    flops = report_of(ODD / "32_unknown_op_flops.json")["ranks"][0]["flops"]
    assert (flops["executed"], flops["coverage"], flops["lower_bound"]) == (8192, 0.1, True)
