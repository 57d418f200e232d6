"""Picks an executor from the user's options."""

from __future__ import annotations

from stepscope._errors import UsageError
from stepscope.executor.base import Executor, InProcess
from stepscope.executor.local import AsNeeded


def choose_executor(jobs: int | None = None, ray: str | None = None) -> Executor:
    if jobs is not None and (type(jobs) is not int or jobs < 1):
        raise UsageError(f"jobs must be a whole number from 1, not {jobs!r}")
    if ray is not None:
        from stepscope.executor.cluster import Cluster

        return Cluster(ray, jobs)
    if jobs is None:
        return AsNeeded()
    from stepscope.executor.pool import Pool

    return Pool(jobs) if jobs > 1 else InProcess()
