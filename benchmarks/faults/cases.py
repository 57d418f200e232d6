"""What is planted, and what a report must then say. A seed draws the models, sizes, means and ranks."""

import itertools
import random
from dataclasses import dataclass, replace

MODELS = ("mlp", "cnn", "transformer", "rnn")
MEANS = ("sleep", "loop", "io", "native")
DRIVERS = ("run", "marks", "run", "bare")
"""An unmodified script under `stepscope run`, and a Profiler with marks and without."""

SETTLED = 16
"""The first step after the default window, and after the steps that it slows."""


@dataclass(frozen=True)
class Fault:
    kind: str
    phase: str | None
    function: str | None
    layouts: tuple[str, ...]
    """The number of ranks, and whether one has the fault or all do."""


_ANY = ("1", "1", "2-one", "2-all", "4-one")
FAULTS = {
    "loader": Fault("input_bound", "data", "Samples.__getitem__", _ANY),
    "collate": Fault("input_bound", "data", "collate", ("1", "2-one")),
    "workers": Fault("input_bound", "data", "Samples.__getitem__", ("1",)),
    "forward": Fault("slow_host_code", "forward", "Gate.forward", _ANY),
    "hook": Fault("slow_host_code", "backward", "inspect_gradient", ("1", "2-one", "2-all", "4-one")),
    "function": Fault("slow_host_code", "backward", "Through.backward", ("1", "2-one")),
    "optimizer": Fault("slow_host_code", "optimizer", "Tracked.step", _ANY),
    "logging": Fault("slow_host_code", "other", "log_metrics", _ANY),
    "checkpoint": Fault("slow_host_code", "other", "save_checkpoint", ("1", "1", "2-one", "2-all")),
    "collect": Fault("gc_pause", "other", "tidy_up", ("1", "2-one", "2-all")),
    "garbage": Fault("gc_pause", "other", "keep_records", ("1",)),
    "recompile": Fault("recompile", "forward", "rescale", ("1", "1", "2-one")),
    "leak": Fault("memory_leak", None, None, ("1", "2-one")),
    "uneven": Fault("imbalance", None, None, ("2-all", "2-all")),
    "late_loader": Fault("slowdown", "data", "Samples.__getitem__", ("1", "2-one")),
    "late_forward": Fault("slowdown", "forward", "Gate.forward", ("1", "4-one")),
    "hang": Fault("hang", "other", "log_metrics", ("2-one",)),
    "elementwise": Fault("slow_host_code", "forward", "Gate.forward", ("1", "1", "2-all")),
}
_CLAIM_A_RANK = ("input_bound", "gc_pause", "recompile", "memory_leak", "slowdown", "hang")


@dataclass(frozen=True)
class Case:
    name: str
    fault: str
    model: str
    driver: str
    world_size: int
    ranks: tuple[int, ...]
    """Those with the fault. The twin has none."""
    means: str
    size_ms: float
    """For each step, on average. Collections and compilations take what they take."""
    period: int

    @property
    def steps(self):
        return 2 * self.onset if self.onset else SETTLED + 40

    @property
    def onset(self):
        return 40 + self.period if self.fault.startswith("late_") else 0

    @property
    def kind(self):
        kind = FAULTS[self.fault].kind
        return "straggler" if len(self.ranks) < self.world_size and kind not in _CLAIM_A_RANK else kind

    @property
    def twin(self):
        return replace(self, name=f"{self.name}-twin", ranks=())


def draw(seed):
    chance = random.Random(seed)
    models = itertools.islice(itertools.cycle(MODELS), seed, None)
    for fault, about in FAULTS.items():
        means, drivers = chance.sample(MEANS, 4), chance.sample(DRIVERS, 4)
        for index, layout in enumerate(about.layouts):
            world_size = int(layout[0])
            # Four ranks share two cores here and there, and a fault that computes would then slow the others too.
            crowded = world_size == 4 or fault == "workers"
            yield Case(
                name=f"{fault}{index}-{layout}",
                fault=fault,
                model="mlp" if world_size == 4 else next(models),
                driver="run" if fault == "workers" else drivers[index % 4],
                world_size=world_size,
                ranks=(chance.randrange(world_size),) if layout.endswith("one") else tuple(range(world_size)),
                means="operators" if fault == "elementwise" else "sleep" if crowded else means[index % 4],
                size_ms=round(chance.uniform(60, 90) if crowded else chance.uniform(15, 45)),
                period=chance.choice((8, 20) if fault == "checkpoint" else (2, 4, 5)),
            )
