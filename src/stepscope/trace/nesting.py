"""Call trees from ranges, as array operations. A parent is a row index, or -1 for none.

Ranges need not nest properly: one that overlaps another only in part is not its child.
"""

from __future__ import annotations

import numpy as np

from stepscope.trace.intervals import Flags, Ints


def nesting_order(track: Ints, start: Ints, duration: Ints, *ties: Ints) -> Ints:
    """By track, start, falling end and each of `ties`. Few rows share a start, so only those need the later keys."""
    order = np.argsort(start, kind="stable")
    order = order[np.argsort(track[order], kind="stable")]
    same = (np.diff(start[order]) == 0) & (np.diff(track[order]) == 0)
    tied = np.flatnonzero(np.append(same, False) | np.append(False, same)) if len(order) else order
    rows = order[tied]
    order[tied] = rows[np.lexsort((*(key[rows] for key in reversed(ties)), -duration[rows], start[rows], track[rows]))]
    return order


def find_parents(track: Ints, ends: Ints) -> Ints:
    """The innermost enclosing range of each, for rows sorted by track, start and falling end."""
    parent = np.arange(len(ends), dtype=np.int64) - 1
    parent[1:][track[1:] != track[:-1]] = -1
    # The parent is the nearest earlier row that ends no sooner. A candidate that ends too soon has
    # already ruled out all rows back to its own candidate, so jump there.
    unsettled = np.flatnonzero(parent >= 0)
    candidate, reach = unsettled - 1, np.append(ends, np.iinfo(np.int64).max)
    while len(short := np.flatnonzero(reach[candidate] < ends[unsettled])):
        unsettled = unsettled[short]
        parent[unsettled] = candidate = parent[candidate[short]]
    return parent


def self_times(parent: Ints, starts: Ints, ends: Ints) -> Ints:
    """Each range's duration less the union of its children, for rows sorted as for `find_parents`."""
    children = np.flatnonzero(parent >= 0)
    children = children[np.argsort(parent[children], kind="stable")]
    owner, begin = parent[children], starts[children]
    # Siblings end in rising order, or the later would be inside the earlier.
    follows = np.flatnonzero(owner[1:] == owner[:-1]) + 1
    begin[follows] = np.maximum(begin[follows], ends[children[follows - 1]])
    own = ends - starts
    np.subtract.at(own, owner, ends[children] - begin)
    return own


def sum_upwards(parent: Ints, values: Ints) -> Ints:
    """Each row's value plus those of all its descendants."""
    totals = values.copy()
    rows = np.flatnonzero((values != 0) & (parent >= 0))
    carried = values[rows]
    while len(rows):
        rows, slot = np.unique(parent[rows], return_inverse=True)
        arrived = np.zeros(len(rows), np.int64)
        np.add.at(arrived, slot, carried)
        totals[rows] += arrived
        going_on = parent[rows] >= 0
        rows, carried = rows[going_on], arrived[going_on]
    return totals


def pick(values: Ints | Flags, rows: Ints) -> Ints:
    """`values[rows]`, with -1 where the row is -1."""
    if not len(values):
        return np.full(np.shape(rows), -1, np.int64)
    picked = values[rows].astype(np.int64, copy=False)
    picked[rows == -1] = -1
    return picked


def climb(parent: Ints, rises: Flags) -> Ints:
    """For each row, where it arrives by going to the parent for as long as `rises` holds."""
    target = np.where(rises & (parent >= 0), parent, np.arange(len(parent)))
    moving = np.flatnonzero(rises)
    while len(moving):
        reached = target[moving]
        target[moving] = further = target[reached]
        moving = moving[further != reached]
    return target
