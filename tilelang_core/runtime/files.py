"""Writes files that other processes may be reading."""

from __future__ import annotations

import contextlib
import uuid
from pathlib import Path

UNFINISHED = ".unfinished"


def write_whole(path: Path, data: bytes) -> None:
    """The file gets all of `data`, or stays as it was."""
    unfinished = path.parent / f"{uuid.uuid4().hex}{UNFINISHED}"
    try:
        unfinished.write_bytes(data)
        unfinished.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with contextlib.suppress(OSError):
            unfinished.unlink()
