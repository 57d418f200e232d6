"""Real Lightning, Transformers, Accelerate, Ray and verl."""

import importlib.util
import json
import pickle
import re
import sys

import pytest
from support import JOBS, ROOT, captures, cli, execute, kinds, manifests, operators_of, report_of, sql
from support.compat import reported
from support.namespaces import execute_offline

import stepscope
from stepscope.integrations import LightningCallback, TransformersCallback

OFFLINE = {"HF_HUB_OFFLINE": "1"}


def needs(*packages):
    missing = [name for name in packages if importlib.util.find_spec(name) is None]
    return lambda test: pytest.mark.heavy(pytest.mark.skipif(bool(missing), reason=f"needs {missing}")(test))


def tags(folder):
    """For each tag that the job left, the step that it is in and the step that the job says it is in."""
    query = """SELECT step, input_shapes FROM host_events LEFT JOIN steps ON step_id = steps.id
        WHERE name = 'aten::neg' AND input_shapes NOT LIKE '%,%' ORDER BY host_events.start_ns"""
    return sorted((step, json.loads(shapes)[0][0] - 1) for step, shapes in sql(folder, query))


def accumulated(*steps, times=2):
    return [(step, step) for step in steps for _ in range(times)]


def modules(folder):
    return {row["name"] for row in stepscope.load(folder).summary().modules}


def train(trainer, folder, run=execute):
    result = run(sys.executable, JOBS / "trainers.py", trainer, folder, env=OFFLINE)
    assert result.returncode == 0, result.stderr
    return result


def test_no_trainer_is_imported_until_it_is_used():
    names = {"lightning", "pytorch_lightning", "transformers", "ray", "torch", "numpy"}
    script = f"import sys; from stepscope.integrations import *; print(sorted({names} & set(sys.modules)))"
    assert execute(sys.executable, "-c", script).stdout == "[]\n"


def test_a_missing_trainer_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(stepscope.StepscopeError, match="needs transformers, which is not installed"):
        TransformersCallback("runs")


def test_backends_can_be_sent_to_other_processes():
    for backend in (stepscope.TorchBackend(stacks=True), stepscope.AscendBackend(level="level1", export=["db"])):
        assert repr(pickle.loads(pickle.dumps(backend))) == repr(backend)


@needs("lightning")
def test_bad_options_are_refused_before_training():
    import lightning

    assert issubclass(stepscope.integrations.LightningCallback, lightning.Callback)
    for options in ({"schedule": "5:2"}, {"first_step": 3}, {"backend": "nonesuch"}):
        with pytest.raises(stepscope.StepscopeError):
            LightningCallback("runs", **options)


@needs("lightning")
def test_lightning_with_accumulation_resume_validation_two_optimizers_and_a_crash(tmp_path):
    result = train("lightning", tmp_path)

    assert tags(tmp_path / "plain") == tags(tmp_path / "old-name") == accumulated(2, 3, 4)
    assert modules(tmp_path / "plain") == {"encoder", "encoder.0", "encoder.1", "head"}
    assert operators_of(tmp_path / "plain")["validation"]["calls"] == 1
    assert reported(tmp_path / "plain") == {0: [2, 3]} and "cannot record steps 1:2" in result.stderr
    assert all(report_of(tmp_path / "plain")["step_time"]["phases_ms"].values())
    assert tags(tmp_path / "resumed" / "stepscope") == accumulated(8, 9)
    assert tags(tmp_path / "two") == [(4, 4), (6, 6)] and captures(tmp_path / "two")[-1] == ("complete", [4, 6])
    assert "planted" in result.stdout and captures(tmp_path / "crashed") == [("cut_short", [2])]
    assert manifests(tmp_path / "crashed")[0]["status"] == "interrupted"


@needs("lightning")
def test_lightning_on_spawned_ranks(tmp_path):
    train("lightning_ranks", tmp_path, execute_offline)  # Lightning's rendezvous listens on every address
    report = report_of(tmp_path)
    assert (report["world_size"], [rank["rank"] for rank in report["ranks"]]) == (2, [0, 1])
    assert tags(tmp_path) == accumulated(2, 3, times=4) and {"(model)", "encoder.0"} <= modules(tmp_path)


