"""Images and PDFs, checked as they come in: from a path, from bytes or from base64. No address is ever fetched."""

import binascii
import os
import re
import zlib
from collections.abc import Iterable
from typing import TypeVar

from actors.errors import UsageError
from actors.messages import Document, File, Image, Part
from orchestrator.home import PathArg

MAX_IMAGE_BYTES = 20 * 2**20
MAX_DOCUMENT_BYTES = 32 * 2**20
MAX_FILES = 100
MAX_ALL_FILES_BYTES = 100 * 2**20
MAX_NAME_CHARACTERS = 200
# The most base64 in flight for a fan-out's children or a worker's items. Each request has a few copies in memory.
FILE_BYTES_AT_ONCE = 128 * 2**20
PDF = "application/pdf"

ImageArg = PathArg | bytes | Image
DocumentArg = PathArg | bytes | Document
P = TypeVar("P", bound=Part)

_STARTS = {b"\x89PNG": "image/png", b"\xff\xd8\xff": "image/jpeg", b"GIF8": "image/gif", b"%PDF-": PDF}
_ADDRESS = re.compile(r"\s*(?:[a-z][a-z0-9+.-]*://|data:)", re.IGNORECASE)
_PAGE = re.compile(rb"/Type\s{0,8}/Page(?![A-Za-z])")
_PACKED_OBJECTS = re.compile(rb"/ObjStm.{0,300}?stream\r?\n", re.DOTALL)
_MAX_UNPACKED_BYTES = 32 * 2**20
_UNPACKED_PIECE_BYTES = 4_096
_GUESSED_PAGE_BYTES = 100_000


def read_image(source: ImageArg) -> Image:
    """A PNG, JPEG, GIF or WebP image, from its path or its bytes."""
    label, data = _content(source, Image, "image", MAX_IMAGE_BYTES)
    return _image(label, data)


def read_document(source: DocumentArg, *, name: str | None = None) -> Document:
    """A PDF, from its path or its bytes. The model is told its `name`, which by default is that of its file."""
    label, data = _content(source, Document, "document", MAX_DOCUMENT_BYTES)
    return _document(label, data, _name_of(source) if name is None else name)


def read_file(source: ImageArg | DocumentArg, *, name: str | None = None) -> File:
    """An image or a PDF, whichever its content is."""
    label, data = _content(source, File, "file", MAX_DOCUMENT_BYTES)
    if media_type_of(data) not in (None, PDF):
        return _image(label, data)
    if not _is_pdf(data):
        raise UsageError(f"{label} is neither a PDF nor a PNG, JPEG, GIF or WebP image. Convert it, or give its text.")
    return _document(label, data, _name_of(source) if name is None else name)


def media_type_of(data: bytes) -> str | None:
    """Detect the media type from the first bytes. A name or a stated type is often wrong, and providers check."""
    if data[:4] + data[8:12] == b"RIFFWEBP":
        return "image/webp"
    return next((kind for start, kind in _STARTS.items() if data.startswith(start)), None)


def is_address(path: str) -> bool:
    return bool(_ADDRESS.match(path)) or "\0" in path


def from_base64(text: str) -> bytes:
    try:
        return binascii.a2b_base64("".join(text.split()), strict_mode=True)
    except (ValueError, AttributeError, TypeError):
        raise UsageError("A file's content is not base64. Encode its bytes, and give no address or path.") from None


def size_bytes(file: File) -> int:
    return len(file.base64) * 3 // 4 - file.base64[-2:].count("=")


def within_limits(parts: Iterable[P], whole: str = "A prompt") -> tuple[P, ...]:
    """The parts, of which no more are read once their files pass a limit."""
    taken, count, total_bytes = [], 0, 0
    for part in parts:
        if not isinstance(part, str):
            count, total_bytes = count + 1, total_bytes + size_bytes(part)
        if count > MAX_FILES:
            raise UsageError(f"{whole} takes at most {MAX_FILES} images and documents. Send the rest in another turn.")
        if total_bytes > MAX_ALL_FILES_BYTES:
            raise UsageError(
                f"{whole}'s images and documents take at most {MAX_ALL_FILES_BYTES // 2**20} MiB in all. "
                "Scale them down, or send some in another turn."
            )
        taken.append(part)
    return tuple(taken)


