"""Encoding, and checked decoding, of what the record stores."""

from functools import cached_property
from types import UnionType
from typing import TYPE_CHECKING, Annotated, Any, Generic, TypeVar

import orjson

from actors.errors import UnverifiedRecord

if TYPE_CHECKING:
    from pydantic import TypeAdapter

T = TypeVar("T")


def encode(value: object) -> bytes:
    """Encode JSON that will wait for a commit. It is copied, as orjson's own result keeps a buffer of 4 KiB or more."""
    return bytes(memoryview(orjson.dumps(value)))


class Decoder(Generic[T]):
    """A reader of JSON into `shape`: a stored type, or a union of them told apart by `kind`."""

    def __init__(self, shape: Any, what: str) -> None:
        self._shape = shape
        self._what = what

    def __call__(self, body: bytes) -> T:
        try:
            return self._adapter.validate_json(body, strict=True)
        except ValueError:
            raise UnverifiedRecord(f"{self._what} is damaged") from None

    @cached_property
    def _adapter(self) -> "TypeAdapter[T]":
        from pydantic import Discriminator, TypeAdapter  # Slow to import, and a fresh session decodes nothing.

        tagged: Any = Annotated[self._shape, Discriminator("kind")]
        return TypeAdapter(tagged if isinstance(self._shape, UnionType) else self._shape)
