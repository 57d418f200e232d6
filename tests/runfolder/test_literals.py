"""No literal of the user's code reaches a stored file or a report."""

import gzip
import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, cli

import stepscope
from stepscope.runfolder.literals import masked_guard, masked_line
from stepscope.runfolder.stalls import Stall


@pytest.mark.parametrize(
    ("source", "number", "masked"),
    [
        ('if i==20: time.sleep(upload(token="hf_X"))  # hf_X\n', 1, "if i==...: time.sleep(upload(token=...))"),
        ("def f():\n\treturn g(b'X', 0xFF, -1.5e3, r'\\X' 'X')\n", 2, "return g(..., ..., -..., ...)"),
        ("send(f'X {key!r:>{9}} X {f\"X\"}', work.wait())\n", 1, "send(..., work.wait())"),
        ('send("""X\nX X""", other)\n', 1, "send(..."),
        ('send("""X\nX X""", other)\n', 2, "..., other)"),
        ('send(f"""X\nX{slow()} X\nX""")\n', 2, "..."),
        ('send("X \\\nX", other)\n', 2, "..., other)"),
        ('send(key, "X X\n', 1, "send(key,"),
        ('"""\nX\n', 2, ""),
        ("send()\n", 7, ""),
    ],
)
def test_a_line_keeps_its_names_and_operators(source, number, masked):
    assert masked_line(source.splitlines(keepends=True), number) == masked


@given(st.text("X#\\'\"{}() \n"), st.sampled_from(["", "b", "f"]), st.sampled_from(["'", '"', "'''", '"""']))
def test_no_line_of_any_string_shows(text, prefix, quote):
    text = text.replace("\\", "\\\\").replace(quote[0], "\\" + quote[0]).replace("{", "{{").replace("}", "}}")
    text = text if len(quote) == 3 else text.replace("\n", "\\\n")
    lines = f"send({prefix}{quote}{text}{quote}, last)  # X\n".splitlines(keepends=True)
    masked = [masked_line(lines, number + 1) for number in range(len(lines))]
    assert "X" not in "".join(masked) and masked[-1].endswith("..., last)")


@pytest.mark.parametrize(
    ("reason", "masked"),
    [
        ("0/1: key == 'hf_X'    # if key == \"hf_X\":  # job.py:3 in f", "key == ..."),
        ("0/0: G['config']['hf_X'] == 0.25", "config[...] == ..."),
        ("0/0: key == 'hf_X is cut off", "key =="),
        (
            "2/0: tensor 'batch['hf_X']' size mismatch at index 0. expected 4, actual 5  # f('hf_X')",
            "tensor 'batch[...]' size mismatch at index 0. expected 4, actual 5",
        ),
    ],
)
def test_a_guard_keeps_what_failed(reason, masked):
    assert masked_guard(reason) == masked_guard(masked) == masked


def test_a_record_of_the_first_release_is_reported_without_its_line(tmp_path):
    folder = next(shutil.copytree(ROOT / "tests/fixtures/run-format-1", tmp_path / "run").glob("rank0*"))
    threads = [{"id": 1, "name": None, "frames": [["job.py", 6, "train"]]}]
    record = json.loads(Stall(1, 5, "failed", lasted_s=99.0, code="hf_X {upload()}", threads=threads).to_json())
    del record["masked"]
    (folder / "hang-1.json").write_text(json.dumps(record))
    report = stepscope.load(folder.parent).report()
    for text in (report.to_json(), report.to_text(), report.to_html()):
        assert "job.py(6)" in text and "hf_X" not in text


JOB = """
import time, torch
weight = torch.zeros(1, requires_grad=True)
optimizer = torch.optim.SGD([weight])
def upload(token, account): return 3
@torch.compile(backend="eager")
def scale(x, key):
    return x * {"hf_X_0": 1, "hf_X_1": 2}[key]  # hf_X_comment
for i in range(30):
    scale(weight, f"hf_X_{i % 2}").sum().backward(); optimizer.step()
    if i == 20: time.sleep(upload("hf_X_token", 987654321987))  # hf_X_comment
"""


@pytest.mark.heavy
def test_a_job_that_stalls_and_recompiles_leaves_no_secret(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    (tmp_path / "c.json").write_text('{"monitor": {"hang_seconds": 1}}')
    words = "run", "--config", "c.json", "--stacks", "-o", "run", "job.py", "--key", "hf_X_argument"
    result = cli(*words, cwd=tmp_path, env={"HF_TOKEN": "hf_X_variable"})
    assert result.returncode == 0, result.stderr

    files = [path for path in tmp_path.glob("run/**/*") if path.is_file()]
    held = b"".join((gzip.decompress if path.suffix == ".gz" else bytes)(path.read_bytes()) for path in files)
    held = held.decode(errors="replace") + result.stderr + stepscope.load(tmp_path / "run").report().to_json()
    assert "time.sleep(upload(..., ...))" in held and '"key == ..."' in held
    assert "hf_X" not in held and "987654321987" not in held
