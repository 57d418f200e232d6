"""Has torch_npu turn raw Ascend data into files that can be read."""

from __future__ import annotations

import importlib.util
import os
import shutil
from collections.abc import Collection
from pathlib import Path

from stepscope._errors import InputError
from stepscope._torch_npu import run_analysis
from stepscope.readers.ascend.folders import OUTPUT, CaptureFolder, capture_folder

NEEDED = "torch_npu and CANN's msprof; run this command where those are installed"

_EARLIER = f".{OUTPUT}.earlier"


def has_torch_npu() -> bool:
    return importlib.util.find_spec("torch_npu") is not None


def hand_over(capture: CaptureFolder, exports: Collection[str]) -> None:
    """Raise InputError unless the capture then has those exports."""
    output, earlier = capture.path / OUTPUT, capture.path / _EARLIER
    try:
        _put_back(earlier, output)  # after a kill
        if output.is_dir():
            output.rename(earlier)  # torch_npu begins by deleting it
        try:
            said = run_analysis(capture.path, {*exports} - capture.exports)
        finally:
            _put_back(earlier, output)
    except OSError as error:
        raise InputError(f"{capture.path}: torch_npu must write there ({error.strerror}); analyse a copy") from None
    after = capture_folder(capture.path)
    if missing := sorted({*exports} - (after.exports if after else set())):
        raise InputError(f"{capture.path}: torch_npu wrote no {' or '.join(missing)} export ({said})")


def _put_back(earlier: Path, output: Path) -> None:
    """Earlier files win: they are whole, and the new run may not be."""
    if earlier.is_dir():
        output.mkdir(exist_ok=True)
        for path in earlier.iterdir():
            if (output / path.name).is_dir():
                shutil.rmtree(output / path.name)
            os.replace(path, output / path.name)
        earlier.rmdir()
