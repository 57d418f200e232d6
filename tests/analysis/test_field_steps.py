"""Steps, loading, copies and pace on recordings that others made, against the answers that come with them."""

import functools
import gzip
import json

import pytest
from support import kinds, report_of, shared, write
from support.device import only

import stepscope

FIELD, needs_field = shared("field-traces")
TRACES, _ = shared("traces")
pytestmark = [needs_field, pytest.mark.heavy]


@functools.cache
def report(name):
    return report_of(FIELD / name)


def about(folder):
    return json.loads((FIELD / folder / "about.json").read_text())


def near(value):
    return pytest.approx(value, rel=0.02)


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("folder", ["nsys-unet-loader-pair", "nsys-vit-bf16-pair"])
def test_periods_and_their_parts(folder, side):
    entry = about(folder)["files"][side]
    result, right = report(f"{folder}/{entry['file']}"), entry["computed"]
    time, parts = result["step_time"], result["step_time"]["breakdown_ms"]
    assert [each["step"] for each in result["ranks"][0]["steps"]] == list(range(right["steps"]))
    assert (time["mean_ms"], parts["compute"]) == near((right["period_mean"], right["compute"]))
    idle = sum(ms for name, ms in parts.items() if name.startswith("idle"))
    # The answers run from start to start, so their edges are others.
    within = pytest.approx((right["idle"], right["exposed_copy"]), abs=0.02 * right["period_mean"])
    assert (idle, parts["exposed_copy"]) == within


def test_loading_between_the_ranges_is_a_wait_for_data():
    first = report("nsys-unet-loader-pair/before.sqlite")["findings"][0]
    saved = about("nsys-unet-loader-pair")["computed"]["workers_saving_ms"]
    assert first["kind"] == "input_bound" and saved < first["cost_ms"] < 1.1 * saved


def test_the_copies_of_every_step_are_one_place():
    finding = only(report("nsys-unet-loader-pair/after.sqlite"), "slow_copy")
    assert finding["where"].endswith("data copy in N") and "2 calls a step, moving 576 MiB" in finding["evidence"]


@pytest.mark.parametrize(("folder", "key"), [("nsys-unet-loader-pair", "workers"), ("nsys-vit-bf16-pair", "bf16")])
def test_diff_gives_the_real_saving_and_invents_no_time(folder, key):
    result = json.loads(stepscope.diff(FIELD / folder / "before.sqlite", FIELD / folder / "after.sqlite").to_json())
    before, after = (entry["computed"] for entry in about(folder)["files"])
    assert result["verdict"] == "faster"
    assert result["change"] == near(-about(folder)["computed"][f"{key}_saving_ms"] / before["period_mean"])
    compute = sum(
        each["change_ms"] for each in result["causes"] if (each["kind"], each["name"]) == ("phase", "compute")
    )
    assert compute == pytest.approx(after["compute"] - before["compute"], abs=0.01 * before["period_mean"])


def test_batches_that_mostly_wait_for_their_loader():
    result, right = report("nsys-mnist-input-bound/baseline.sqlite"), about("nsys-mnist-input-bound")["computed"]
    time = result["step_time"]
    totals = time["count"], time["count"] * time["mean_ms"], time["count"] * time["phases_ms"]["data"]
    assert totals == near((right["batches"], right["train_ms"], right["dataloader_next_ms"]))
    assert result["findings"][0]["kind"] == "input_bound" and result["findings"][0]["cost_share"] == near(0.95)


@pytest.mark.parametrize("index", range(3))
def test_a_host_far_ahead_has_the_devices_step(index):
    time = report(f"rtx3060-graphs/trace_0{index + 4}.json.gz")["step_time"]
    right = about("rtx3060-graphs")["computed"]["device_step_ms"][index]
    assert [time["mean_ms"], sum(time["breakdown_ms"].values())] == near([right] * 2)
    assert time["breakdown_ms"]["compute"] > 0.9 * right


