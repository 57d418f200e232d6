"""What the holder of a `Profiler` can ask of the machine, beyond steps and captures."""

from __future__ import annotations

import math
import os
from typing import Any

from stepscope._errors import UsageError
from stepscope.capture.machine import Machine
from stepscope.capture.options import Options
from stepscope.capture.pace import Pace


class OwnedMachine(Machine):
    def __init__(self, options: Options, earlier: OwnedMachine | None = None) -> None:
        resumes = earlier is not None and earlier._output is not None and earlier._output.manifest.pid == os.getpid()
        super().__init__(options, earlier.monitor if earlier is not None and resumes else None)
        self.pace = Pace()
        self._timed = self._cancelled = False
        self._leap_to = 0
        if earlier is not None and resumes:
            if earlier._running:
                raise UsageError("resume takes a Profiler that has stopped")
            if (earlier.options.run_folder, earlier.options.ranks) != (options.run_folder, options.ranks):
                raise UsageError("resume takes a Profiler with the same output_dir and ranks")
            self._output = earlier._output
            self._ledger.carry_on(earlier._ledger)

    def start(self) -> None:
        if self._startable and self._output is not None:
            self._output.reopen(self.options)
        super().start()
        if not self._timed:
            self._timed = True
            self.pace.begin()

    def step(self, num_samples: Any = None, num_tokens: Any = None) -> None:
        timed, samples = self.pace.lap(num_samples)
        if self.monitor is not None and (num_samples is not None or num_tokens is not None):
            self.monitor.count(samples, num_tokens)
        if not self._step_quietly():
            self._change_step()
            if timed:
                self.pace.begin()

    def step_to(self, number: int) -> None:
        """Follow a trainer's count, which may stand still or leap."""
        if number > max(self._step, self._leap_to):
            self._leap_to, self._quiet_until = number, self._quiet_until if number == self._step + 1 else 0
            for window in self.options.schedule.windows if self._running else ():
                if window.every is None and self._step < window.start and (window.stop or math.inf) <= number:
                    self._ledger.warn(f"cannot record steps {window}: the count went from {self._step} to {number}")
            self.step()

    def begin_step_again(self) -> None:
        """Begin the current step only now. A capture on demand has then had no part of it."""
        self._step, self._quiet_until = self._step - 1, 0
        self.step()

    def last_step(self) -> None:
        """End the current step and stop, without beginning another."""
        self._stop_wanted, self._quiet_until = self._stop_wanted or "finished", 0
        self.step()
        self.stop()

    def stop(self, status: str = "finished") -> None:
        self.pace.halt()
        super().stop(status)

    def cancel(self) -> None:
        self._cancelled = True
        self.stop()

    def wait(self) -> None:
        if self._output is not None:
            self._output.wait()

    def _enter_step(self) -> None:
        self._step = max(self._step, self._leap_to)
        super()._enter_step()

    def _close_window(self, cut_reason: str | None = None, *, resumable: bool = False) -> None:
        if self._cancelled and self._recording is not None and not self._recording.over:
            self._recording.abandon("skipped", "the job cancelled it")
        super()._close_window(cut_reason, resumable=resumable)
