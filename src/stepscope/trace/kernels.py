"""What a kernel's name says about it, from `kernels.csv`.

Each row there is a regular expression over a lower-case name, and the first row that matches wins. The rows up to the
last for communication also run in SQL, where there is no lookaround.
"""

from __future__ import annotations

import csv
import re
from functools import cache, lru_cache
from importlib import resources
from itertools import groupby
from typing import NamedTuple

from stepscope.trace.sql import literal

MATRIX_FAMILIES = ("products", "attention", "convolution")
FAMILIES = (
    *MATRIX_FAMILIES,
    *("norm", "elementwise", "reduction", "indexing", "optimizer", "routing", "quantising", "delay"),
    *("communication", "copy", "memset", "unknown"),
)
PRECISIONS = (None, "fp64", "fp32", "tf32", "fp16", "bf16", "fp8", "int8", "fp4")

WHOLE_GRAPH = "CUDA graph"
"""How the name starts of a graph that was recorded without its kernels."""

_FAMILY_OF_KIND = {"collective": "communication", "copy": "copy", "memset": "memset"}
_NOISE = re.compile(r"^void |\(anonymous namespace\)::|<unnamed>::|fbgemm")
_LONGEST_NAME = 2000


class KernelClass(NamedTuple):
    family: str
    precision: str | None = None
    """The narrowest type that the name mentions."""
    matrix_units: bool = False
    """It runs on tensor cores even if its inputs are fp32."""
    full_precision: bool = False
    """It is compute-bound matrix work that keeps all the bits of fp32, so a narrower type would speed it up."""
    auxiliary: bool = False
    """It prepares or finishes the product of another kernel."""
    recent_device: bool = False
    """It was built for an architecture that has matrix units."""


@lru_cache(maxsize=1 << 14)
def classify(name: str, kind: str = "kernel") -> KernelClass:
    """The function's own name decides the family. If that is a mere wrapper, its template arguments do."""
    if kind in _FAMILY_OF_KIND:
        return KernelClass(_FAMILY_OF_KIND[kind])
    head = _without_parameters(_NOISE.sub("", name[:_LONGEST_NAME].lower()))
    family = _first("family", head.partition("<")[0]) or _first("family", head) or "unknown"
    precision = _first("precision", head)
    traits = {value: bool(pattern.search(head)) for value, pattern in _patterns("trait") if family in MATRIX_FAMILIES}
    return KernelClass(family, precision, **traits | ({} if precision == "fp32" else {"full_precision": False}))


def family_of(name: str, kind: str, phase: str | None, operator: str | None = None) -> str:
    """The operator that launched it wins. An update and an activation can share a kernel, so there the phase does."""
    if kind == "kernel" and operator and (told := family_of_operator(operator)):
        return told
    family = classify(name, kind).family
    return "optimizer" if phase == "optimizer" and family in ("elementwise", "reduction", "unknown") else family


@lru_cache(maxsize=1 << 14)
def family_of_operator(name: str) -> str | None:
    """For an operator that does one job, the family of all the kernels that it launches."""
    return _first("operator", name[:_LONGEST_NAME].lower())


def communicates() -> str:
    """SQL over the column `name`: whether the kernel is communication. Readers ask, since that decides its kind."""
    rows = _rows("family")
    at = [value for value, _ in rows].index("communication")
    head = "split_part(replace(lower(name), '(anonymous namespace)', ''), '(', 1)"
    earlier = "|".join(pattern for _, pattern in rows[:at])
    return f"(regexp_matches({head}, {literal(rows[at][1])}) AND NOT regexp_matches({head}, {literal(earlier)}))"


def _without_parameters(name: str) -> str:
    """Their types can mention anything. Template arguments stay, and may hold brackets of their own."""
    depth = 0
    for bracket in re.finditer("[<>(]", name):
        if bracket[0] == "(" and depth <= 0:
            return name[: bracket.start()]
        depth += (bracket[0] == "<") - (bracket[0] == ">")
    return name


def _first(says: str, text: str) -> str | None:
    return next((value for value, pattern in _patterns(says) if pattern.search(text)), None)


@cache
def _patterns(says: str) -> list[tuple[str, re.Pattern[str]]]:
    return [(value, re.compile(pattern)) for value, pattern in _rows(says) if value != "communication"]


@cache
def _rows(says: str) -> list[tuple[str, str]]:
    """Neighbours of one value are joined."""
    table = csv.DictReader(resources.files(__package__).joinpath("kernels.csv").read_text("utf-8").splitlines())
    runs = groupby((row for row in table if row["says"] == says), key=lambda row: row["value"])
    return [(value, "|".join(row["pattern"] for row in rows)) for value, rows in runs]
