"""Structured logs through the standard `orchestrator` logger. Nothing global is configured."""

import logging
from typing import Any


def warn(event: str, **fields: Any) -> None:
    import structlog  # Slow to import, and most runs log nothing.

    renderer = structlog.processors.LogfmtRenderer(key_order=["event"])
    logger = structlog.wrap_logger(
        logging.getLogger("orchestrator"), processors=[renderer], wrapper_class=structlog.stdlib.BoundLogger
    )
    logger.warning(event, **fields)
