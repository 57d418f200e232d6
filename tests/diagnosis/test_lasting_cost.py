"""Steps that stay slower after the first window are charged to the profiler. Times are milliseconds."""

import pytest
from support import kinds, report_of
from support.steplog import LOAD, MODEL, Writer, plus

from stepscope.capture.monitor.lasting_cost import LastingCost
from stepscope.runfolder.steplog import Flag

WINDOW = range(40, 44)


def report(folder, more, **options):
    """Of a log that the monitor's comparison has seen. A step takes 20 ms, and `more(step)` is a place and a time."""
    writer, comparison = Writer(folder, **options), LastingCost()
    add = writer.log.add

    def add_and_compare(row, tally):
        add(row, tally)
        if event := comparison.add(row):
            writer.log.add_event(event)

    writer.log.add = add_and_compare
    for step in range(4000):
        writer.step(plus(*more(step)), flags=Flag.RECORDED * (step in WINDOW))
    writer.save()
    return report_of(folder)


def test_a_rise_with_the_window_is_the_profilers(tmp_path):
    found = report(tmp_path, lambda step: (MODEL, 6 * (step >= 40)))
    time = found["step_log"]["step_time"]
    assert "slowdown" not in kinds(found, "findings")
    assert (time["mean_ms"], time["phases_ms"]["forward"]) == pytest.approx((20, 8))
    (message,) = (each["message"] for each in found["warnings"] if each["kind"] == "lasting_profiler_cost")
    assert "at step 40, steps are 30% slower (26.0 ms against 20.0 ms)" in message


def test_a_later_slowdown_is_costed_without_it(tmp_path):
    found = report(tmp_path, lambda step: (MODEL, 4 * (step >= 40) + 30 * (step >= 1000)))
    (finding,) = (each for each in found["findings"] if each["kind"] == "slowdown")
    assert (finding["first_step"], finding["cost_ms"]) == (1000, pytest.approx(30))


@pytest.mark.parametrize(
    "more",
    [
        pytest.param(lambda step: (LOAD, 6 * (step >= 40)), id="in the loader"),
        pytest.param(lambda step: (MODEL, 30 * (step >= 40)), id="too large"),
        pytest.param(lambda step: (MODEL, 6 * (step >= 41)), id="inside the window"),
        pytest.param(lambda step: (MODEL, 6 * (step >= 45)), id="just after the window"),
        pytest.param(lambda step: (MODEL, min(step, 200) / 4), id="a trend"),
        pytest.param(lambda step: (MODEL, 6 * (step >= 100)), id="later"),
        pytest.param(lambda step: (MODEL, 6 * (40 <= step < 200)), id="passing"),
        pytest.param(lambda step: (MODEL, 6 * (step % 2) + (step >= 40)), id="within the scatter"),
    ],
)
@pytest.mark.parametrize("timed", [True, False])
@pytest.mark.heavy
def test_other_rises_are_not(tmp_path, more, timed):
    assert "lasting_profiler_cost" not in kinds(report(tmp_path, more, timed=timed))
