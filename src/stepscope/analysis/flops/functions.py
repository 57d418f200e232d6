"""What the formulas need to know of custom autograd functions that launch their own kernels."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from stepscope.analysis.arrays import DeviceEvents, Lookup
from stepscope.analysis.flops.calls import Clues, Shape, parse_inputs, tensors_of
from stepscope.analysis.flops.catalogue import Entry, Level
from stepscope.trace.intervals import Flags, Ints
from stepscope.trace.kernels import MATRIX_FAMILIES, classify
from stepscope.trace.sql import Connection, literals

_PAIRS = """WITH calls AS (FROM host_events WHERE kind = 'operator' AND name IN {} AND sequence_number IS NOT NULL)
    SELECT forward.name, forward.input_shapes, forward.input_types, backward.input_shapes,
        list(forward.id), list(backward.id)
    FROM (FROM calls WHERE ends_with(name, 'Backward')) AS backward ASOF JOIN calls AS forward
        ON backward.name = forward.name || 'Backward' AND backward.sequence_number = forward.sequence_number
        AND backward.start_ns >= forward.start_ns
    GROUP BY ALL"""


@dataclass(frozen=True)
class Functions:
    """The arrays are by the rows of a Tree, and None if it has no such function."""

    forward: Ints | None = None
    """For a function's backward the row of its forward call, and otherwise the row itself."""
    passes: Ints | None = None
    """As a Call has it."""
    clues: Clues = field(default_factory=Clues)

    def of(self, rows: Ints) -> tuple[Ints, Ints]:
        if self.forward is None or self.passes is None:
            return rows, np.ones(len(rows), np.int64)
        return self.forward[rows], self.passes[rows]


def find_functions(
    connection: Connection,
    work: DeviceEvents,
    row_of: Ints,
    ids: Ints,
    parent: Ints,
    name: Ints,
    names: list[str],
    entries: list[Entry],
) -> Functions:
    """`row_of` leads from the host's events to the rows of the Tree, whose columns the later arguments are."""
    listed = np.array([entry.level == Level.FUNCTION for entry in entries])
    if not listed.any():
        return Functions()
    forward, gradients = _pair(connection, [names[index] for index in np.flatnonzero(listed)], ids)
    launcher, is_function = row_of[work.operator], listed[name]

    # A backward that launches no more than its forward has one gradient: the weight's is not needed, or is put off.
    main = (work.family < len(MATRIX_FAMILIES)) & ~work.where(lambda sort: classify(sort.name, sort.kind).auxiliary)
    counts = np.array([entry.formula is not None and entry.level > Level.BYTES for entry in entries])[name]
    owner = nearest(parent, launcher[main], counts)
    launched = np.bincount(owner[owner >= 0], minlength=len(ids))
    passes = np.minimum(launched, 1) + (launched > np.maximum(launched[forward], 1))

    holder = nearest(parent, launcher[work.where(lambda sort: sort.kind == "collective")], is_function)
    communicating = frozenset(names[index] for index in np.unique(name[holder[holder >= 0]]))
    return Functions(
        forward, np.where(is_function, passes, 1), Clues(gradients_of=gradients, communicating=communicating)
    )


def nearest(parent: Ints, rows: Ints, wanted: Flags) -> Ints:
    """For each of `rows`, itself or its nearest ancestor that is `wanted`."""
    found = rows.copy()
    searching = np.flatnonzero(found >= 0)
    while len(searching := searching[~wanted[found[searching]]]):
        found[searching] = parent[found[searching]]
        searching = searching[found[searching] >= 0]
    return found


def _pair(
    connection: Connection, names: list[str], ids: Ints
) -> tuple[Ints, dict[tuple[str, tuple[Shape, ...]], Shape]]:
    forward, gradients, row_of = np.arange(len(ids)), {}, Lookup(ids)
    for name, shapes, types, passed, ahead, back in connection.execute(_PAIRS.format(literals(names))).fetchall():
        forward[row_of(np.array(back))] = row_of(np.array(ahead))
        key = name, tuple(each.shape for each in tensors_of(parse_inputs(shapes, types, None, None)))
        for gradient in tensors_of(parse_inputs(passed, None, None, None))[:1]:
            gradients[key] = gradient.shape
    return forward, gradients
