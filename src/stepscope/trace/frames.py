"""Which frames and operators are the user's, and which only pass a request on."""

from __future__ import annotations

import functools
import re

FRAME = r"^(.+)\((\d+)\): (.+)$"
"""The name of a Python range: file, line and function."""

# A job may well live in a folder named torch, so a package counts where it is installed, or as a trace shortens it.
_PLUMBING = (
    r"(^|-packages/)(torch|torch_npu|einops)/|(^|/)torch/(nn|autograd|optim|utils|distributed|_\w+)/"
    r"|(^|/)stepscope/(capture|integrations)/|^<(built-in|frozen)|(^|/)(contextlib|runpy)\.py$"
)
_ALLOCATION = r"aten::_?(new_)?(empty|resize)\w*|empty_tensor"


@functools.lru_cache(maxsize=4096)
def is_plumbing(file: str) -> bool:
    return re.search(_PLUMBING, file) is not None


def readable(name: str) -> str:
    frame = re.match(FRAME, name)
    return f"{frame[3]} ({frame[1]}:{frame[2]})" if frame else name


def is_allocation(operator: str) -> bool:
    return re.fullmatch(_ALLOCATION, operator) is not None
