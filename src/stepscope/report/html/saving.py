"""Puts a page on disk, whole or not at all, and never in the place of anything but a page."""

from __future__ import annotations

import os
from pathlib import Path

from stepscope._errors import UsageError
from stepscope.export.output import new_file
from stepscope.runfolder.writing import PARTIAL_SUFFIX, move_to_free_name

_OPENINGS = (b"<!doctype html", b"<html")


def check_target(out: Path) -> None:
    """No input is HTML, so this also keeps a page off every trace, log and manifest."""
    out = Path(os.path.expanduser(out))
    try:
        if not out.exists():
            folder = next(path for path in out.absolute().parents if path.exists())
            if not folder.is_dir():
                raise UsageError(f"{out}: cannot write it, as {folder} is not a folder")
            return
        if not out.is_file():
            raise UsageError(
                f"{out}: it is {'a folder' if out.is_dir() else 'not a regular file'}; name a file to write"
            )
        with out.open("rb") as file:
            opening = file.read(64)
    except OSError as error:
        raise _cannot_write(out, error) from None
    if opening and not opening.lstrip().lower().startswith(_OPENINGS):
        raise UsageError(f"{out}: it exists, and is no HTML page; choose another name, or remove it")


def saved(page: str, out: str | os.PathLike[str] | None) -> str:
    """Return the page, which is first written to `out` if there is one."""
    if out is not None:
        path = Path(os.path.expanduser(out))
        check_target(path)
        try:
            with new_file(path) as partial:
                partial.write_bytes(page.encode())
        except OSError as error:
            raise _cannot_write(path, error) from None
    return page


def save_beside(page: str, wanted: Path) -> Path:
    """Under a free name, so that a rerun or another node's launcher replaces nothing."""
    partial = wanted.with_name(f".{os.urandom(6).hex()}{PARTIAL_SUFFIX}")
    try:
        try:
            partial.write_bytes(page.encode())
            return move_to_free_name(partial, wanted)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise _cannot_write(wanted, error) from None


def _cannot_write(out: Path, error: OSError) -> UsageError:
    return UsageError(f"{out}: cannot write it ({error.strerror or error})")
