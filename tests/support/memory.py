"""Builders of allocator snapshots, and of traces with memory events."""

import pickle

from support import backward, label, op, report_of, step

MIB = 1 << 20
TORCH = "/lib/site-packages/torch"


def stack(*frames):
    return [{"filename": file, "line": line, "name": name} for file, line, name in frames]


LOOP = ("train.py", 9, "train")
SETUP = stack((f"{TORCH}/nn/modules/module.py", 1, "_apply"), ("train.py", 3, "build"))
FORWARD = stack(("model.py", 20, "forward"), (f"{TORCH}/nn/modules/module.py", 2, "_call_impl"), LOOP)
OPTIMIZER = stack((f"{TORCH}/optim/adam.py", 5, "step"), LOOP)
LOGGING = stack(("log.py", 7, "remember"), LOOP)


class Snapshot:
    """One segment, filled from its start, in which no place is used twice."""

    def __init__(self, size=1024 * MIB):
        self.size, self.top, self.live, self.history = size, 1 << 32, {}, []

    def note(self, action, frames, **fields):
        self.history.append({"action": action, "frames": frames, "time_us": 10**15 + len(self.history), **fields})

    def allocate(self, size, frames=LOGGING):
        self.live[self.top] = (size, frames)
        self.note("alloc", frames, addr=self.top, size=size)
        self.top += size
        return self.top - size

    def free(self, address, frames=LOGGING):
        size, _ = self.live.pop(address)
        for action in ("free_requested", "free_completed"):
            self.note(action, frames, addr=address, size=size)

    def data(self):
        blocks, address = [], 1 << 32
        for start, (size, frames) in [*sorted(self.live.items()), (address + self.size, (0, []))]:
            blocks += [{"size": start - address, "state": "inactive"}] * (start > address)
            blocks += [{"size": size, "state": "active_allocated", "frames": frames}] * (size > 0)
            address = start + size
        segment = {"device": 0, "address": 1 << 32, "total_size": self.size, "blocks": blocks}
        return {"segments": [segment], "device_traces": [self.history]}

    def write(self, path):
        return dump(path, self.data())


def dump(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pickle.dumps(data))
    return path


def training_snapshot(leak=0, steps=4):
    """8 MiB of parameters and of gradients, 16 of optimizer state, 30 of activations and 2 of scratch."""
    snapshot, state = Snapshot(), None
    snapshot.allocate(8 * MIB, SETUP)
    for _ in range(steps):
        activations = snapshot.allocate(30 * MIB, FORWARD)
        scratch, gradients = snapshot.allocate(2 * MIB, []), snapshot.allocate(8 * MIB, [])
        snapshot.free(scratch, [])
        snapshot.free(activations, [])
        state = state or snapshot.allocate(16 * MIB, OPTIMIZER)
        snapshot.free(snapshot.allocate(MIB, OPTIMIZER), OPTIMIZER)
        snapshot.free(gradients)
        if leak:
            snapshot.allocate(leak)
    return snapshot


def memory_event(ts, address, change, allocated=None, reserved=None, name="[memory]", device=0):
    args = {"Addr": address, "Bytes": change, "Total Allocated": allocated, "Total Reserved": reserved}
    args |= {"Device Type": int(device >= 0), "Device Id": device}
    return {"ph": "i", "cat": "cpu_instant_event", "name": name, "pid": 10, "tid": 10, "ts": ts, "args": args}


def stepping(changes_of, steps=4, allocated=100 * MIB, reserved=lambda number: 200 * MIB):
    """Steps of 1 ms. `changes_of(step)` gives time, address and bytes. The phases end at 300, 600 and 900."""
    events = []
    for number in range(steps):
        at = 1000 * number
        events += [step(number, at, 1000), label("forward", at, 300), op("aten::mm", at + 90, 30)]
        events += [op("aten::empty", at + 95, 10), backward("MmBackward0", at + 300, 300, number)]
        events += [label("Optimizer.step#SGD.step", at + 600, 300)]
        for ts, address, change in changes_of(number):
            allocated += change
            events.append(memory_event(at + ts, address, change, allocated, reserved(number)))
    return events


def memory_of(*paths):
    """The report, and the memory of its first rank's first device."""
    report = report_of(*paths)
    return report, report["ranks"][0]["memory"][0]


def sizes(memory, key="bytes"):
    return {each["name"]: each[key] for each in memory["categories"]}


def check(report, kind):
    return next(each for each in report["checks"] if each["kind"] == kind)
