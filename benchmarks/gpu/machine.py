"""Says what the results come from, and fails at once if something is missing: `-m benchmarks.gpu.machine cpu|cuda`."""

import importlib
import os
import platform
import subprocess
import sys

_NEEDED = ("torch", "duckdb", "filelock", "jinja2", "numpy", "rich", "typer", "yaml", "pytest", "xdist", "hypothesis")


def describe(device):
    import torch

    import stepscope

    return {
        "device": torch.cuda.get_device_name() if device == "cuda" else "cpu",
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "torch": torch.__version__,
        "cuda": torch.version.cuda or torch.version.hip,
        "stepscope": stepscope.__version__,
    }


def main(device):
    for name in _NEEDED:
        try:
            importlib.import_module(name)
        except ImportError as error:
            sys.exit(f"{error}. Install it, or put its wheel in a folder and pass that as --wheels.")
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("torch sees no GPU. To try this command on the CPU, pass --rehearse.")
    from .training import TINY, Training

    Training(device, TINY[device]).step().item()  # the first part should not pay for loading the libraries from disk
    print(", ".join(f"{key} {value}" for key, value in describe(device).items()))
    subprocess.run([sys.executable, "-c", "import stepscope.report.report, stepscope.cli.main"], check=True)


if __name__ == "__main__":
    main(sys.argv[1])
