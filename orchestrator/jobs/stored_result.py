"""An item's result as the record keeps it. Like every stored time, an approval's is in milliseconds."""

from dataclasses import fields
from typing import Any

import orjson

from actors.codec import Decoder
from actors.errors import UnverifiedRecord
from orchestrator.record.moments import moment
from orchestrator.result import Result

_WHAT = "an item's result"
_decode: Decoder[Result[Any]] = Decoder(Result[Any], _WHAT)


def encode_result(result: Result[Any]) -> bytes:
    """Raises `TypeError` for an output that is not JSON."""
    from pydantic_core import to_jsonable_python

    stored = _as_dict(result) | {"approvals": [_as_dict(approval) for approval in result.approvals]}
    for approval in stored["approvals"]:
        approval["asked_at_ms"] = int(approval.pop("asked_at").timestamp()) * 1000
    return orjson.dumps(stored, default=to_jsonable_python)


def decode_result(body: bytes) -> Result[Any]:
    try:
        stored = orjson.loads(body)
        for approval in stored["approvals"]:
            approval["asked_at"] = moment(approval.pop("asked_at_ms"))
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError):
        raise UnverifiedRecord(f"{_WHAT} is damaged") from None
    return _decode(orjson.dumps(stored) if stored["approvals"] else body)


def _as_dict(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in fields(value)}
