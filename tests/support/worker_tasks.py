"""Work for the executor's tests. Workers import it by name."""

import os
import signal
import tempfile
import threading
import time
from pathlib import Path

from stepscope._errors import InputError, UsageError
from stepscope.executor.base import Task
from stepscope.trace.sql import connect


def act(order):
    """Leave a file named for this attempt's process, and then do as told."""
    folder, name, what = order
    Path(folder, f"{name}.{os.getpid()}").touch()
    if what == "die" or (what == "die once" and len(attempts(folder, name)) == 1):
        os.kill(os.getpid(), signal.SIGKILL)
    if what == "kill all" and len(attempts(folder, name)) == 1:
        until(lambda: len(set(attempts(folder))) == 4)
        time.sleep(0.2)  # until the others are idle
        for pid in sorted(set(attempts(folder)), key=os.getpid().__eq__):
            os.kill(pid, signal.SIGKILL)
    if what == "die with a temporary file":
        with tempfile.NamedTemporaryFile():
            os.kill(os.getpid(), signal.SIGKILL)
    if what == "sleep with a temporary file":
        with tempfile.NamedTemporaryFile(prefix="held"):
            time.sleep(600)
    if what == "meet":
        until(lambda: len(set(attempts(folder))) >= 4)
    if what == "ctrl-c":
        with connect() as connection:
            connection.execute("SET threads = 1")  # waiting for another, DuckDB would not look for the signal
            threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
            connection.execute("SELECT sum(hash(number)) FROM range(1000000000000) AS numbers(number)").fetchall()
    if errors := {"bad input": InputError, "bad usage": UsageError, "fault": KeyError, "full": MemoryError}.get(what):
        raise errors(what)
    print("noise on standard output")
    time.sleep(what if isinstance(what, float) else 0)
    return name, os.getpid()


def node_of(seconds):
    import ray

    time.sleep(seconds)
    return ray.get_runtime_context().get_node_id()


def attempts(folder, name="*"):
    return [int(path.suffix[1:]) for path in Path(folder).glob(f"{name}.[0-9]*")]


def results_of(executor, folder, *whats):
    orders = [(folder, f"item{number}", what) for number, what in enumerate(whats)]
    with executor.map(Task(act, lambda order: [folder]), orders) as results:
        return list(results)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return found
