"""Structured logs through the standard `orchestrator` logger. Nothing global is configured."""

import logging
import traceback
from typing import Any


def warn(event: str, **fields: Any) -> None:
    try:
        import structlog  # Slow to import, and most runs log nothing.
    except OSError:  # No file descriptor is left, which may be the very thing to report.
        logging.getLogger("orchestrator").warning("event=%s %r", event, fields)
        return

    renderer = structlog.processors.LogfmtRenderer(key_order=["event"])
    logger = structlog.wrap_logger(
        logging.getLogger("orchestrator"), processors=[renderer], wrapper_class=structlog.stdlib.BoundLogger
    )
    logger.warning(event, **fields)


def place_of(error: BaseException) -> str:
    """Where the error was raised, innermost first. Its own text is left out, as it could hold a header with a key."""
    frames = traceback.extract_tb(error.__traceback__)[-5:]
    return " < ".join(f"{frame.filename}:{frame.lineno}" for frame in reversed(frames))
