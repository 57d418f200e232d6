"""The checks that `stepscope run` leaves a job as it is, for any device."""

import json
import sys

import pytest

from stepscope.runfolder.steplog_reading import read_step_log
from support import JOBS, cli, execute, report_of

MORE_CPU_S, MORE_MB = 3.0, 300
"""What a job may take under stepscope beyond a quarter more time than alone, and beyond its own peak."""

STEPS = 24

_WHOLE, _AGAIN = [("complete", [10, 11, 12])], [("cut_short", [10]), ("complete", [15, 16, 17])]
SINGLE = {
    **dict.fromkeys(("move@9", "fork@11", "fork@15", "join_all@13", "join_all@20", "recurse@11", "warn@11"), _WHOLE),
    **dict.fromkeys(("block_a_signal@3", "block_a_signal@11", "block_a_signal@13", "block_a_signal@20"), _WHOLE),
    **dict.fromkeys(("warn@3", "warn_in_backward@3", "time_out@11", "load_with_workers@20", "evaluate@9"), _WHOLE),
    **dict.fromkeys(("move@11", "reload@11", "swap_on_another_thread@11"), _AGAIN),
    **dict.fromkeys(("evaluate@11", "generate_without_modules@11"), _AGAIN),
}
"""One behaviour at one step, and the windows that are then saved."""


def results(folder):
    return json.loads((folder / "results.json").read_text())


def own_folder(run, result):
    return next(run.glob(f"rank*_{result['pid']}"))


def recorded(folder):
    return [(status, steps) for status, steps in captures_of(folder) if steps]


def captures_of(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    return [(capture["status"], capture["steps"]) for capture in manifest["captures"]]


def alone_and_profiled(folder, device, seeds):
    alone = execute(sys.executable, JOBS / "behaviours.py", folder / "alone", device, *seeds)
    profiled = cli("run", "-o", folder / "run", JOBS / "behaviours.py", folder / "profiled", device, *seeds)
    assert (alone.returncode, profiled.returncode) == (0, 0), alone.stderr + profiled.stderr
    return results(folder / "alone"), results(folder / "profiled")


def assert_same(alone, profiled, more_mb):
    assert alone["status"] in (0, 3) and "Traceback" not in alone["err"], alone["err"]
    assert (profiled["status"], profiled["out"]) == (alone["status"], alone["out"]), profiled["err"]
    assert "Traceback" not in profiled["err"], profiled["err"]
    assert profiled["cpu_s"] < 1.25 * alone["cpu_s"] + MORE_CPU_S
    assert profiled["peak_mb"] < alone["peak_mb"] + more_mb


class Behaviours:
    device = "cpu"
    seeds = tuple(map(str, range(16)))
    singles = tuple(SINGLE)
    more_mb = MORE_MB

    @pytest.fixture(scope="class")
    @classmethod
    def jobs(cls, tmp_path_factory):
        """What each did alone, and under stepscope, and the folder of the latter."""
        folder = tmp_path_factory.mktemp("behaviours")
        alone, profiled = alone_and_profiled(folder, cls.device, [*cls.singles, *cls.seeds])
        return {seed: (alone[seed], profiled[seed], own_folder(folder / "run", profiled[seed])) for seed in alone}

    def pytest_generate_tests(self, metafunc):
        if "seed" in metafunc.fixturenames:
            metafunc.parametrize("seed", self.singles)

    def test_each_behaviour_has_its_own_outcome_and_a_window_is_still_recorded(self, jobs, seed):
        alone, profiled, folder = jobs[seed]
        assert_same(alone, profiled, self.more_mb)
        assert recorded(folder) == SINGLE[seed]

    def test_generated_jobs_have_their_own_output_parameters_random_state_and_status(self, jobs):
        for seed in self.seeds:
            assert_same(*jobs[seed][:2], self.more_mb)


class Frameworks:
    device = "cpu"

    @pytest.fixture(scope="class")
    @classmethod
    def jobs(cls, tmp_path_factory):
        """Each job's output, and its own folder."""
        folder = tmp_path_factory.mktemp("frameworks")
        (folder / "c.json").write_text('{"monitor": {"hang_seconds": 2}}')
        options = ["-o", folder / "run", "--config", folder / "c.json"]
        assert cli("run", *options, JOBS / "frameworks.py", folder, cls.device).returncode == 0
        for name, result in results(folder).items():
            assert result["status"] == 0, f"{name}: {result['err']}"
        return {name: (result["out"], own_folder(folder / "run", result)) for name, result in results(folder).items()}

    @pytest.mark.parametrize("name", ["zero_2", "zero_8", "direct_engine", "backward_thread", "worker_after_a_monitor"])
    def test_each_iteration_is_one_step_with_all_its_phases(self, jobs, name):
        _, folder = jobs[name]
        rows = read_step_log(folder).rows()
        assert [row.step for row in rows] == list(range(1, STEPS) if name.startswith("worker") else range(STEPS))
        assert all(min(row.data_ns, row.forward_ns, row.backward_ns, row.optimizer_ns) > 0 for row in rows)
        assert recorded(folder) == [("complete", [10, 11, 12])]
        assert all(all(step["phases_ms"].values()) for step in report_of(folder)["ranks"][0]["steps"])

    def test_backward_on_another_thread_leaves_the_loading_in_the_log(self, jobs):
        _, folder = jobs["backward_thread"]
        assert min(row.data_ns for row in read_step_log(folder).rows()) >= 40e6
        assert report_of(folder)["findings"][0]["kind"] == "input_bound"

    @pytest.mark.parametrize(
        ("name", "windows"),
        [
            ("graph_3", [("complete", [10, 11, 12])]),
            ("graph_9", [("complete", [10, 11, 12])]),
            ("graph_10", [("complete", [15, 16, 17])]),
            ("graph_12", [("cut_short", [10, 11]), ("complete", [15, 16, 17])]),
            ("graph_without_optimizer", [("complete", [10, 11, 12])]),
        ],
    )
    def test_replays_are_steps_and_the_capture_is_left_alone(self, jobs, name, windows):
        output, folder = jobs[name]
        assert output == "whole False\n" and recorded(folder) == windows
        assert len(read_step_log(folder).rows()) == STEPS

    @pytest.mark.parametrize(("name", "windows"), [("unseen_3", []), ("unseen_11", [("cut_short", [10])])])
    def test_replays_that_are_not_seen_leave_no_window_open_and_are_no_hang(self, jobs, name, windows):
        output, folder = jobs[name]
        assert output == "whole False\n" and recorded(folder) == windows
        assert not list(folder.glob("hang*"))
