"""Where a late rank spends the time that its peer does not."""

from __future__ import annotations

import re
from typing import NamedTuple

import numpy as np

from stepscope.analysis.collectives.figures import Site
from stepscope.analysis.collectives.lateness import Team
from stepscope.analysis.collectives.logged import SHARED, Logs
from stepscope.diagnosis.device_costs import ms, phase_words
from stepscope.diagnosis.logged import describe
from stepscope.trace.frames import FRAME
from stepscope.trace.schema import PHASES

_MOST_OF_IT = 0.6
_WRAPPERS = re.compile(r"^autograd::engine::evaluate_function: ")


class Difference(NamedTuple):
    phases: dict[str, float]
    """Each one's share of it."""
    where: str
    evidence: str
    cause: str
    """code, shared, operator, device, host or shapes."""
    in_operators: bool = False
    """Most of it is known to be in kernels, or on a CPU in the model's operators."""

    @property
    def phase(self) -> str:
        return max(self.phases, key=self.phases.__getitem__)


def in_traces(team: Team, logs: Logs | None, rank: int, peer: int) -> Difference:
    mine, theirs = team.ranks.index(rank), team.ranks.index(peer)
    gains = np.maximum(np.median(team.phases[mine] - team.phases[theirs], 0), 0) + 1e-9
    phase, gain = PHASES[int(gains.argmax())], float(gains.max())
    own, usual = (np.median(team.phases[index], 0)[gains.argmax()] for index in (mine, theirs))
    evidence = f"Rank {rank}'s own time in {phase_words(phase)} is {ms(own)}, against {ms(usual)} on rank {peer}."
    computes = False
    if team.compute is not None:
        more = float(np.median(team.compute[mine] - team.compute[theirs]))
        computes = more > gains.sum() / 2
        evidence += f" Its device computes for {ms(more)} more." if computes else " Its device waits for the host."

    sites, others = (team.fullest(each).calls.work.sites for each in (rank, peer))
    # Of those that hold most of the difference, the shortest is the innermost.
    held = sorted(
        (site for site, ns in sites.items() if site.phase == phase and ns - others.get(site, 0) >= _MOST_OF_IT * gain),
        key=lambda site: (sites[site], site.module is None),
    )
    kinds = ("device",) if computes else ("operator", "runtime")
    operator, module, mark, frame = (
        next((site for site in held if site.kind in each), None)
        for each in (kinds, ("module",), ("mark",), ("python",))
    )
    spot = None
    if logs and rank in logs.logs and not computes:
        spot = logs.spot(rank, logs.usual_peer([rank], peer), phase)
    function = None if computes else _function(frame)
    # All ranks run the outer functions, and many functions the same operator, so neither alone can tell.
    shared = bool(function and frame and all(others.get(site, 0) >= SHARED * sites[site] for site in (frame, held[0])))
    if spot and spot.ns >= gain / 3:
        function, shared = describe(spot.place), spot.shared
    if spot and function:
        evidence += f" Stack samples put {ms(spot.ns)} more a step in that function."
    inside = _operator(operator) if operator else f"module {module.name}" if module else mark.name if mark else None
    if function and inside:
        evidence += f" The trace has the difference in {inside}."
    cause = (
        "code" if function else "operator" if operator else "host" if team.on_device else "code" if inside else "host"
    )
    if (
        team.shapes_differ
        and (computes or not team.on_device)
        and not (spot and spot.place.name and not spot.place.name.call)
    ):
        cause, evidence = "shapes", f"{evidence} The ranks' inputs differ in shape."
    elif computes and not operator:
        cause = "device"
    elif shared:
        cause = "shared"
    whole = f"{'the kernels' if computes else 'the host'} of rank {rank}, in {phase_words(phase)}"
    shares = {name: float(ns / gains.sum()) for name, ns in zip(PHASES, gains, strict=True) if ns >= gain / 20}
    in_layers = not function or bool(spot and spot.place.name and (spot.place.name.call or "").startswith("torch.nn."))
    in_operators = computes or (not team.on_device and operator is not None and in_layers and phase != "data")
    return Difference(shares, function or inside or whole, evidence, cause, in_operators)


def in_logs(logs: Logs, rank: int, peer: int, excess_ns: float) -> Difference:
    if (spot := logs.spot(rank, peer)) is not None and spot.ns >= excess_ns / 3:
        evidence = f"Stack samples put {ms(spot.ns)} more a step in that function than on rank {peer}."
        return Difference({spot.place.phase: 1.0}, describe(spot.place), evidence, "shared" if spot.shared else "code")
    mine, theirs = logs.timed_ns(rank), logs.timed_ns(peer)
    gains = {phase: ns - theirs.get(phase, 0) for phase, ns in mine.items()}
    gains["backward"] = excess_ns - sum(gains.values())
    phase = max(gains, key=gains.__getitem__) if len(mine) > 1 else "other"
    where = f"rank {rank}, in {phase_words(phase)}" if len(mine) > 1 else f"rank {rank}"
    return Difference({phase: 1.0}, where, "Trace some steps of all ranks to see the operator.", "host")


def _function(site: Site | None) -> str | None:
    frame = re.match(FRAME, site.name) if site else None
    return f"{frame[3]} ({frame[1]}:{frame[2]})" if frame else None


def _operator(site: Site) -> str:
    name = _WRAPPERS.sub("", site.name)
    return f"{name} of module {site.module}" if site.module else name
