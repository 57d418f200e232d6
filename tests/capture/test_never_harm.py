"""Each hazard of jobs/hazards.py, in a process of its own."""

import re
import sys

import pytest
from support import JOBS, captures, execute, kinds, manifests, needs_all_threads, report_of

pytestmark = pytest.mark.heavy

FIRST, SECOND = ("complete", [1, 2]), ("complete", [5])
CUT, SKIPPED, FAILED, LOST = ("cut_short", [1]), ("skipped", []), ("failed", []), ("recording", [])
TRAINED, HANDLED = "trained\n", "handled\ntrained\n"

EXPECTED = {
    "double_stop": (0, TRAINED, [CUT]),
    "stop_from_another_thread": (0, TRAINED, [CUT]),
    "second_profiler": (0, TRAINED, [FIRST, SECOND]),
    "rival_inside_window": (0, TRAINED, [CUT, SECOND]),
    "rival_during_warmup": (0, TRAINED, [SKIPPED, SECOND]),
    "rival_warming_up_first": (0, TRAINED, [SKIPPED, SECOND]),
    "rival_on_another_thread": (0, TRAINED, [SKIPPED, SECOND]),
    "rival_on_another_thread_during_warmup": (0, TRAINED, [SKIPPED, SECOND]),
    "rival_after_the_main_thread_has_ended": (0, TRAINED, [SKIPPED, SECOND]),
    "rival_beside_all_threads": (0, TRAINED, [SKIPPED, SKIPPED]),
    "rival_outlasting_the_window": (0, TRAINED, [SKIPPED, SECOND]),
    "rival_outlasting_all_threads": (0, TRAINED, [SKIPPED, SKIPPED]),
    "annotator_inside_window": (0, TRAINED, [CUT, SECOND]),
    "busy_threads_at_the_edges": (0, TRAINED, [("complete", [0]), SKIPPED, SKIPPED]),
    "recording_thread_ends": (0, "", [CUT]),
    "handler_raises": (0, TRAINED, [FIRST, SECOND]),
    "exception": (1, "", [CUT]),
    "exit_call": (3, "", [CUT]),
    "sigterm_unhandled": (-15, "", [CUT]),
    "sigterm_between_windows": (-15, "", [("complete", [1])]),
    "sigterm_while_saving": (-15, "", [FIRST]),
    "sigterm_while_stopping": (-15, "", [FIRST]),
    "sigterm_handler_returns": (0, HANDLED, [CUT, SECOND]),
    "sigterm_handler_exits_at_once": (4, "", [CUT]),
    "sigterm_handler_set_inside_window": (0, HANDLED, [CUT, SECOND]),
    "sigterm_handler_that_dies_if_it_found_none": (-15, "", None),
    "sigterm_while_another_thread_steps": (-15, "", None),
    "interrupt_while_stopping": (0, TRAINED, [("failed", []), SECOND]),
    "sigterm_handler_of_an_event_loop": (0, "trained\nhandled\n", [CUT, SECOND]),
    "sigterm_handler_in_native_code": (-15, "Stack .*", [CUT]),
    "sigterm_inside_backward": (0, HANDLED, [CUT, SECOND]),
    "sigterm_inside_backward_unhandled": (-15, "", [CUT]),
    "sigterm_while_stuck_in_native_code": (-15, "", [FIRST, LOST]),
    "sigterm_to_a_forked_child": (0, TRAINED, [FIRST, SECOND]),
    "sigkill": (-9, "", None),
    "unwritable_folder": (0, TRAINED, None),
    "export_fails_midway": (0, TRAINED, [FAILED, SECOND]),
    "move_fails_midway": (0, TRAINED, [("failed", [1, 2]), SECOND]),
    "worker_forked_in_window": (0, TRAINED, [FIRST, SECOND]),
    "endless_step": (0, TRAINED, [CUT, SECOND]),
    "two_jobs_in_one_folder": (0, TRAINED * 3, [FIRST, SECOND]),
    "zero_steps": (0, "", []),
    "zero_steps_inside_window": (0, "", [("cut_short", [])]),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hazards")
    result = execute(sys.executable, JOBS / "hazards.py", folder, env={"TMPDIR": str(folder), "OMP_NUM_THREADS": "1"})
    assert result.returncode == 0, result.stderr
    (folder / "statuses").write_text(result.stdout)
    return folder


MARKS = {"busy_threads_at_the_edges": needs_all_threads()}


@pytest.mark.parametrize("hazard", [pytest.param(each, marks=MARKS.get(each, ())) for each in EXPECTED])
def test_the_job_ends_as_it_would_have_and_keeps_what_was_recorded(root, hazard):
    statuses = dict(line.split() for line in (root / "statuses").read_text().splitlines())
    status, output, wanted = EXPECTED[hazard]
    errors = (root / f"{hazard}.err").read_text()

    assert statuses.keys() == EXPECTED.keys()
    assert int(statuses[hazard]) == status, errors
    assert re.fullmatch(output, (root / f"{hazard}.out").read_text(), re.DOTALL)
    assert ("Traceback" in errors) == (hazard == "exception"), errors
    if wanted is not None:
        assert captures(root / hazard) == wanted
        saved = [step for status, steps in wanted if status in ("complete", "cut_short") for step in steps]
        steps = report_of(root / hazard)["ranks"][0]["steps"] if saved else []
        assert [step["step"] for step in steps if step["complete"]] == saved
        # A process that dies on the spot may be replacing its manifest.
        left = {path.name for path in (root / hazard).rglob("*.partial")}
        assert left <= ({"manifest.json.partial"} if status < 0 else set())


@pytest.mark.parametrize(
    ("hazard", "status"),
    [
        ("exception", "interrupted"),
        ("sigterm_unhandled", "interrupted"),
        ("sigkill", "running"),
        ("zero_steps", "finished"),
    ],
)
def test_the_manifest_says_how_the_job_ended(root, hazard, status):
    assert manifests(root / hazard)[0]["status"] == status


def test_exiting_inside_a_window_adds_nothing_to_the_jobs_output(root):
    assert (root / "exit_call.err").read_text() == ""


def test_after_sigkill_the_earlier_window_is_readable(root):
    assert [step["step"] for step in report_of(root / "sigkill")["ranks"][0]["steps"]] == [1, 2]


def test_a_handlers_fault_is_logged_and_recorded(root):
    faults = [capture["faults"] for capture in manifests(root / "handler_raises")[0]["captures"]]
    assert faults == [
        ["on_trace_ready failed with ZeroDivisionError"],
        ["on_trace_ready failed with SystemExit"],
    ]
    assert (root / "handler_raises.err").read_text().count("on_trace_ready failed") == 2
    assert kinds(report_of(root / "handler_raises")) == ["window_fault"] * 2


@pytest.mark.parametrize("hazard", ["unwritable_folder", "move_fails_midway"])
def test_a_trace_that_cannot_be_moved_is_kept_where_the_log_says(root, hazard):
    kept = re.search(r"the trace is in (\S+)\. ", (root / f"{hazard}.err").read_text())[1]
    assert report_of(kept)["step_time"]["count"] == 2


def test_a_step_that_outgrows_the_budget_is_cut_at_a_mark(root):
    assert "past the memory budget of 5 MB" in manifests(root / "endless_step")[0]["captures"][0]["reason"]


def test_jobs_and_reruns_in_one_folder_are_each_readable_alone(root):
    for attempt in (1, 2, 3):
        steps = report_of(root / "two_jobs_in_one_folder", attempt=attempt)["ranks"][0]["steps"]
        assert [step["step"] for step in steps] == [1, 2, 5]
