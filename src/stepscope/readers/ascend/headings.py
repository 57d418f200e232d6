"""Finds the row of headings in a CSV file, as torch_npu writes it or as a spreadsheet saves it again."""

from __future__ import annotations

import csv
import functools
import re
import unicodedata
from collections.abc import Collection, Iterator
from typing import NamedTuple

_MAX_BYTES = 1 << 16
_MOST_LINES = 30
"""Titles, notes and a line such as ``sep=;`` may come first."""


class Headings(NamedTuple):
    names: list[str]
    delimiter: str
    offset: int
    """Of their line, in bytes."""

    def place_of(self, *wanted: str) -> int | None:
        """Of the first of those that is there."""
        keys = [heading_key(name) for name in self.names]
        return next((keys.index(key) for key in map(heading_key, wanted) if key in keys), None)

    def lacking(self, needed: Collection[str]) -> list[str]:
        keys = {heading_key(name) for name in self.names}
        return [name for name in needed if heading_key(name) not in keys]


@functools.lru_cache(maxsize=1024)
def heading_key(name: str) -> str:
    """The same for every spelling of one heading."""
    return re.sub(r"[\s_]", "", unicodedata.normalize("NFKC", name).casefold())


def candidates(start: bytes) -> Iterator[Headings]:
    """Each of the first lines of a file that begins so, read as headings."""
    offset = 0
    for raw in start[:_MAX_BYTES].splitlines(keepends=True)[:_MOST_LINES]:
        line = raw.decode(errors="replace").replace("\0", "")
        delimiter = max(",;\t", key=line.count)
        names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        yield Headings([name.strip() for name in names], delimiter, offset)
        offset += len(raw)
