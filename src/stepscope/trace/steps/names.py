"""What the names of ranges say about steps, and which of them differ only by a number."""

from __future__ import annotations

import contextlib
import fnmatch
import re
from collections import defaultdict
from collections.abc import Collection, Iterable

STEP_NAME = (
    r"^(?:\[pl\]\[profile\])?(?:run[ _])?(?:(?:train|training|global)[ _/.-]?)?(?:step|iter|iteration|batch)"
    r"(?:[ _#:=\[(-]*[0-9]{1,9}(?: ?/ ?[0-9]+)?[\])]?)?$"
)
"""For a name in lower case, in Python and in SQL."""

_NUMBER = re.compile(r"([0-9]+)")
_TRAILING_NUMBER = re.compile(r"[ _#:=\[(-]*[0-9]+(?: ?/ ?[0-9]+)?[\])]?$")
_PART_OF_A_STEP = re.compile(r"(?i)layer|block|(en|de)coder|expert|bucket|stage|chunk|micro|shard|\.[0-9]")


def is_step_name(name: str) -> bool:
    return re.match(STEP_NAME, name.strip().lower()) is not None


def counts_parts(name: str) -> bool:
    """Whether the number in a name is that of a part of the model or of the batch."""
    return _PART_OF_A_STEP.search(name) is not None


def may_count_steps(name: str) -> bool:
    return not counts_parts(name) and "epoch" not in name.lower()


def places(names: Iterable[str]) -> dict[str, str]:
    """For each name that differs from another only by numbers, the name with N for those: ``Batch N``."""
    families: dict[tuple[str, ...], list[list[str]]] = defaultdict(list)
    for name in set(names):
        parts = _NUMBER.split(name)
        families[tuple(parts[::2])].append(parts)
    found: dict[str, str] = {}
    for members in (members for members in families.values() if len(members) > 1):
        place = "".join(part[0] if len(set(part)) == 1 else "N" for part in zip(*members, strict=True))
        found |= {"".join(parts): place for parts in members}
    return found


def number_in(name: str, place: str) -> int:
    """The first number in which it differs from the others of its place; or its first, if it is alone; or -1."""
    differs = next((at for at, (own, shared) in enumerate(zip(name, place, strict=False)) if own != shared), 0)
    found = _NUMBER.search(name, differs)
    return int(found[1]) if found and len(found[1]) < 10 else -1


def matching(pattern: str, names: Collection[str]) -> set[str]:
    """The names that a shell pattern or a regular expression matches, with or without the number at their end.

    If it matches none whole, those that hold a match.
    """
    expressions = [re.compile(re.escape(pattern)), re.compile(fnmatch.translate(pattern))]
    with contextlib.suppress(re.error):
        expressions.append(re.compile(pattern))
    whole = {
        name
        for name in names
        if any(each.fullmatch(form) for each in expressions for form in (name, _TRAILING_NUMBER.sub("", name)))
    }
    return whole or {name for name in names if any(each.search(name) for each in expressions[::2])}
