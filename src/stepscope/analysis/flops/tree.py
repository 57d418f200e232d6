"""A capture's call tree as arrays, with the work that the formulas find in each distinct call."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any

import numpy as np

from stepscope.analysis.arrays import Arrays, Lookup, among
from stepscope.analysis.flops.calls import Call, Clues, Shape, Uncountable, Work, as_shape, json_list, parse_inputs
from stepscope.analysis.flops.catalogue import BACKWARD_CONVOLUTIONS, Entry, Level, entry_of
from stepscope.analysis.flops.convolutions import operands_of_backward
from stepscope.analysis.flops.functions import Functions, find_functions, nearest
from stepscope.analysis.flops.registry import REGISTERED
from stepscope.trace.host import CALLS
from stepscope.trace.intervals import Flags, Ints
from stepscope.trace.sql import Connection, literals

_MOST = 2**62
_ODD = 0x9E3779B97F4A7C15
"""Keeps equal hashes from cancelling."""
_parse = lru_cache(maxsize=1 << 12)(parse_inputs)
"""The ranks of a job mostly make the same calls."""


@dataclass(frozen=True)
class Distinct:
    name: str
    input_shapes: str | None
    family: str
    work: Work


@dataclass(frozen=True)
class Tree:
    """Rows are sorted by id. -1 stands for none."""

    id: Ints
    event: Ints
    """A row of the host's events."""
    parent: Ints
    """A row."""
    name: Ints
    """An index into `names` and `entries`. The last of those stands for all that is no operator or mark."""
    call: Ints
    """An index into `calls`, if a formula gave an answer."""
    start: Ints
    duration: Ints
    self_ns: Ints
    step: Ints
    """A row of the steps."""
    phase: Ints
    finished: Flags
    is_node: Flags
    """An operator of autograd's own, such as MmBackward0."""
    has_sequence: Flags
    names: list[str]
    entries: list[Entry]
    calls: list[Distinct]

    def named(self, test: Callable[[str], bool]) -> Flags:
        passed = np.array([test(name) for name in self.names], np.bool_)
        return passed[self.name] if passed.any() else np.zeros(len(self.id), np.bool_)

    def listed(self, test: Callable[[Entry], bool]) -> Flags:
        return np.array([test(entry) for entry in self.entries], np.bool_)[self.name]

    def nearest(self, rows: Ints, wanted: Flags) -> Ints:
        """For each of `rows`, itself or its nearest ancestor that is `wanted`."""
        return nearest(self.parent, rows, wanted)

    def inside(self, rows: Flags, holders: Flags) -> Flags:
        """Those of `rows` that have an ancestor among `holders`."""
        index = np.flatnonzero(rows)
        return self.flags(index[self.nearest(self.parent[index], holders) >= 0])

    def around(self, rows: Flags) -> Flags:
        """All ancestors of `rows`."""
        found, front = np.zeros(len(self.id), np.bool_), self.parent[rows]
        while len(front := front[(front >= 0) & ~found[front]]):
            found[front] = True
            front = self.parent[front]
        return found

    def flags(self, rows: Ints) -> Flags:
        found = np.zeros(len(self.id), np.bool_)
        found[rows[rows >= 0]] = True
        return found


def load_tree(connection: Connection, arrays: Arrays) -> Tree:
    """Empty if no operator is of interest."""
    host, nothing = arrays.host, Entry(Level.NONE)
    listed = sorted({(sort.name, sort.kind) for sort in host.sorts if sort.kind in ("operator", "mark")})
    numbers = {label: number for number, label in enumerate(listed)}
    names = [name for name, _ in listed] + [""]
    entries = [entry_of(name) if kind == "operator" or name in REGISTERED else nothing for name, kind in listed]
    entries.append(nothing)
    wanted = any(entry.level for entry in entries)
    rows = host.by_id[host.where(lambda sort: wanted and sort.kind in CALLS)[host.by_id]].astype(np.int64)
    ids, start = host.id[rows], host.start[rows]
    name = host.values(lambda sort: numbers.get((sort.name, sort.kind), -1), rows)
    columns = _read_operators(connection, ids)
    row_of = among(rows, len(host))
    parent = row_of[host.parent[rows]]
    functions = find_functions(connection, arrays.device, row_of, ids, parent, name, names, entries)
    call, calls = _evaluate_calls(connection, columns, name, names, entries, functions)
    return Tree(
        id=ids,
        event=rows,
        parent=parent,
        name=name,
        call=call,
        start=start,
        duration=host.end[rows] - start,
        self_ns=columns["self_ns"],
        step=arrays.steps.at(start),
        phase=arrays.phases.at(start),
        finished=host.where(lambda sort: sort.finished is not False)[rows],
        is_node=host.where(lambda sort: sort.kind == "operator" and sort.role == "backward")[rows],
        has_sequence=columns["has_sequence"],
        names=names,
        entries=entries,
        calls=calls,
    )


