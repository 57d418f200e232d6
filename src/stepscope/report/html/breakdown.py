"""Where the step goes, and why the device is idle."""

from __future__ import annotations

from stepscope.report.gaps import NamedTime, SiteReport
from stepscope.report.gaps_view import LABELS
from stepscope.report.html.panels import Column, Panel, Part, Section, bars, facts, in_ms, section, table, time_parts
from stepscope.report.report import RankReport, Report
from stepscope.report.steplog_view import phases_title
from stepscope.report.text import number, percent, shortened


def step_parts(report: Report) -> tuple[str, list[Part]]:
    """A title, and the partition that the terminal shows too."""
    if report.step_time is not None:
        return "Where the step goes", time_parts(report.step_time.breakdown_ms)
    if report.step_log is not None:
        return phases_title(report.step_log.step_time), time_parts(report.step_log.step_time.phases_ms)
    return "", []


def breakdown_section(report: Report, most: int) -> list[Section]:
    title, parts = step_parts(report)
    time = report.step_time
    on_host = time_parts(time.phases_ms) if time and time.phases_ms.keys() != time.breakdown_ms.keys() else []
    on_host = [] if on_host == parts or len(on_host) < 2 else on_host
    rows = [vars(rank.device_time) | {"rank": rank.rank} for rank in report.ranks if rank.device_time]
    names = ("span", "busy", "idle", "compute", "comm", "exposed_comm", "exposed_copy")
    columns = [Column(name.replace("_", " ").capitalize(), f"{name}_ms", "ms") for name in names]
    return section(
        "breakdown",
        "Breakdown",
        bars("breakdown-parts", title, parts, "By what held the job up. The parts add up to the whole."),
        bars("host-phases", "What the host was doing", on_host, "The same step, by the phase of the training thread."),
        table(
            "device-time",
            "Device time",
            rows,
            [Column("Rank", "rank", "id"), *columns],
            most=4 * most,
            lead="Over the whole trace. Exposed time is not hidden behind compute.",
            rest="stepscope report --json",
        ),
    )


def device_section(report: Report, most: int) -> list[Section]:
    """Of the rank whose device is idlest, as in the terminal."""
    rank = max(report.ranks, key=lambda each: each.idle.total_ms if each.idle else -1, default=None)
    if rank is None or rank.idle is None:
        return []
    idle, whose = rank.idle, f" Of rank {rank.rank}, the idlest." if len(report.ranks) > 1 else ""
    scope = "a step" if idle.steps else "in all"
    extent = "the complete traced steps" if idle.steps else "the whole trace"
    extent += " of one capture" * (len(rank.files) > 1)
    of_rank = f"Rank {rank.rank}, over {extent}."
    remarks = {"host_code": _first(idle.host_code), "launching": _first(idle.launching)}
    causes = time_parts(_falling(idle.causes_ms), LABELS, remarks)
    return section(
        "device",
        "Device",
        bars("idle-causes", "Why the device is idle", causes, f"{in_ms(idle.total_ms)} {scope}.{whose}"),
        _path(rank),
        _launches(rank, of_rank),
        _sites("sync-table", "Synchronisations", idle.syncs, of_rank, scope, most),
        _sites("copy-table", "Copies between host and device", idle.copies, of_rank, scope, most),
    )


def _falling(times: dict[str, float]) -> dict[str, float]:
    return dict(sorted(times.items(), key=lambda pair: -pair[1]))


def _first(places: list[NamedTime]) -> str:
    return f"most in {places[0].name} ({in_ms(places[0].ms)})" if places else ""


def _path(rank: RankReport) -> Panel | None:
    if (path := rank.critical_path) is None:
        return None
    remarks = {"host": _first(path.top_operators)}
    subject = "the device's span" if path.step is None else f"traced step {path.step}"
    lead = f"The chain of work that sets the length of {subject} on rank {rank.rank}: {in_ms(path.total_ms)}."
    parts = time_parts(_falling(path.kinds_ms), LABELS, remarks)
    notes = [f"Its top kernel, at {in_ms(top.ms)}: {shortened(top.name, 120).plain}" for top in path.top_kernels[:1]]
    return bars("critical-path", "Critical path", parts, lead, notes)


def _in_us(ms: float) -> str:
    return f"{number(ms, 'us')} µs"


def _launches(rank: RankReport, lead: str) -> Panel | None:
    if (each := rank.launches) is None:
        return None
    rows = [
        ("Launches", f"{each.count:,}; {percent(each.idle_share)} find the device idle"),
        ("Median call", f"{_in_us(each.median_call_ms)} on the host, for {_in_us(each.median_work_ms)} of work"),
        ("Delay to the start", f"median {_in_us(each.median_delay_ms)}; 90% within {_in_us(each.p90_delay_ms)}"),
        ("Work queued ahead", f"median {each.median_queue_depth:,}; at most {each.max_queue_depth:,}"),
    ]
    return facts("launches", "Launches", rows, lead)


def _sites(id: str, title: str, sites: list[SiteReport], of_rank: str, scope: str, most: int) -> Panel | None:
    columns = [
        Column("Call", "name", "name"),
        Column("Operator", "operator", "name"),
        Column("From", "source", "name"),
        Column("Calls", "calls", "figure"),
        Column("Size", "bytes", "bytes"),
        Column("Time", "time_ms", "ms"),
        Column("Cost", "cost_ms", "ms"),
    ]
    lead = f"{of_rank} The costliest, with figures {scope}. Cost is the time that the device lost by them."
    return table(id, title, [vars(site) for site in sites], columns, most=most, by="cost_ms", lead=lead)
