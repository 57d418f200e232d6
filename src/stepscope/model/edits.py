"""What a fix would do to a ledger."""

from __future__ import annotations

import difflib
import fnmatch
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stepscope._errors import UsageError
from stepscope.model.ledger import CATEGORIES, HOST, Ledger, Sampled, Site
from stepscope.model.replay import Floats
from stepscope.trace.intervals import Flags, Ints
from stepscope.trace.schema import PHASES

TRANSFERS, SYNCS = "communication", "sync"
"""These two also act on links: on the transfer of collectives, and on the host's waits for the device."""

_OTHER_WORDS = {"loading": "data", "loader": "data", "transfer": TRANSFERS, "matmul": "products", "gemm": "products"}
_SUGGESTED, _LOOKED_AT = 6, 8
_UNNAMED = [CATEGORIES.index(name) for name in ("python", "unknown", "unseen_wait")]


@dataclass(frozen=True)
class Scale:
    what: str
    rank: int | None
    factor: float
    """On its time. 0 removes it."""

    def applies_to(self, ledger: Ledger) -> bool:
        return self.rank in (None, ledger.rank)


def parse_scale(text: str, factor: float) -> Scale:
    what, _, rank = text.strip().rpartition("@") if re.search(r"@\d{1,9}\s*$", text) else (text.strip(), "", "")
    return Scale(_OTHER_WORDS.get(what := what.strip(), what), int(rank) if rank else None, factor)


def parse_speed_up(what: str, given: object) -> Scale:
    try:
        times = float(str(given).strip().lower().removesuffix("x"))
    except ValueError:
        times = math.nan
    if not 1e-6 <= times <= math.inf:
        raise UsageError(f"a speed-up is WHAT=FACTOR with a factor above 0, such as attention=2; not {what}={given}")
    if (scale := parse_scale(what, 1 / times)).what == SYNCS:
        raise UsageError("a synchronisation lasts as long as the work that it awaits; speed that up, or remove sync")
    return scale


def shares(ledger: Ledger, ns: Floats, what: str, *, at_most: bool = False) -> tuple[Floats, float]:
    """How much of each entry is `what`, and the standard error of the time that this makes in a step."""
    entries = ledger.entries
    if what in PHASES:
        return (entries.phase == PHASES.index(what)).astype(float), 0.0
    found = (
        entries.category == CATEGORIES.index(what) if what in CATEGORIES else _sites(ledger.sites, what)[entries.site]
    )
    share = found.astype(float)
    sampled = _sampled_in(ledger.sampled, what, at_most=at_most)
    lane, step = ledger.steps_of_entries()
    weights = ns * ledger.counted[step] / ledger.counted.sum()
    # Samples say how much, and in which phase. That is first sought where the trace shows nothing to be running.
    for phase in {each.phase for each in sampled}:
        own = (lane == HOST) & (entries.phase == phase)
        left = sum(each.ns for each in sampled if each.phase == phase) - weights[own & found].sum()
        unnamed = np.isin(entries.category, _UNNAMED)
        for among in (own & ~found & unnamed, own & ~found & ~unnamed):
            if left > 0 and (there := weights[among].sum()):
                share[among], left = min(left / there, 1), left - there
    return share, math.hypot(*(each.error_ns for each in sampled))


def _sampled_in(samples: list[Sampled], what: str, *, at_most: bool) -> list[Sampled]:
    """A sample keeps two frames, so deeper calls are followed through the others'. `at_most` adds any that may be."""
    named = {name for each in samples for name in (each.name, each.caller) if name and _names_function(name, what)}
    callers: dict[str, set[str | None]] = {}
    for each in samples:
        callers.setdefault(each.name, set()).add(each.caller)
    inside = set(named)
    while more := {name for name, above in callers.items() if above <= inside} - inside:
        inside |= more
    outside = {None, "<module>", *(caller for name in named for caller in callers.get(name, ()))}
    phases = {each.phase for each in samples if inside & {each.name, each.caller}} if at_most else set()
    return [
        each
        for each in samples
        if inside & {each.name, each.caller} or (each.phase in phases and each.caller not in outside)
    ]


