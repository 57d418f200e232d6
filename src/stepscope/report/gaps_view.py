"""Idle gaps, launches and the critical path in the terminal."""

from __future__ import annotations

from rich.console import RenderableType
from rich.padding import Padding
from rich.text import Text

from stepscope.report.gaps import IdleReport, LaunchReport, NamedTime, PathReport
from stepscope.report.report import RankReport
from stepscope.report.text import Unshrunk, number, percent, share_grid, shortened

LABELS = {
    "data": "loading data",
    "launching": "launching small kernels",
    "after_sync": "after a synchronisation",
    "host_code": "other host code",
    "compile": "compiling",
    "gc": "garbage collection",
    "allocator": "allocator calls",
    "copy_call": "staging a copy",
    "driver": "slow driver calls",
    "waiting": "waiting for a stream or rank",
    "between_kernels": "between queued kernels",
    "profiler": "the profiler (estimated)",
    "launch_delay": "launch delay",
    "stream_wait": "between streams",
    "sync": "in a synchronisation",
}
_LEAST_SHARE = 0.02
_FIGURES_WIDTH = 56


def gap_sections(ranks: list[RankReport], unit: str, width: int) -> list[RenderableType]:
    """Of the rank whose device is idlest. The others tend to wait for it in collectives, which counts as work."""
    rank = max(ranks, key=lambda each: each.idle.total_ms if each.idle else -1, default=None)
    if rank is None or rank.idle is None or rank.critical_path is None:
        return []
    whose = f"rank {rank.rank}, the idlest; " if len(ranks) > 1 else ""
    path = rank.critical_path
    parts = _idle(rank.idle, whose, unit, width)
    if rank.launches:
        parts += [Text(), _launches(rank.launches, unit)]
    return parts + _path(path, f"rank {rank.rank}; " if whose else "", unit, width)


def _idle(idle: IdleReport, whose: str, unit: str, width: int) -> list[RenderableType]:
    syncs = [NamedTime(site.source or site.operator or site.name, site.cost_ms) for site in idle.syncs]
    scope = "a step" if idle.steps else "in all"
    title = f"Why the device is idle ({whose}{number(idle.total_ms, unit)} {unit} {scope})"
    tops = {"host_code": idle.host_code, "launching": idle.launching, "after_sync": syncs}
    return _parts(title, idle.causes_ms, tops, unit, width)


def _path(path: PathReport, whose: str, unit: str, width: int) -> list[RenderableType]:
    subject = "the device's span" if path.step is None else f"step {path.step}"
    title = f"Critical path of {subject} ({whose}{number(path.total_ms, unit)} {unit})"
    parts = _parts(title, path.kinds_ms, {"host": path.top_operators}, unit, width)
    for top in path.top_kernels[:1]:
        if top.ms >= _LEAST_SHARE * path.total_ms:
            lead = f"   Its top kernel, at {number(top.ms, unit)} {unit}: "
            parts.append(Text(lead, "dim") + shortened(top.name, max(width - len(lead), 16)))
    return parts


def _launches(launches: LaunchReport, unit: str) -> Text:
    delay, slow = (f"{number(ms, unit)} {unit}" for ms in (launches.median_delay_ms, launches.p90_delay_ms))
    return Text.assemble(
        ("Launches", "bold"),
        f"  Work starts {delay} after its launch (median; 90% within {slow}), behind {launches.median_queue_depth:,} "
        f"queued (at most {launches.max_queue_depth:,}). {launches.idle_share:.0%} find the device idle.",
    )


def _parts(
    title: str, parts: dict[str, float], tops: dict[str, list[NamedTime]], unit: str, width: int
) -> list[RenderableType]:
    total = sum(parts.values())
    if not total:
        return []
    table = share_grid()
    shown = {name: ms for name, ms in sorted(parts.items(), key=lambda part: -part[1]) if ms >= _LEAST_SHARE * total}
    for name, ms in shown.items():
        top = Text(style="dim")
        for first in tops.get(name, [])[:1]:
            label = first.name.removeprefix("autograd::engine::evaluate_function: ")
            top += Text(f"{min(first.ms / ms, 1):.0%} ") + shortened(label, max(width - _FIGURES_WIDTH - 4, 16))
        table.add_row(LABELS.get(name, name), f"{number(ms, unit)} {unit}", percent(ms / total), top)
    if rest := sum(ms for name, ms in parts.items() if name not in shown):
        table.add_row("the rest", f"{number(rest, unit)} {unit}", percent(rest / total), style="dim")
    return [Text(), Text(title, "bold"), Unshrunk(Padding(table, (0, 0, 0, 3), expand=False))]