def _content(source: object, kind: object, noun: str, max_bytes: int) -> tuple[str, bytes]:
    """What messages call the source, and its bytes. One more than `max_bytes` is read."""
    if isinstance(source, bytes):
        return f"The {noun}", source
    if isinstance(source, File) and isinstance(source, kind):  # type: ignore[arg-type]
        return f"The {noun}", from_base64(source.base64)
    what = f"{'An' if noun == 'image' else 'A'} {noun} is a file's path, or its content as bytes."
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"{what} Got a {type(source).__name__}.")
    path = os.fsdecode(source)
    if is_address(path):
        raise UsageError(f"{what} An address is not fetched.")
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return path, file.read(max_bytes + 1)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or "it is not a valid path"
        raise UsageError(f"Can't read the {noun} {path[:300]}: {reason}.") from None


def _image(label: str, data: bytes) -> Image:
    if (media_type := media_type_of(data)) == PDF:
        raise UsageError(f"{label} is a PDF, not an image. Give it as a document.")
    if len(data) > MAX_IMAGE_BYTES:
        raise UsageError(f"{label} is larger than {MAX_IMAGE_BYTES // 2**20} MiB. Scale it down.")
    if media_type is None:
        raise UsageError(f"{label} is not a PNG, JPEG, GIF or WebP image. Convert it to one.")
    return Image(media_type, binascii.b2a_base64(data, newline=False).decode())


def _document(label: str, data: bytes, name: object) -> Document:
    if media_type_of(data) not in (None, PDF):
        raise UsageError(f"{label} is an image, not a PDF. Give it as an image.")
    if not _is_pdf(data):
        raise UsageError(f"{label} is not a PDF. Convert it to one, or put its text in the prompt.")
    if len(data) > MAX_DOCUMENT_BYTES:
        raise UsageError(f"{label} is larger than {MAX_DOCUMENT_BYTES // 2**20} MiB. Split it, or compress it.")
    if not isinstance(name, str):
        raise UsageError(f"A document's name must be a string. Got a {type(name).__name__}.")
    shown = "".join(each if each.isprintable() else " " for each in name[:MAX_NAME_CHARACTERS]).strip()
    return Document(PDF, binascii.b2a_base64(data, newline=False).decode(), shown or "document.pdf", _guess_pages(data))


def _is_pdf(data: bytes) -> bool:
    """Whether the data is a PDF. Readers allow up to 1,024 bytes before the header."""
    return b"%PDF-" in data[:1024]


def _name_of(source: object) -> str:
    if isinstance(source, Document):
        return source.name
    return os.path.basename(os.fsdecode(source)) if isinstance(source, str | os.PathLike) else ""


def _guess_pages(data: bytes) -> int:
    """Counts page objects, plain or packed. It only serves an estimate, so a file that hides them is judged by size."""
    pages, room, end = len(_PAGE.findall(data)), _MAX_UNPACKED_BYTES, 0
    while room > 0 and (start := data.find(b"/ObjStm", end)) >= 0 and (found := _PACKED_OBJECTS.match(data, start)):
        unpacker, unpacked, end = zlib.decompressobj(), bytearray(), found.end()
        try:
            while not unpacker.eof and end < len(data) and len(unpacked) < room:
                unpacked += unpacker.decompress(data[end : end + _UNPACKED_PIECE_BYTES])
                end += _UNPACKED_PIECE_BYTES
        except zlib.error:  # It is encrypted, or packed in another way.
            break
        end -= len(unpacker.unused_data) + max(0, end - len(data))
        pages, room = pages + len(_PAGE.findall(unpacked)), room - len(unpacked) - _UNPACKED_PIECE_BYTES
    return pages or 1 + len(data) // _GUESSED_PAGE_BYTES
