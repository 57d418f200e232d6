"""Which function torch.compile keeps compiling, and for which guard."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

from stepscope.capture.faults import optional
from stepscope.runfolder.literals import masked_guard

_MOST_FUNCTIONS, _LONGEST_GUARD = 32, 200


class Recompiles:
    def __init__(self) -> None:
        self._told: dict[tuple[str, str, int], int] = {}

    def news(self) -> list[dict[str, Any]]:
        """Events for the step log. A function gets one each time that its count has doubled."""
        events: list[dict[str, Any]] = []
        with optional():
            events += self._read()
        return events

    def _read(self) -> Iterator[dict[str, Any]]:
        failures = getattr(sys.modules.get("torch._dynamo.utils"), "guard_failures", {})
        for code, reasons in failures.copy().items():
            if not isinstance(code, CodeType) or not reasons:
                continue
            function, file, line = getattr(code, "co_qualname", code.co_name), code.co_filename, code.co_firstlineno
            key = function, file, line
            if len(reasons) >= 2 * self._told.get(key, 0) and (key in self._told or len(self._told) < _MOST_FUNCTIONS):
                self._told[key] = len(reasons)
                guard = masked_guard(str(reasons[-1]).partition("\n")[0])[:_LONGEST_GUARD]
                where = {"function": function, "file": file, "line": line}
                yield {"kind": "recompile", **where, "failures": len(reasons), "guard": guard}
