"""Groups, peers and ranks, from what torch writes into the events."""

import pytest
from support import kernel, label, launch, report_of, step, write

import stepscope
from stepscope.analysis.collectives.words import ranks_of


def shortened(ranks, last=True):
    return str(list(ranks[:30]))[:-1] + (f", ..., {ranks[-1]}]" if last else ", ...]")


def collective(name, correlation, ts, dur, ranks, group="0", **more):
    work = kernel("ncclDevKernel_Generic", ts, dur, correlation)
    work["args"] |= {
        "Collective name": name,
        "In msg nelems": 250_000,
        "Out msg nelems": 250_000,
        "dtype": "Float",
        "Process Group Name": group,
        "Group size": len(ranks),
        **more,
        "Process Group Ranks": shortened(ranks) if len(ranks) > 30 else str(list(ranks)),
    }
    return [label(f"nccl:{name}", correlation, 5), launch(correlation, correlation + 1), work]


def test_a_shortened_list_is_whole_again_if_its_stride_is_even():
    even, uneven = range(3, 515, 8), [*range(40), 99]
    assert ranks_of(shortened(even)) == ranks_of(shortened(even), 64) == tuple(even)
    assert ranks_of(shortened(even, last=False), 64) == tuple(even)
    assert ranks_of(shortened(even, last=False)) is ranks_of(shortened(uneven), 41) is None
    assert ranks_of(shortened([0, 1, *range(8, 48)]), 42) is ranks_of("[0, 1, ...]", 2**60) is None


@pytest.mark.parametrize("ranks", [range(64), [0, 1, *range(8, 70)]], ids=["even", "uneven"])
@pytest.mark.heavy
def test_a_large_group_has_its_size_and_bus_bandwidth(tmp_path, ranks):
    events = [step(1, 0, 2000), *collective("allreduce", 10, 100, 1000, ranks, "5")]
    (row,) = stepscope.load(write(tmp_path / "t.json", events, 0, 128)).summary().collectives
    assert (row["group_size"], row["bus_gb_per_s"]) == (64, pytest.approx(2 * 63 / 64))


def test_the_world_size_comes_from_the_default_group_when_the_header_is_gone(tmp_path):
    part = collective("allreduce", 20, 1100, 500, range(8), "3")
    whole = collective("allreduce", 10, 100, 500, range(64))
    assert report_of(write(tmp_path / "a.json", [step(1, 0, 2000), *whole, *part]))["world_size"] == 64
    assert report_of(write(tmp_path / "b.json", [step(1, 0, 2000), *part]))["world_size"] is None


def test_a_send_is_matched_by_the_peer_in_its_arguments(tmp_path):
    for rank, name, argument, late in ((2, "send", {"Dst Rank": 6}, 0), (6, "recv", {"Src Rank": 2}, 600)):
        events = [step(number, 2000 * number, 2000) for number in range(3)]
        for at in (0, 2000, 4000):
            events += collective(name, at + 10, at + 100 + late, 1000 - late, [2, 6], "4", **argument)
        write(tmp_path / f"{rank}.json", events, rank, 8, host_name="one")
    (row,) = stepscope.load(tmp_path).summary().collectives
    assert (row["operation"], row["ranks"]) == ("send_recv", [2, 6]) and row["matched_by"]


@pytest.mark.parametrize("marked", [True, False])
@pytest.mark.heavy
def test_ranks_under_one_pid_are_told_apart_or_refused(tmp_path, marked):
    def events(rank):
        own = [step(1, rank, 100)] * marked
        for number in range(1, 5):
            own += [launch(number, 10 * number + rank), kernel("gemm", 10 * number + 5, 2 + rank, number, device=rank)]
        return own

    with pytest.raises(stepscope.StepscopeError, match="several ranks or runs under one process id"):
        report_of(write(tmp_path / "a.json", events(0) + events(1)))
    tagged = [each | {"args": each["args"] | {"rank": rank}} for rank in (0, 1) for each in events(rank)]
    ranks = report_of(write(tmp_path / "b.json", tagged))["ranks"]
    assert [(rank["rank"], rank["device_time"]["busy_ms"]) for rank in ranks] == [(0, 0.008), (1, 0.012)]
