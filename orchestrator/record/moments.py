"""The record keeps times as milliseconds since 1970. Callers see each as a UTC `datetime`, to the second."""

from datetime import UTC, datetime


def moment(at_ms: int) -> datetime:
    return datetime.fromtimestamp(at_ms // 1000, UTC)
