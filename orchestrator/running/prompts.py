"""What a caller gives as a prompt, checked and made into a message."""

import base64
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from actors.errors import UsageError
from actors.messages import TIERS, Image, Prompt, Tier, clean_text
from orchestrator.home import PathArg
from orchestrator.running.output import OutputType
from orchestrator.threads import in_source_thread

MAX_PROMPT_CHARACTERS = 16_000_000
MAX_IMAGE_BYTES = 20 * 1024 * 1024
MAX_IMAGES = 100
MAX_ALL_IMAGES_BYTES = 100 * 1024 * 1024

ImageArg = PathArg | bytes

_MEDIA_TYPES = {b"\x89PNG": "image/png", b"\xff\xd8\xff": "image/jpeg", b"GIF8": "image/gif"}


def make_prompt(text: str, output: OutputType[Any] | None, tier: Tier) -> Prompt:
    """The output's schema goes here and not in the system prompt, so that the cached prefix stays the same."""
    check_prompt(text)
    if tier not in TIERS:
        raise UsageError(f"trust must be one of {', '.join(TIERS)}. Got {tier!r}.")
    text = f"{text}\n\n{output.instruction}" if output else text
    return Prompt(clean_text(text), tier=tier)


async def load_images(images: Sequence[ImageArg]) -> tuple[Image, ...]:
    """For callers on the event loop, where a slow disk would hold up every session."""
    return await in_source_thread(tuple, checked_images(images)) if images else ()


def check_prompt(text: object) -> None:
    if not isinstance(text, str):
        raise UsageError(f"A prompt must be a string. Got a {type(text).__name__}.")
    if not text or text.isspace():
        raise UsageError("The prompt is empty. Write one, or leave it out to continue the session.")
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise UsageError(f"A prompt can have at most {MAX_PROMPT_CHARACTERS:,} characters. Give it as a file to read.")


def checked_images(images: Sequence[ImageArg]) -> Iterator[Image]:
    images = list(images) if isinstance(images, Iterable) and not isinstance(images, str | bytes) else [images]
    if len(images) > MAX_IMAGES:
        raise UsageError(f"A prompt takes at most {MAX_IMAGES} images. Send the rest in another turn.")
    total_bytes = 0
    for image in map(_read_image, images):
        total_bytes += len(image.base64.rstrip("=")) * 3 // 4
        if total_bytes > MAX_ALL_IMAGES_BYTES:
            raise UsageError(
                f"A prompt's images take at most {MAX_ALL_IMAGES_BYTES // 2**20} MiB in all. Scale them down."
            )
        yield image


def _read_image(image: ImageArg) -> Image:
    if isinstance(image, bytes):
        name, data = "The image", image
    elif not isinstance(image, str | os.PathLike):
        raise UsageError(f"An image is a file's path, or its content as bytes. Got a {type(image).__name__}.")
    else:
        name = os.fspath(image)
        if name.startswith(("http://", "https://", "data:")) or "\0" in name:
            raise UsageError("An image is a file's path, or its content as bytes. An address is not fetched.")
        try:
            with open(os.path.expanduser(name), "rb") as file:
                data = file.read(MAX_IMAGE_BYTES + 1)
        except OSError as error:
            raise UsageError(f"Can't read the image {name}: {error.strerror}.") from None
    if len(data) > MAX_IMAGE_BYTES:
        raise UsageError(f"{name} is larger than {MAX_IMAGE_BYTES // 2**20} MiB. Scale it down.")
    media_type = next((kind for start, kind in _MEDIA_TYPES.items() if data.startswith(start)), None)
    if data[:4] + data[8:12] == b"RIFFWEBP":
        media_type = "image/webp"
    if media_type is None:
        raise UsageError(f"{name} is not a PNG, JPEG, GIF or WebP image. Convert it to one.")
    return Image(media_type, base64.b64encode(data).decode())
