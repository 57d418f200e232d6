"""A job behaves under `stepscope run` as it does alone, and has the right steps under the big frameworks."""

import json
import sys

import pytest
from support import JOBS, captures, cli, execute, kinds, manifests, report_of
from support.harmless import Behaviours, Frameworks
from support.monitor import log_of

pytestmark = pytest.mark.heavy


class TestBehaviours(Behaviours):
    pass


class TestFrameworks(Frameworks):
    pass


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_deepspeeds_update_of_several_groups_is_one_step(tmp_path, stage):
    env = {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", "RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    job = [JOBS / "deepspeed_zero.py", stage]
    alone, profiled = execute(sys.executable, *job, env=env), cli("run", "-o", tmp_path, *job, env=env)
    assert (alone.returncode, profiled.returncode) == (0, 0), profiled.stderr
    assert profiled.stdout.splitlines()[-1] == alone.stdout.splitlines()[-1]
    assert len(log_of(tmp_path).rows()) == json.loads(alone.stdout.splitlines()[-1])["steps"] == 20
    assert captures(tmp_path) == [("complete", [10, 11, 12])]
    assert all(all(step["phases_ms"].values()) for step in report_of(tmp_path)["ranks"][0]["steps"])


LOOP = """
import resource, sys, time, torch
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def train(steps, work=bool):
    for _ in range(steps):
        model(torch.ones(2)).sum().backward()
        work()
        optimizer.step()
"""


def run(folder, job, *options):
    (folder / "train.py").write_text(LOOP + job)
    return cli("run", "-o", folder / "run", *options, folder / "train.py")


def test_the_budget_bounds_the_peak_with_the_stop(tmp_path):
    job = """
x = torch.ones(2)
def work():
    for _ in range(60_000): x.neg()
train(9, work); before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss; train(8, work)
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1000)
"""
    result = run(tmp_path, job, "--memory-budget", "200MB")
    assert 40 < float(result.stdout) < 200
    assert "past the memory budget of 200 MB" in manifests(tmp_path / "run")[0]["captures"][0]["reason"]


def test_a_job_whose_steps_cease_in_the_window_is_told_which_steps_to_pass(tmp_path):
    result = run(tmp_path, "train(10)\nfor _ in range(200_000): model.weight.neg()")
    assert result.stderr.endswith("than usual, and the job exited with 0 before another try. Pass --steps 7:10.\n")


def test_steps_that_stay_slower_after_the_window_are_charged_to_the_profiler(tmp_path):
    job = """
kind, pace = torch.profiler.profile, [0.04]
def prepare(self, prepare=kind.prepare_trace): pace[0] = 0.056; prepare(self)
kind.prepare_trace = prepare
train(70, lambda: time.sleep(pace[0]))
"""
    result = run(tmp_path, job)
    report = report_of(tmp_path / "run")
    assert "charged to the profiler" in " ".join(result.stderr.split()) and "slowed" not in result.stderr
    assert "slowdown" not in kinds(report, "findings") and len(manifests(tmp_path / "run")[0]["captures"]) == 1
    assert 40 <= report["step_log"]["step_time"]["median_ms"] < 48


def test_compiled_autograd_runs(tmp_path):
    job = """
torch._dynamo.config.compiled_autograd = True
both_ways = torch.compile(lambda: model(torch.ones(2)).sum().backward(), backend="eager")
for _ in range(14): both_ways(); optimizer.step()
"""
    assert run(tmp_path, job).returncode == 0 and captures(tmp_path / "run") == [("complete", [10, 11, 12])]


def test_when_one_rank_evaluates_all_ranks_record_the_next_try(tmp_path):
    job = """
import torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(model)
train(10, lambda: time.sleep(0.02))
if dist.get_rank() == 0:
    for _ in range(200_000): model.module.weight.neg()
time.sleep(1.5)
train(12, lambda: time.sleep(0.02))
dist.destroy_process_group()
"""
    (tmp_path / "train.py").write_text(LOOP + job)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", tmp_path / "train.py"]
    assert cli("run", "-o", tmp_path / "run", "--", *torchrun).returncode == 0
    assert [each["captures"][-1]["steps"] for each in manifests(tmp_path / "run")] == [[15, 16, 17]] * 2
    report = report_of(tmp_path / "run")
    assert all(step["step"] != 10 for rank in report["ranks"] for step in rank["steps"] if step["complete"])
