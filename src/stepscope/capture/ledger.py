"""What became of each window, and what the job has been told."""

from __future__ import annotations

from stepscope.capture.faults import log
from stepscope.runfolder.manifest import CaptureRecord

_MOST_ALIKE = 10


class Ledger:
    def __init__(self) -> None:
        self.records: list[CaptureRecord] = []
        self.irregular_steps: set[int] = set()
        """Recorded steps that are to stay out of the report's means."""
        self._skips: dict[tuple[str, str | None], list[CaptureRecord]] = {}
        self._warnings: set[str] = set()

    def carry_on(self, earlier: Ledger) -> None:
        self.records, self.irregular_steps = earlier.records, earlier.irregular_steps
        self._skips, self._warnings = earlier._skips, earlier._warnings

    def warn(self, message: str) -> None:
        """Once, however often a window repeats."""
        if message not in self._warnings:
            self._warnings.add(message)
            log.warning("stepscope %s. Training goes on.", message)

    def forget(self, record: CaptureRecord) -> None:
        self.records[:] = [each for each in self.records if each is not record]

    def fold(self, record: CaptureRecord) -> bool:
        """Merge the latest record into one like it, if there are many: a dead backend may be asked at every step."""
        if record.status != "skipped" or record.request or not self.records or self.records[-1] is not record:
            return False
        alike = self._skips.setdefault((record.backend, record.reason), [])
        if len(alike) < _MOST_ALIKE:
            alike.append(record)
            return False
        alike[-1].repeats += 1
        alike[-1].profiler_time_ns += self.records.pop().profiler_time_ns
        return True
