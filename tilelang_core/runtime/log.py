"""The compiler's log: what it built or read from the cache, and how long that took."""

from __future__ import annotations

import logging

logger = logging.getLogger("tilelang")


def set_log_level(level: str | int) -> None:
    """Takes a level of the `logging` module, or its name. `"INFO"` shows each compilation."""
    logger.setLevel(level.upper() if isinstance(level, str) else level)
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())