def _read_operators(connection: Connection, ids: Ints) -> dict[str, Any]:
    """The columns that only the counting needs, in the order of `ids`. They are 0 for what is no operator or mark."""
    if not len(ids):
        return {"self_ns": ids, "has_sequence": ids > 0}
    columns: dict[str, Any] = connection.execute(
        """SELECT id, self_ns, kind = 'operator' AND coalesce(sequence_number >= 0, false) AS has_sequence,
            hash(input_shapes, input_types, input_strides) AS tensors, hash(input_values) AS scalars
        FROM host_events WHERE kind IN ('operator', 'mark')"""
    ).fetchnumpy()
    rows = Lookup(ids)(columns.pop("id"))
    for name, values in columns.items():
        columns[name] = np.zeros(len(ids), values.dtype)
        columns[name][rows] = values
    return columns | {"id": ids}


def _evaluate_calls(
    connection: Connection,
    columns: dict[str, Ints],
    name: Ints,
    names: list[str],
    entries: list[Entry],
    functions: Functions,
) -> tuple[Ints, list[Distinct]]:
    """Each formula runs once for each distinct set of inputs."""
    call = np.full(len(name), -1, np.int64)
    calls: list[Distinct] = []
    rows = np.flatnonzero(np.array([entry.formula is not None for entry in entries])[name])
    if not len(rows):
        return call, calls
    # Scalars such as a learning rate would make every elementwise call a distinct one.
    with_scalars = np.array([entry.level > Level.BYTES for entry in entries])[name[rows]]
    source, passes = functions.of(rows)
    signature = columns["tensors"][source] * np.uint64(_ODD) ^ (columns["scalars"][source] * with_scalars)
    signature += (name[rows] * 3 + passes).astype(np.uint64)
    _, first, group = np.unique(signature, return_index=True, return_inverse=True)
    connection.register("examples", {"id": columns["id"][source[first]], "number": np.arange(len(first))})
    inputs = connection.execute(
        """SELECT input_shapes, input_types, input_strides, input_values
        FROM host_events JOIN examples USING (id) ORDER BY number"""
    ).fetchall()
    connection.unregister("examples")
    clues, index = cache(lambda: _find_clues(connection, names, functions.clues)), []
    for which, times, texts in zip(name[rows[first]].tolist(), passes[first].tolist(), inputs, strict=True):
        work = evaluate(entries[which].formula, Call(names[which], _parse(*texts), clues, times))
        index.append(len(calls) if work else -1)
        if work:
            calls.append(Distinct(names[which], texts[0], entries[which].family, work))
    call[rows] = np.array(index)[group]
    return call, calls


def evaluate(formula: Callable[[Call], Work] | None, call: Call) -> Work | None:
    try:
        work = formula(call) if formula else None
    except Uncountable:
        return None
    return work if work and (work.flops or 0) + work.unsure < _MOST and (work.bytes or 0) < _MOST else None


def _find_clues(connection: Connection, names: list[str], known: Clues) -> Clues:
    outputs: dict[tuple[Shape, Shape], set[Shape]] = {}
    query = f"SELECT DISTINCT name, input_shapes FROM host_events WHERE name IN {literals(BACKWARD_CONVOLUTIONS)}"
    for name, shapes in connection.execute(query).fetchall():
        try:
            call = Call(name, parse_inputs(shapes, None, None, None))
            gradient, given, weight = operands_of_backward(call, BACKWARD_CONVOLUTIONS[name])
        except Uncountable:
            continue
        outputs.setdefault((given.shape, weight.shape), set()).add(gradient.shape)
    # Gradients pass unseen inside a compiled graph.
    if "CompiledFunctionBackward" in names:
        return replace(known, outputs=outputs)
    query = "SELECT DISTINCT input_shapes FROM host_events WHERE kind = 'operator' AND role = 'backward'"
    passed = (as_shape(entry) for (shapes,) in connection.execute(query).fetchall() for entry in json_list(shapes))
    return replace(known, outputs=outputs, gradients=frozenset(shape for shape in passed if shape))
