"""Gloo ranks that lose time in different code. A trace's times are microseconds."""

import pytest
from support import event, label, op, report_of, step, write
from support.steplog import BACKWARD, MODEL, write_job

from stepscope.runfolder.steplog import Name

pytestmark = pytest.mark.heavy

LOG = ("other", Name("log", "train.py", 9, None, "time.sleep"))
UPLOAD = ("other", Name("upload", "train.py", 14, None, "time.sleep"))
SAVE = ("other", Name("save", "train.py", 20, "torch.serialization._save"))
READ = ("data", Name("read", "data.py", 2, None, "time.sleep"))
LOOP = ("other", Name("pool", "train.py", 30, "torch.add"))


def run(folder, *ranks, logged=True, traced=None, unsampled=None, outermost="train"):
    """Each rank loses these milliseconds, by place, before 10 ms of work and a collective. Without a log, frames."""
    length = 10 + max(sum(own.values()) for own in ranks)
    for rank, own in enumerate(ranks[:traced]):
        events, frames, at = [], [], 0
        for number in range(5, 8):
            end = at + 1000 * length + 100
            events += [step(number, at, end + 100 - at), op("aten::ones", at, 1)]
            frames.append(event("python_function", f"train.py(50): {outermost}", at, end + 100 - at))
            for (phase, name), ms in own.items():
                events += [label("data", at + 1, 1000 * ms)] * (phase == "data")
                events += [op("aten::add", at + 2 + 20 * turn, 6) for turn in range(50 * ms * (name == LOOP[1]))]
                frame = event("python_function", f"{name.file}({name.line}): {name.text}", at + 1, 1000 * ms - 1)
                frames += [frame] * (name.text != outermost)
                at += 1000 * ms
            events += [op("aten::mm", at + 2, 9998), op("c10d::allreduce_", at + 10_000, 50)]
            events += [label("gloo:all_reduce", at + 10_020, end - at - 10_020, tid=11), op("aten::add_", end, 99)]
            at = end + 100
        write(folder / f"trace{rank}.json", events + frames * (not logged), rank, len(ranks))

    def step_of(rank, n):
        places = ranks[rank] | {BACKWARD: length - sum(ranks[rank].values())}
        return {"places": places, "idle": length - 10, "shares": {BACKWARD: length} if rank == unsampled else None}

    if logged:
        write_job(folder, 60, step_of, len(ranks))
    return report_of(folder)["findings"]


def brief(findings):
    return [(f["kind"], f["ranks"], f["where"].split()[0], pytest.approx(f["cost_ms"], rel=0.06)) for f in findings]


@pytest.mark.parametrize("logged", [True, False])
def test_what_one_rank_does_on_top_is_its_own_finding(tmp_path, logged):
    found = run(tmp_path, {LOG: 20}, {LOG: 20, UPLOAD: 30}, logged=logged)
    assert brief(found) == [("straggler", [1], "upload", 30), ("slow_host_code", [0, 1], "log", 20)]
    assert "fix of both" not in str(found)


@pytest.mark.parametrize(("traced", "logged"), [(2, True), (2, False), (1, True), (0, True)])
def test_losses_at_the_same_time_are_one_finding_that_names_both(tmp_path, traced, logged):
    found = run(tmp_path, {LOG: 25}, {UPLOAD: 30}, traced=traced, logged=logged)
    assert brief(found) == [("slow_host_code", [0, 1], "upload", 30)]
    assert "in log (train.py:9)" in found[0]["evidence"] and "The same goes" not in found[0]["evidence"]


def test_another_ranks_wait_for_data_is_named_as_what_hides_the_rest(tmp_path):
    found = run(tmp_path, {READ: 20}, {UPLOAD: 30})
    assert brief(found) == [("straggler", [1], "upload", 10)]
    assert "Rank 0 loses 20.0 ms waiting for data." in found[0]["evidence"]


def test_a_caller_s_name_for_the_same_functions_is_no_difference(tmp_path):
    found = run(tmp_path, {LOG: 21, UPLOAD: 11, SAVE: 8}, {LOG: 19, UPLOAD: 12, SAVE: 9}, logged=False)
    assert [(each["kind"], each["ranks"]) for each in found] == [("slow_host_code", [0, 1])]


def test_a_peer_without_samples_of_the_common_code_still_shares_it(tmp_path):
    found = run(tmp_path, {LOG: 8}, {LOG: 8}, {LOG: 8, UPLOAD: 30}, unsampled=1)
    assert brief(found) == [("straggler", [2], "upload", 30), ("slow_host_code", [0, 1, 2], "log", 8)]


def test_more_functions_than_are_kept_make_no_straggler(tmp_path):
    def step_of(rank, n):
        places = {("other", LOG[1]._replace(text=f"f{each}")): 15 + (each != 7 + rank) for each in range(9)}
        return {"places": places | {BACKWARD: 40}}

    found = report_of(write_job(tmp_path, 200, step_of, 2))["findings"]
    assert [(each["kind"], each["ranks"]) for each in found] == [("slow_host_code", [0, 1])]


