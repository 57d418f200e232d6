"""How much a text trace may ask of the machine. Each is far above real use."""

from __future__ import annotations

import numpy as np

MAX_TEXT_BYTES = 256 << 30
MAX_EXPANSION = 500
"""Of gzip data. Real traces expand 10 to 40 times."""
JUDGED_FROM_BYTES = 256 << 20
"""A gzip file is judged by its expansion so far, once this much has come out."""
MAX_EVENT_BYTES = 64 << 20
MAX_OUTSIDE_BYTES = 64 << 20
"""Of the text on either side of the event array."""
MAX_DEPTH = 100

_STEPS = bytes(1 if code in b"[{" else 255 if code in b"]}" else 0 for code in range(256))
_NO_BRACKET = bytes(code for code in range(256) if code not in b"[]{}")


def nests_too_deep(text: bytes) -> bool:
    """For valid JSON that begins outside any string."""
    # Counting the brackets in strings too is far quicker, and seldom raises a false alarm.
    rough = np.frombuffer(text.translate(_STEPS, _NO_BRACKET), np.int8).cumsum(dtype=np.int32)
    if not len(rough) or rough.max() - min(rough.min(), 0) <= MAX_DEPTH:
        return False
    plain = text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NO_BRACKET.replace(b'"', b""))
    steps = np.frombuffer(plain.translate(_STEPS), np.int8)
    inside = np.bitwise_xor.accumulate((steps == 0).view(np.uint8))  # NumPy 1.24 gets this wrong for booleans
    return bool(np.where(inside, 0, steps).cumsum(dtype=np.int32).max() > MAX_DEPTH)
