"""A host and a device that follow a queue's rules, so that a fault can be planted, and then taken out again."""

import itertools

from support import LOADER, event, kernel, launch, report_of, step, write

LATENCY = 8


class Timeline:
    def __init__(self):
        self.events, self.now, self.free, self.ids = [], 1000, {}, itertools.count(1)

    def think(self, us, name=None, cat="cpu_op"):
        if name:
            self.events.append(event(cat, name, self.now, us))
        self.now += us

    def inside(self, name, body, cat="cpu_op"):
        start = self.now
        self.now += 1
        body()
        self.now += 1
        self.events.append(event(cat, name, start, self.now - start))

    def load(self, us):
        self.think(us, LOADER, "user_annotation")

    def enqueue(self, us, name="gemm", call="cudaLaunchKernel", stream=7, after=None, cat="kernel"):
        number = next(self.ids)
        start = max(self.now + LATENCY, self.free.get(stream, 0) + 1, self.free.get(after, 0) + 2)
        self.events += [launch(number, self.now, 5, call), kernel(name, start, us, number, stream, cat=cat)]
        self.free[stream] = start + us
        self.now += 5

    def run(self, us, host=20, operator="aten::mm", **more):
        self.inside(operator, lambda: (self.think(host - 7), self.enqueue(us, **more)))

    def sync(self, call="cudaStreamSynchronize"):
        end = max([self.now, *self.free.values()]) + 4
        self.events.append(launch(next(self.ids), self.now, end - self.now, call))
        self.now = end

    def copy(self, us, name="Memcpy HtoD (Pageable -> Device)", blocking=True, stream=7):
        def body():
            self.enqueue(us, name, "cudaMemcpyAsync", stream, cat="gpu_memcpy")
            self.events[-1]["args"]["bytes"] = us * 5000
            if blocking:
                self.sync()

        self.inside("aten::to", body)


def steps_of(body, count=4):
    line = Timeline()
    for number in range(1, count + 1):
        start = line.now
        body(line)
        line.think(2)
        line.events.append(step(number, start, line.now - start))
    return line.events


def simulate(folder, body, count=4):
    return report_of(write(folder / "trace.json", steps_of(body, count)))


def pace_ms(body):
    """The step time in the long run."""
    ends = [max(each["ts"] + each["dur"] for each in steps_of(body, count)) for count in (5, 15)]
    return (ends[1] - ends[0]) / 10_000


def only(report, kind):
    (finding,) = (each for each in report["findings"] if each["kind"] == kind)
    return finding


def device_kinds(report):
    return [each["kind"] for each in report["findings"] if each["kind"] in ("launch_bound", "host_sync", "slow_copy")]
