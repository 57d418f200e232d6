"""Runs the GPU tests and benchmarks, and records fixtures: `python -m benchmarks.gpu FOLDER`, in a checkout.

It downloads nothing, and needs neither stepscope nor its test environment to be installed. A part that fails or
runs out of time does not stop the others. docs/architecture.md has the details.
"""

import argparse
import os
import signal
import sys
import tempfile
from pathlib import Path

from .parts import ROOT, choose, preparations
from .runner import Runner


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__.partition(":")[0])
    parser.add_argument("folder", type=Path, help="for the results; new or empty")
    parser.add_argument("--wheels", type=Path, metavar="DIR", help="wheels of the dependencies that this Python lacks")
    parser.add_argument("--minutes", type=float, default=9, help="for all parts together (default: 9)")
    parser.add_argument("--only", nargs="+", default=[""], metavar="PART", help="the parts whose names begin so")
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU, with tiny models")
    given = parser.parse_args()
    if given.folder.exists() and (not given.folder.is_dir() or any(given.folder.iterdir())):
        parser.error(f"{given.folder} is not an empty folder")
    wheels = sorted(given.wheels.absolute().glob("*.whl")) if given.wheels else []
    if given.wheels and not wheels:
        parser.error(f"{given.wheels} holds no wheel")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running part is ended too
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job, and so its parts, would ignore it

    with tempfile.TemporaryDirectory(prefix="stepscope-gpu-", ignore_cleanup_errors=True) as name:
        scratch, device = Path(name), "cpu" if given.rehearse else "cuda"
        if not (parts := choose(scratch, device, tuple(given.only))):
            parser.error(f"no part's name begins with {' or '.join(given.only)}")
        paths = [ROOT / "src", ROOT, scratch / "site", os.environ.get("PYTHONPATH")]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
            "PYTHONUNBUFFERED": "1",
            "PYTHONDONTWRITEBYTECODE": "",  # or each of some hundred processes may compile torch again
            "STEPSCOPE_CACHE_DIR": str(scratch / "cache"),
        }
        environment |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"} if given.rehearse else {}
        runner = Runner(given.folder, scratch, environment, 60 * given.minutes)
        if any(runner.run(part, runner.left_s) != 0 for part in preparations(scratch, device, wheels)):
            return 2
        return 0 if runner.run_all(parts) else 1


if __name__ == "__main__":
    sys.exit(main())
