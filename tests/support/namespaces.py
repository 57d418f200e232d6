"""Runs a job where only the loopback device exists, so that nothing it starts can reach or be reached from outside."""

import shutil
import sys

import pytest

from support import execute

_RAISE_LOOPBACK = """
import fcntl, os, socket, struct, sys
assert [name for _, name in socket.if_nameindex()] == ["lo"], "the namespace has a device besides lo"
with socket.socket() as handle:
    fcntl.ioctl(handle, 0x8914, struct.pack("16sH14x", b"lo", 0x49))  # SIOCSIFFLAGS: up, loopback, running
os.execv(sys.argv[1], sys.argv[1:])
"""


def execute_offline(*command, **options):
    """Skips the test, with the reason, where no such namespace can be made."""
    if not shutil.which("unshare"):
        pytest.skip("needs unshare, to make a loopback-only network namespace")
    prefix = ["unshare", "--map-root-user", "--net", sys.executable, "-c", _RAISE_LOOPBACK]
    if (trial := execute(*prefix, sys.executable, "-c", "")).returncode:
        pytest.skip(f"cannot make a loopback-only network namespace: {trial.stderr.strip().splitlines()[-1]}")
    return execute(*prefix, *command, **options)
