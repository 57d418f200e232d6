"""Takes the literals and comments out of the user's code before it is stored or shown, as they may be secrets."""

from __future__ import annotations

import contextlib
import re
import tokenize
from collections.abc import Iterable

_MASK = "..."

_TENSOR_GUARD = re.compile(r"tensor '(.*?)' ([\w ]+ mismatch[\w .,=]*)")
_SCOPE = re.compile(r"\b[LG]\['(\w+)'\]")


def masked_line(source: Iterable[str], number: int) -> str:
    """Line `number` of `source`, from 1, with only its names and operators. It ends where it cannot be tokenised.

    The lines before it are needed to tell whether it begins inside a string.
    """
    text, column, strings = "", 0, 0
    with contextlib.suppress(tokenize.TokenError, SyntaxError, ValueError):
        for token in tokenize.generate_tokens(iter(source).__next__):
            kind = tokenize.tok_name[token.type]
            if token.start[0] > number or kind == "ERRORTOKEN":
                break
            strings += kind.endswith("STRING_START")  # from Python 3.12, an f-string comes in parts
            is_literal = strings or kind in ("STRING", "NUMBER")
            strings -= kind.endswith("STRING_END")
            if token.end[0] < number or not (is_literal or kind in ("NAME", "OP")):
                continue
            if not (is_literal and text.endswith(_MASK)):
                text += " " * (token.start[1] > column) + (_MASK if is_literal else token.string)
            column = token.end[1]
    return text.strip()


def masked_guard(reason: str) -> str:
    """Why a guard of torch.compile failed, without the value that it compared or the source line that torch adds."""
    reason = _SCOPE.sub(r"\1", re.sub(r"^[\d/_]+: ", "", reason))
    if tensor := _TENSOR_GUARD.match(reason):  # sizes and types are those of the running job
        return f"tensor '{masked_line([tensor[1]], 1)}' {tensor[2].strip()}"
    return masked_line([reason], 1)
