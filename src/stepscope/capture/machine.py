"""The one state machine: at each step it compares what the agenda wants with what is happening."""

from __future__ import annotations

import atexit
import itertools
import os
import sys
import threading
import time
from collections import deque
from dataclasses import replace

from stepscope.capture import active, sigterm
from stepscope.capture.backends.choice import resolve
from stepscope.capture.endings import at_process_exit
from stepscope.capture.faults import log, optional
from stepscope.capture.keeper import ON_DEMAND, WindowKeeper
from stepscope.capture.monitor.monitor import DISTURBED, RECORDED, Monitor
from stepscope.capture.options import Options
from stepscope.capture.ranks import Identity
from stepscope.capture.roster import Roster
from stepscope.capture.schedule import Plan
from stepscope.capture.trigger import Listener
from stepscope.capture.window_guard import Cut

_BEHIND_DEMAND = "a capture on demand was under way"
_UNSAFE = "a step ended inside a graph's capture, a backward pass or a compilation"


class Machine(WindowKeeper):
    def __init__(self, options: Options, earlier: Monitor | None = None) -> None:
        super().__init__(options, earlier)
        self._startable = options.enabled
        self._listener: Listener | None = None
        self._step_times: deque[float] = deque(maxlen=33)

    @property
    def step_number(self) -> int:
        return self._step

    def start(self) -> None:
        if not self._startable:
            return
        self._startable = False
        if active.driver is not None:
            active.driver.stand_down_for(self)
        if active.machine is not None and not active.machine._chosen and self._may_be_chosen():
            log.warning("stepscope: a second Profiler records this rank, so the first one's step log ends here.")
            active.machine.stop()
        if active.machine is not None:
            log.warning("stepscope: another Profiler is running in this process, so this one stays off.")
            return
        with self._transition():
            began, self._chosen = time.perf_counter_ns(), self._may_be_chosen()
            if not self._chosen and self.monitor is None:
                return
            active.machine, self._running = self, True
            at_process_exit(self._at_exit)
            if self._chosen and self.options.windows_have_passed:
                self._ledger.warn(
                    f"has no window from step {self._step} on; its schedule is {self.options.schedule.describe()}"
                )
            if self.options.trigger:
                summons = None if self.monitor is None else self.monitor.journal.summons
                self._listener = Listener(self.options, self._agenda, lambda: self._step, self._step_times, summons)
                self._listener.start()
            for choice in (self.options.backend, *self.options.schedule.backends) if self._chosen else ():
                self._roster.attach_early(resolve(choice))
            self._share_output()  # one that resumes another has it already
            # Without an identity, wait for the first step: the job may yet join a process group.
            if self.options.find_identity() is not None:
                self._open_output()
            if self.monitor is not None:
                self.monitor.start(began)
            self._enter_step()
            self._start_clock()

    def step(self) -> None:
        if not self._step_quietly():
            self._change_step()

    def _step_quietly(self) -> bool:
        """Most steps change nothing but their number. The step has emptied the caches, so each line here counts."""
        if self._step + 1 >= self._quiet_until:
            return False
        with self._lock:
            step, monitor = self._step + 1, self.monitor
            if step >= self._quiet_until or self._stepper != threading.get_ident():
                return False
            # The trigger adds a window and then reads the step. In the other order here, one of the two sees both.
            self._step = step
            if self._agenda.has_news:
                self._step = step - 1
                return False
            if monitor is not None:
                monitor.end_step()
            self._step_times.append(time.perf_counter())
            if monitor is not None:
                monitor.begin_step(step, 0)
            return True

    def _change_step(self) -> None:
        if not self._running:
            return
        with self._lock:
            if not self._running or self._busy:
                return
            self._stepper = threading.get_ident()
            if self._on_wrong_thread():
                self._step_beside_recording()
                return
            with self._transition():
                self._stop_clock()
                self._leave_step()
                if self._stop_wanted is None:
                    self._enter_step()
                    self._start_clock()
            if self._running and not (self._recording or self._trapped or self._roster.following):
                self._quiet_until = self._agenda.quiet_until(self._step)

    def stop(self, status: str = "finished") -> None:
        self._startable, self._quiet_until = False, 0
        if not self._running:
            return
        self._stop_wanted = self._stop_wanted or status
        # Otherwise it is left to the transition under way, or to the recording thread's next step.
        with self._turn() as mine:
            if mine and self._running:
                self._shut_down()

    def _step_beside_recording(self) -> None:
        """Keep the numbers right. Only the recording's own thread can close it."""
        self._stop_clock()
        self._step += 1
        self._plan = None
        with optional():
            self._open_output()
        self._start_clock()
        if self._recording is not None and self._recording.plan.window == ON_DEMAND:
            with optional():
                plan = self._agenda.plan(self._step)
                if plan is not None and plan.record:
                    self._skip(plan, self._step, _BEHIND_DEMAND)

    def _leave_step(self) -> None:
        if not self._open_output():
            self._stand_by()
        recording, plan = self._recording, self._plan
        if recording is not None and plan is None:
            recording.abandon("failed", "step() was called from another thread than the one recording")
        elif recording is not None and recording.cut and recording.cut.retry and recording.can_switch():
            self._close_early(recording.cut)  # without the step that spoiled it
            recording = None
        elif recording is not None:
            recording.end_step(self._step)
        self._step += 1
        self._step_times.append(time.perf_counter())
        if recording is None:
            return
        ends = plan is not None and plan.last
        if recording.over:
            self._close_window()
        elif not recording.can_switch():
            recording.cut = Cut(None) if ends else recording.cut
        elif ends:
            self._close_window()
        elif cut := recording.cut or recording.overrun():
            self._close_early(cut)

    def _stand_by(self) -> None:
        """This rank may have learned only now that it is not chosen."""
        if self.monitor is None:
            self._stop_wanted = "finished"
        elif self._recording is not None:
            self._close_window()
        if self._roster.backends and self._recording is None:
            self._roster.detach()
            self._roster = Roster(self, self._ledger.warn)

    def _enter_step(self) -> None:
        if not self._chosen:
            return
        self._roster.on_step()
        plan, recording = self._agenda.plan(self._step), self._recording
        if recording is not None and recording.plan.window == ON_DEMAND:
            if plan is not None and plan.record:
                self._skip(plan, self._step, _BEHIND_DEMAND)
            plan = recording.plan
        elif not self._can_follow(plan):
            self._put_off(plan)
            return
        elif recording is not None and (plan is None or plan.window != recording.plan.window):
            if plan is not None:
                self._drop_warm_up()
            self._close_window(resumable=True)
        self._plan = plan
        if plan is not None:
            recording = self._recording or self._open_window(plan)
            if plan.record:
                self._record(recording)
            elif recording.over:
                self._close_window()
            recording.begin_step(self._step, self._usual_step_s())

    def _can_follow(self, plan: Plan | None) -> bool:
        """Whether the plan needs nothing of a backend, or else this is a safe point for it."""
        recording = self._recording
        if recording is None:
            with optional():
                return plan is None or resolve(plan.backend).can_switch()
            return True  # the fault comes again as the window opens, and is reported there
        same = plan is not None and (plan.window, plan.record) == (recording.plan.window, recording.started)
        return same or recording.can_switch()

    def _put_off(self, plan: Plan | None) -> None:
        """An open window closes as soon as it can. One that is due now is tried again later."""
        recording = self._recording
        if recording is not None:
            self._plan = replace(recording.plan, last=False)
            recording.cut = recording.cut or Cut(None, retry=not recording.started)
        if plan is not None and plan.record and (self._agenda.retry(plan) or plan.last):
            self._skip(plan, self._step, _UNSAFE)

    def _usual_step_s(self) -> float | None:
        """Of the last few steps, so that it follows a slowdown."""
        latest = sorted(end - start for start, end in itertools.pairwise(list(self._step_times)[-6:]))
        return latest[len(latest) // 2] if latest else None

    def _shut_down(self, patience_s: float | None = None) -> None:
        self._running, status = False, self._stop_wanted or "finished"
        try:
            with self._transition():
                if self._listener is not None:
                    self._listener.stop()
                if self.monitor is not None:
                    self.monitor.stop()
                self._open_output()
                self._drop_warm_up()
                whole = status == "finished" and self._recording is not None and self._recording.plan.open_ended
                self._close_window(None if whole else f"profiling stopped during step {self._step}")
                for request, schedule in self._agenda.triggered.copy().items():
                    plan = Plan(schedule.backends[0], record=True, request=request)
                    self._skip(plan, schedule.windows[0].start, f"profiling stopped during step {self._step}")
                self._roster.detach()
                self._finish_output(status)
            if self._output is not None:
                self._output.wait(patience_s)
        finally:
            active.machine = active.recording = None
            atexit.unregister(self._at_exit)
            sigterm.clear_trap()

    def _start_clock(self) -> None:
        if self.monitor is not None:
            waits = self._agenda.recorded_elsewhere(self._step, scheduled=not self._chosen)
            saving = self._output is not None and self._output.saving
            flags = RECORDED if self._recording is not None else DISTURBED if waits or saving else 0
            self.monitor.begin_step(self._step, flags)

    def _stop_clock(self) -> None:
        if self.monitor is not None:
            self.monitor.end_step()

    def _may_be_chosen(self) -> bool:
        if self._output is not None:  # it resumes another
            return self.options.chooses(Identity(self._output.manifest.rank))
        with optional():
            identity = self.options.find_identity()
            return identity is None or self.options.chooses(identity)
        return True

    def _share_output(self) -> None:
        for writer in (self._listener, self.monitor):
            if writer is not None:
                writer.output = self._output

    def _at_exit(self) -> None:
        self.stop("interrupted" if hasattr(sys, "last_value") else "finished")
        if self._running and self._recording is not None and not self._on_wrong_thread():
            self._shut_down()  # there will be no better moment
        elif self._running and self._recording is not None and self._output is not None:
            record = self._recording.record
            record.status, record.reason = "failed", "the process exited while another thread was recording"
            record.steps = []
            self._finish_output("interrupted")
            self._output.wait()


def _after_fork() -> None:
    """The parent's profiler is not the child's to step, stop or save."""
    machine, active.machine, active.recording = active.machine, None, None
    if machine is not None:
        machine._running, machine._quiet_until = False, 0
        if machine.monitor is not None:
            machine.monitor.disown()
        if machine._recording is not None:
            machine._recording.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