@pytest.mark.parametrize(("index", "name"), [(0, "fp32"), (1, "amp")])
def test_the_t4_is_input_bound_in_either_precision(index, name):
    result, right = report(f"t4-amp-pair/{name}.json.gz"), about("t4-amp-pair")["computed"]
    steps = result["ranks"][0]["steps"]
    assert result["findings"][0]["kind"] == "input_bound"
    assert result["step_time"]["phases_ms"]["data"] == pytest.approx(sum(right["loader_wait_ms"][name]) / 3, abs=0.5)
    assert len(steps) == 3


def test_a_tiny_step_waits_for_its_launches():
    result, right = report("h100-tiny-step/a1.json.gz"), about("h100-tiny-step")["computed"]
    time = result["step_time"]
    assert (time["mean_ms"], time["breakdown_ms"]["compute"]) == near((right["a1_step_ms"], right["a1_busy_ms_a_step"]))
    assert result["ranks"][0]["idle"]["total_ms"] / time["mean_ms"] == near(0.87)
    assert f"{right['launches_a_step']} launches" in only(result, "launch_bound")["evidence"]


def test_a_host_that_waits_through_a_callback_is_not_blamed():
    rank, right = report("nsys-jax/report.sqlite")["ranks"][0], about("nsys-jax")["computed"]
    first, last = right["kernels_run_us"]
    assert rank["steps"][3]["duration_ms"] * 1000 == near(right["step_3_us"])
    assert rank["critical_path"]["kinds_ms"]["compute"] * 1000 == near(last - first)


def test_a_host_that_spins_on_a_kernels_flag_is_not_blamed():
    path = report("h800-dualpipe-deepep/train.json.gz")["ranks"][0]["critical_path"]
    assert path["total_ms"] == near(about("h800-dualpipe-deepep")["computed"]["span_ms"])
    assert path["kinds_ms"]["host"] < 0.02 * path["total_ms"]


MARKED = (
    *("a100-compile-graphs/*.gz", "a100-ddp-nccl-args/*.gz", "mi300-ddp-4rank/merged_all*", "mtia-train/*.gz"),
    *("nv-recsys-2of128rank/*-0.json.gz", "v100-ddp-memory/*.gz", "v100-dlrm-8rank/worker0*", "v100-ns-*/*.gz"),
    *("v100-resnet50-*/*/*.gz", "ascend-npu/trace_view.json", "ascend-2rank/text/level0/rank0*/*/trace_view.json"),
)


@pytest.mark.parametrize("path", [path for each in MARKED for path in sorted(TRACES.glob(each))], ids=lambda p: p.name)
def test_without_its_markers_a_trace_has_the_same_period(tmp_path, path):
    text = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    document = json.loads(text, strict=False)
    events = document.pop("traceEvents") if isinstance(document, dict) else document
    kept = [each for each in events if not str(each.get("name")).startswith("ProfilerStep")]
    inferred = report_of(write(tmp_path / "t.json", kept, **(document if isinstance(document, dict) else {})))
    assert inferred["ranks"][0]["steps"][0]["origin"] != "marker"
    assert inferred["step_time"]["mean_ms"] == near(report_of(path)["step_time"]["mean_ms"])


@pytest.mark.parametrize(
    ("name", "steps", "warning"),
    [("mi300-resnet18-train", 5, "guessed_steps"), ("nsys-2gpu/mfu_2gpu_after.sqlite", 1, "no_steps")],
)
def test_unmarked_traces_get_a_verdict(name, steps, warning):
    """The second is 0.3 s of one pass, in which only the model's blocks repeat."""
    result = report_of(TRACES / name)
    assert len(result["ranks"][0]["steps"]) == steps and warning in kinds(result)
    assert "host_sync" in kinds(result, "findings")


def test_nsys_gives_its_stream_waits():
    query = "SELECT count(*), count(*) FILTER (record_correlation_id < correlation_id) FROM stream_waits"
    ((waits, ordered),) = stepscope.load(FIELD / "nsys-jax/report.sqlite").sql(query)
    assert waits == ordered > 0
