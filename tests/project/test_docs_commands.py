"""The commands in the docs' `sh` blocks, run word for word by a shell."""

import gzip
import re
import shlex
import shutil

import pytest
from support import ROOT, STEPSCOPE, execute
from support.ascend_files import write_capture

FIRST = ("README.md", "docs/quick-start.md")
NOT_HERE = re.compile(r"^pip |nsys|\.sqlite|torchrun|--ray")
"""Installs, Nsight Systems, launchers and Ray have tests of their own. test_docs.py checks these lines' flags."""


def commands_of(page):
    blocks = re.findall(r"^```sh\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.M)
    lines = (re.sub(r"\s+# .*", "", line) for block in blocks for line in block.splitlines())
    return [line for line in lines if line and not NOT_HERE.search(line)]


def follow(page, folder):
    """Return all that each command printed."""
    printed = {}
    for line in commands_of(page):
        script = f'stepscope() {{ {shlex.join(STEPSCOPE)} "$@"; }}; {line}'
        result = execute("bash", "-c", script, cwd=folder, env={"OMP_NUM_THREADS": "1"})
        printed[line] = result.stdout + result.stderr
        assert result.returncode == 0 and printed[line] and "Traceback" not in printed[line], (line, printed[line])
    return printed


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    shutil.copytree(ROOT / "examples", folder / "examples")
    return folder, {line: text for page in FIRST for line, text in follow(page, folder).items()}


@pytest.mark.heavy
def test_the_first_commands_find_the_fault_and_confirm_the_fix(clone):
    folder, printed = clone
    assert "1. The step waits for data" in printed["stepscope report runs/before"]
    assert "__getitem__ (" in printed["stepscope run -o runs/before examples/train.py"]
    assert "faster" in printed["stepscope diff runs/before runs/after"].splitlines()[0].lower()
    assert all((folder / name).stat().st_size for name in ("runs/before/report.html", "report.html", "a.pftrace"))


PAGES = [str(path.relative_to(ROOT)) for path in sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.heavy
@pytest.mark.parametrize("page", [page for page in PAGES if page not in FIRST and commands_of(page)])
def test_the_commands_of_each_page_work(clone, tmp_path, page):
    shutil.copytree(clone[0] / "runs", tmp_path / "runs")
    for name in ("baseline", "cpu", "graphs"):
        shutil.copytree(tmp_path / "runs/a", tmp_path / "runs" / name)
    (tmp_path / "trace.json").write_bytes(gzip.decompress(next(tmp_path.glob("runs/a/*/*.gz")).read_bytes()))
    (tmp_path / "my_package").mkdir()
    for script in ("train.py", "my_package/train.py"):
        shutil.copy(ROOT / "examples/train.py", tmp_path / script)
    shutil.copytree(ROOT / "tests/fixtures/paddle-3.3.1", tmp_path / "profiler_log")
    write_capture(tmp_path / "profiles" / "one_ascend_pt", "text")

    assert follow(page, tmp_path)