@needs("transformers", "accelerate")
def test_transformers_with_accumulation_resume_and_a_retry(tmp_path):
    train("transformers", tmp_path)
    assert tags(tmp_path / "plain") == accumulated(2, 3, 4)
    assert {"model.layers.1.mlp.up_proj", "lm_head"} <= modules(tmp_path / "plain")
    assert tags(tmp_path / "resumed" / "stepscope") == accumulated(8, 9) and not (tmp_path / "second").exists()
    assert captures(tmp_path / "crashed") == [("cut_short", [2])]


@needs("lightning", "transformers", "accelerate")
@pytest.mark.parametrize(
    ("trainer", "module"), [("lightning", "encoder.0"), ("transformers", "model.layers.1.mlp"), ("accelerate", "0")]
)
def test_run_finds_the_steps_of_an_unmodified_script(tmp_path, trainer, module):
    without = execute(sys.executable, JOBS / "trainers.py", trainer, env=OFFLINE)
    profiled = cli("run", "-o", tmp_path, "--steps", "2:5", JOBS / "trainers.py", trainer, env=OFFLINE)

    assert (without.returncode, profiled.returncode) == (0, 0), without.stderr + profiled.stderr
    assert profiled.stdout.splitlines()[-1] == without.stdout.splitlines()[-1]
    assert tags(tmp_path) == accumulated(2, 3, 4) and module in modules(tmp_path)


@needs("lightning", "transformers", "accelerate")
@pytest.mark.parametrize("trainer", ["lightning", "transformers"])
def test_the_examples_run(tmp_path, trainer):
    result = execute(sys.executable, ROOT / "examples" / f"with_{trainer}.py", cwd=tmp_path, env=OFFLINE)
    assert result.returncode == 0, result.stderr
    assert captures(tmp_path / "runs" / trainer) == [("complete", [2, 3])]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ray")
    result = execute_offline(sys.executable, JOBS / "ray_workers.py", folder, env=OFFLINE)
    assert result.returncode == 0, result.stderr
    return folder, result


@needs("ray", "verl")
def test_a_controller_records_chosen_steps_on_plain_actors(cluster):
    folder, _ = cluster
    report = report_of(folder / "chosen")
    assert [[step["step"] for step in rank["steps"] if step["complete"]] for rank in report["ranks"]] == [[2, 4]] * 2
    assert report["world_size"] == 2 and not {"other_attempts", "window_cut_short", "cut_off_steps"} & {*kinds(report)}
    assert tags(folder / "chosen") == accumulated(2, 4) and modules(folder / "chosen") == {"(model)", "0"}
    assert operators_of(folder / "chosen")["update"]["calls"] == 4
    assert stepscope.load(folder / "scheduled").ranks == [1] and tags(folder / "scheduled") == [(1, 1), (2, 2)]


@needs("ray", "verl")
def test_a_dead_or_busy_actor_costs_only_its_own_trace(cluster):
    folder, result = cluster
    assert stepscope.load(folder / "killed").ranks == [0] and "actor 1 could not stop" in result.stderr
    assert "no answer in 2 s" in result.stderr and tags(folder / "busy") == []
    assert result.stdout.count("refused:") == 4 and "run on several threads" in result.stderr


@needs("ray", "verl")
def test_a_verl_worker_group_whole_step_and_discrete(cluster):
    folder, _ = cluster
    for name, role in (("whole", "train"), ("discrete", "actor-update")):
        found = [
            re.match(r"(.*)_step(\d)_rank(\d)-of-2_pid", path.name).groups() for path in folder.glob(f"{name}/*.gz")
        ]
        assert sorted(found) == [(role, step, rank) for step in "13" for rank in "01"]
        assert operators_of(folder / name)["actor_update"]["calls"] == 4
    assert tags(folder / "whole") == accumulated(1, 3)
    assert stepscope.load(folder / "native").ranks == [0, 1] and tags(folder / "native") == accumulated(0)
