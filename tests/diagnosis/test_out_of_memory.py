"""A job that ran out of memory is called fragmented only if it would otherwise have fitted."""

import json

import pytest
from support import kinds, shared
from support.memory import FORWARD, MIB, OPTIMIZER, SETUP, Snapshot, dump, memory_of

import stepscope

FIELD, needs_field = shared("field-traces")
GIB = 1 << 30


@needs_field
def test_the_published_dump_does_not_fit():
    stated = json.loads((FIELD / "fsdp2-oom/about.json").read_text())["computed"]
    report, memory = memory_of(FIELD / "fsdp2-oom")
    refusal, (finding,) = memory["out_of_memory"], report["findings"]

    for name in ("allocated", "reserved", "device_free", "request"):
        assert round(refusal[f"{name.replace('request', 'requested')}_bytes"] / GIB, 2) == stated[f"{name}_GiB"]
    assert round(refusal["free_bytes"] / refusal["reserved_bytes"], 3) == 0.023
    held = {each["name"]: round(each["bytes"] / GIB, 2) for each in refusal["categories"]}
    assert held["unknown"] == 3.74 and {"gradients", "optimizer"}.isdisjoint(held)
    assert [round(size / GIB, 2) for size in refusal["state_to_come_bytes"]] == [7.48, 7.48]
    assert [round(refusal[key] / GIB, 1) for key in ("needed_bytes", "usable_bytes")] == [45.1, 38.3]
    short = refusal["needed_bytes"] - refusal["usable_bytes"]
    assert (finding["kind"], refusal["cause"], finding["cost_bytes"]) == ("out_of_memory", "size", short)
    assert finding["where"].startswith("aten::_log_softmax, in cross_entropy_loss (")
    assert "26.1 GiB activations" in finding["evidence"] and "micro-batch, at most 77%" in finding["advice"]


def failing(path, *, optimizer=None, parameters=100, steps_before=0, request=256, frames=FORWARD):
    """Of 1 GiB, the parameters and 424 MiB of activations are in use, and the rest is free in pieces."""
    snapshot = Snapshot()
    snapshot.allocate(parameters * MIB, SETUP)
    snapshot.note("segment_alloc", [], addr=snapshot.top, size=snapshot.size - parameters * MIB)
    for _ in range(steps_before):
        gradients = snapshot.allocate(MIB, [])
        snapshot.free(snapshot.allocate(MIB, OPTIMIZER), OPTIMIZER)
        snapshot.free(gradients)
    holes = [(snapshot.allocate(53 * MIB, FORWARD), snapshot.allocate(10 * MIB, FORWARD))[1] for _ in range(8)]
    for address in holes:
        snapshot.free(address, FORWARD)
    snapshot.note("oom", frames, size=request * MIB, device_free=0)
    name = f"Optimizer.zero_grad#{optimizer}.zero_grad"
    notes = [{"name": name, "stage": stage, "time_us": 10**15 - 9} for stage in ("START", "END") if optimizer]
    return dump(path, snapshot.data() | {"external_annotations": notes})


@pytest.mark.parametrize(
    ("options", "cause", "to_come_mib"),
    [
        ({"optimizer": "AdamW"}, "fragmentation", [200, 200]),
        ({"optimizer": "AdamW", "parameters": 150}, "size", [300, 300]),
        ({"optimizer": "SGD", "parameters": 150}, "fragmentation", [0, 150]),
        ({"parameters": 150}, None, [0, 300]),
        ({"optimizer": "AdamW8bit", "parameters": 150}, None, [0, 300]),
        ({"optimizer": "AdamW", "parameters": 150, "steps_before": 2}, "fragmentation", [0, 0]),
        ({"optimizer": "AdamW", "parameters": 250, "frames": OPTIMIZER}, "size", [244, 244]),
    ],
)
@pytest.mark.heavy
def test_state_that_the_optimizer_has_yet_to_make_counts(tmp_path, options, cause, to_come_mib):
    report, memory = memory_of(failing(tmp_path / "s", **options))
    refusal = memory["out_of_memory"]
    assert (refusal["cause"], [size / MIB for size in refusal["state_to_come_bytes"]]) == (cause, to_come_mib)
    assert kinds(report, "findings") == [cause if cause == "fragmentation" else "out_of_memory"]
    assert ("expandable_segments" in report["findings"][0]["advice"]) == (cause != "size")


@pytest.mark.parametrize(
    ("options", "short_mib", "advice"),
    [
        ({"parameters": 150}, 106, "Use a smaller micro-batch, at most 84% of this one,"),
        ({"parameters": 300}, 556, "Shard"),
        ({"parameters": 400}, 856, "No smaller batch would be enough. Shard"),
    ],
)
@pytest.mark.heavy
def test_the_advice_is_what_would_make_it_fit(tmp_path, options, short_mib, advice):
    report = stepscope.load(failing(tmp_path / "s", optimizer="Adam", **options)).report()
    (finding,) = report.findings
    assert finding.cost_bytes == short_mib * MIB and finding.advice.startswith(advice)
    assert f"1. Out of memory: {short_mib} MiB short [out_of_memory]" in report.to_text()
    page = report.to_html()
    assert f"<h1>Out of memory: {short_mib} MiB short</h1>" in page and "to be freed" in page