def test_one_ranks_checkpoints_are_not_taken_for_the_logging_of_all(tmp_path):
    def step_of(rank, n):
        saving = {BACKWARD: 190} if rank else {SAVE: 180}
        return {"places": {MODEL: 10, BACKWARD: 10, LOG: 20} | (saving if n % 10 == 7 else {})}

    found = report_of(write_job(tmp_path, 200, step_of, 2))["findings"]
    assert brief(found) == [("slow_host_code", [0, 1], "log", 20), ("straggler", [0], "save", 18)]


def test_a_few_samples_on_one_rank_do_not_make_a_function_its_own(tmp_path):
    def step_of(rank, n):
        shares = {LOG: 20, UPLOAD: 600} if rank and n % 40 == 0 else {LOG: 20}
        return {"places": {BACKWARD: 20, LOG: 20, UPLOAD: 15}, "shares": shares | {BACKWARD: 20}}

    found = report_of(write_job(tmp_path, 280, step_of, 2))["findings"]
    assert [(each["kind"], each["ranks"]) for each in found] == [("slow_host_code", [0, 1])]


def test_a_caller_s_name_on_the_worse_rank_is_no_difference_either(tmp_path):
    tidy = ("other", LOG[1]._replace(text="tidy"))
    ranks = {tidy: 50, LOG: 11, UPLOAD: 6, SAVE: 4}, {tidy: 50, LOG: 9, UPLOAD: 7, SAVE: 5}
    assert brief(run(tmp_path, *ranks, logged=False)) == [("slow_host_code", [0, 1], "tidy", 71)]


def test_a_function_in_place_of_a_part_of_the_common_code_makes_no_straggler(tmp_path):
    assert brief(run(tmp_path, {LOG: 60}, {LOG: 42, UPLOAD: 18})) == [("slow_host_code", [0, 1], "log", 60)]


def test_parts_that_are_too_small_alone_are_one_finding(tmp_path):
    def step_of(rank, n):
        return {"places": {MODEL: 40, BACKWARD: 52 - 9 * rank, LOG: 9, UPLOAD: 9 * rank}}

    assert len(report_of(write_job(tmp_path, 100, step_of, 2))["findings"]) == 1


def test_no_rank_is_said_to_run_a_function_that_it_does_not(tmp_path):
    (finding,) = run(tmp_path, {LOG: 25}, {LOG: 25}, {LOG: 25}, {UPLOAD: 30})
    assert "On ranks 0-2, the time goes to other code" in finding["evidence"]
    assert "The same goes" not in finding["evidence"]


def test_a_guess_at_where_collections_are_is_no_difference(tmp_path):
    def step_of(rank, n):
        return {"places": {MODEL: 20 + 10 * rank, BACKWARD: 30 - 10 * rank}, "gc_ns": 10 * 10**6}

    (finding,) = report_of(write_job(tmp_path, 100, step_of, 2))["findings"]
    assert finding["evidence"].endswith("The same goes for rank 1.")


@pytest.mark.parametrize("logged", [True, False])
@pytest.mark.parametrize(("common", "extra"), [(LOG, LOOP), (LOOP, UPLOAD)])
def test_a_loop_is_told_from_other_code(tmp_path, common, extra, logged):
    found = run(tmp_path, {common: 20}, {common: 20, extra: 30}, {common: 20}, logged=logged)
    assert brief(found) == [("straggler", [1], extra[1].text, 30), ("slow_host_code", [0, 1, 2], common[1].text, 20)]


def test_a_rank_without_a_trace_is_not_taken_to_lack_a_loop(tmp_path):
    found = run(tmp_path, {LOG: 20, LOOP: 30}, {LOG: 20, LOOP: 30}, traced=1)
    assert [each["kind"] for each in found] == ["slow_host_code"]


@pytest.mark.parametrize("outermost", ["train", "<module>"])
def test_a_little_of_the_caller_s_own_time_hides_no_straggler(tmp_path, outermost):
    common = {LOG: 20, ("other", LOG[1]._replace(text=outermost)): 4}
    found = run(tmp_path, common, common | {UPLOAD: 30}, common, logged=False, outermost=outermost)
    assert brief(found) == [("straggler", [1], "upload", 30), ("slow_host_code", [0, 1, 2], "log", 24)]


def test_a_name_that_ends_as_another_does_is_another_function(tmp_path):
    common = {("other", LOG[1]._replace(text="load")): 20}
    found = run(tmp_path, common, common | {UPLOAD: 30}, common, logged=False)
    assert brief(found) == [("straggler", [1], "upload", 30), ("slow_host_code", [0, 1, 2], "load", 20)]


@pytest.mark.parametrize(("usual", "own", "extra"), [(60, 51, 30), (100, 85, 40)])
def test_what_the_others_spend_more_on_the_common_code_comes_off_a_straggler(tmp_path, usual, own, extra):
    found = run(tmp_path, {LOG: usual}, {LOG: own, UPLOAD: extra})
    assert brief(found) == [("slow_host_code", [0, 1], "log", usual), ("straggler", [1], "upload", own + extra - usual)]


def test_but_not_off_another_straggler(tmp_path):
    found = run(tmp_path, {LOG: 60}, {LOG: 60}, {LOG: 47, UPLOAD: 32}, {LOG: 60, UPLOAD: 30})
    assert brief(found)[1] == ("straggler", [2, 3], "upload", 30)
