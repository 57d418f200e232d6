"""Every adapter's example, with no process group and on two gloo ranks."""

import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from support import JOBS, ROOT, execute, kinds, nsys_path, operators_of, report_of
from support.compat import reported

pytestmark = pytest.mark.heavy

NAMES = {
    "native": r"rank{rank}_.*/step2\.pt\.trace\.json\.gz",
    "foundationvision": r"tiny_world_size-{size}-rank{rank}-[\d_-]{{19}}\.json\.gz",
    "mindspeed": r"[^/]+_\d+\.\d+\.pt\.trace\.json",
    "paddle": r"host_[^/]+pid_\d+_rank{rank}_time_[\d_]+\.paddle_trace\.json",
    "verl": r"train_step3_rank{rank}(-of-2)?_pid\d+_\d{{17}}\.json\.gz",
    "windowed": r"prof_start_2_end_4_rank_{rank}\.json",
    "xformers": r"profile_CPU_CUDA_000004/rank{rank}_[^/]+_\d+\.\d+\.pt\.trace\.json\.gz",
}


@pytest.fixture(scope="module", params=[1, 2], ids=["alone", "gloo"])
def job(request, tmp_path_factory):
    folder, size = tmp_path_factory.mktemp("examples"), request.param

    def run(rank):
        group = [folder / "rendezvous", rank] if size > 1 else []
        return execute(sys.executable, JOBS / "compat_examples.py", *group, cwd=folder, env={"OMP_NUM_THREADS": "1"})

    with ThreadPoolExecutor() as pool:
        results = list(pool.map(run, range(size)))
    assert [done.returncode for done in results] == [3] * size, [done.stderr for done in results]
    return SimpleNamespace(runs=folder / "runs", size=size, results=results)


@pytest.mark.parametrize("name", NAMES)
def test_each_rank_writes_the_old_file_names_and_the_folder_gives_a_report(job, name):
    folder = job.runs / name
    files = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
    for rank in range(job.size):
        assert any(re.fullmatch(NAMES[name].format(rank=rank, size=job.size), file) for file in files), files
    steps = [4, 5, 6, 7, 8] if name == "foundationvision" else [2, 3]
    assert reported(folder) == dict.fromkeys(range(job.size), steps)
    assert not {"other_attempts", "unreadable_file", "missing_ranks", "not_analysed"} & set(kinds(report_of(folder)))


def test_the_summaries_are_printed(job):
    for done in job.results:
        assert re.search(r"rows/s.*Operator Summary.*aten::addmm.*Steps counted *: 2.*Step time", done.stdout, re.S)
        assert "Training goes on" not in done.stderr


def test_an_exit_while_recording_keeps_the_status_and_the_trace(job):
    assert reported(job.runs / "exit") == {rank: [3, 4] for rank in range(job.size)}


def test_only_the_chosen_rank_records(job):
    assert (reported(job.runs / "second") == {1: [10]}) if job.size == 2 else not (job.runs / "second").exists()


def test_a_rank_that_runs_ahead_joins_a_replay(job):
    if job.size == 1:
        pytest.skip("needs two ranks")
    steps = reported(job.runs / "replay")
    assert steps[0] == steps[1] == [0, 1, steps[0][2], steps[0][2] + 1] and steps[0][2] > 43


@pytest.mark.skipif(not shutil.which("nsys", path=nsys_path()), reason="needs nsys")
def test_verl_and_xformers_reach_real_nsys(tmp_path):
    nsys = [shutil.which("nsys", path=nsys_path()), "profile", "-t", "nvtx", "-s", "none", "--cpuctxsw=none"]
    done = execute(*nsys, "--export=sqlite", "-o", tmp_path / "out", sys.executable, JOBS / "compat_nsys.py", tmp_path)
    assert done.returncode == 0 and "Training goes on" not in done.stdout + done.stderr, done.stderr
    assert reported(tmp_path / "out.sqlite") == {0: [1, 7]}
    assert {"controller", "actor_update"} <= set(operators_of(tmp_path / "out.sqlite"))


def test_importing_the_adapters_loads_no_other_package():
    code = (
        "import sys; before = set(sys.modules);"
        "from stepscope.compat import foundationvision, mindspeed, paddle, verl, xformers;"
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    assert execute(sys.executable, "-c", code).stdout.split() == ["stepscope"]


def test_every_public_name_is_in_the_migration_page():
    from stepscope.compat import foundationvision, mindspeed, paddle, verl, xformers

    words = set(re.findall(r"\w+", (ROOT / "docs/migration.md").read_text()))
    for module in (foundationvision, mindspeed, paddle, verl, xformers):
        assert set(module.__all__) <= words