def check_known(scale: Scale, ledgers: Sequence[Ledger]) -> None:
    own = [ledger for ledger in ledgers if scale.applies_to(ledger)]
    if not own:
        raise UsageError(f"there is no complete step of rank {scale.rank}")
    if scale.what in ("waiting", "idle"):
        raise UsageError(f"{scale.what} follows from the rest of the step; edit its cause, or use --balance ranks")
    kind = {TRANSFERS: len(own[0].arrivals) > 0, SYNCS: len(own[0].lanes) > 1}
    if kind.get(scale.what) or any(shares(each, each.entries.ns, scale.what)[0].any() for each in own):
        return
    names = Counter[str]()
    for ledger in own[:_LOOKED_AT]:
        names.update(_names(ledger))
    if scale.what in (*PHASES, *CATEGORIES):
        largest = ", ".join(name for name, _ in names.most_common(_SUGGESTED))
        raise UsageError(f"the recording shows no time as {scale.what}; it has most in {largest}")
    closest = difflib.get_close_matches(scale.what, sorted(names), _SUGGESTED, 0)
    message = f"nothing in the step is named {scale.what!r}; the closest names are {', '.join(closest)}"
    has_functions = own[0].sampled or any(site.kind == "python" for site in own[0].sites)
    raise UsageError(message + ("" if has_functions else ". Functions take Python stacks, or a run folder's step log"))


def _names(ledger: Ledger) -> Counter[str]:
    """All that an edit can name, with about its time."""
    entries, found = ledger.entries, Counter[str]()
    for names, column in ((PHASES, entries.phase), (CATEGORIES, entries.category)):
        found.update({name: int(ns) for name, ns in zip(names, np.bincount(column, entries.ns), strict=False) if ns})
    times = np.bincount(entries.site, entries.ns, len(ledger.sites))
    for index, site in reversed(list(enumerate(ledger.sites))[1:]):
        times[site.parent] += times[index]
        found[site.module or "" if site.kind == "module" else site.name.partition(" (")[0]] += int(times[index]) * (
            site.kind != "phase"
        )
    for each in ledger.sampled:
        found |= Counter(dict.fromkeys((each.name, each.caller or ""), int(each.ns * len(ledger.counted))))
    del found["unseen_wait"], found[""]
    return found


def _sites(sites: list[Site], what: str) -> Flags:
    """Those of that name, and all that run inside them."""
    found = [False]
    for site in sites[1:]:
        found.append(found[site.parent] or _names_site(site, what))
    return np.array(found)


def _names_site(site: Site, what: str) -> bool:
    if site.module is not None and any(fnmatch.fnmatchcase(site.module, each) for each in (what, f"{what}.*")):
        return True
    if site.kind == "python":
        return what in (site.name, site.name.partition(" (")[0])
    return what in (site.name, site.name.removeprefix("aten::")) or fnmatch.fnmatchcase(site.name, what)


def _names_function(name: str, what: str) -> bool:
    """With or without its class."""
    return f".{name}".endswith(f".{what}")


def even_out(ledgers: Sequence[Ledger], lengths: Sequence[Floats], only: int | None) -> None:
    """Give these peers their mean time in each step and phase; or give `only` the median of the others.

    A rank cannot be given time in a phase that it lacks, so the steps' totals are set last.
    """
    steps = [step * 2 + lane for lane, step in (ledger.steps_of_entries() for ledger in ledgers)]
    phases = [step * len(PHASES) + ledger.entries.phase for step, ledger in zip(steps, ledgers, strict=True)]
    size = max(len(ledger.counted) for ledger in ledgers) * 2 * len(PHASES)
    others = np.array([ledger.rank != only for ledger in ledgers])

    def sums(cells: list[Ints]) -> Floats:
        return np.stack([np.bincount(cell, ns, size) for cell, ns in zip(cells, lengths, strict=True)], dtype=float)

    targets = [
        sums(cells).mean(0) if only is None else np.median(sums(cells)[others], axis=0) for cells in (phases, steps)
    ]
    for cells, target in zip((phases, steps), targets, strict=True):
        factors = target / np.maximum(sums(cells), 1)
        for index in np.flatnonzero(others == (only is None)).tolist():
            lengths[index][:] *= factors[index][cells[index]]
