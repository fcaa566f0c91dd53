"""What a caller gives as a prompt, checked and made into a message."""

import os
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from hashlib import sha256
from itertools import chain
from typing import Any

from actors.errors import UsageError
from actors.messages import Document, File, Part, Prompt, Tier, clean_text
from orchestrator.running.output import OutputType
from orchestrator.threads import in_source_thread
from orchestrator.tools.function import check_tier
from orchestrator.tools.media import DocumentArg as DocumentArg
from orchestrator.tools.media import ImageArg as ImageArg
from orchestrator.tools.media import read_document, read_file, read_image, within_limits

MAX_PROMPT_CHARACTERS = 16_000_000

# In a list, a string is text. A path or bytes is an image or a PDF.
PromptArg = str | Sequence[Part | os.PathLike[str] | bytes]


def make_prompt(
    content: PromptArg,
    output: OutputType[Any] | None,
    tier: Tier,
    attached: Sequence[File] = (),
    read: Callable[[Any], File] = read_file,
) -> Prompt:
    """Build a prompt, with `attached` files first. Call it in a thread for a list of parts, whose files it reads.

    The output's schema goes here and not in the system prompt, so that the cached prefix stays the same.
    """
    _check(content, tier)
    if isinstance(content, str):
        text = clean_text(f"{content}\n\n{output.instruction}" if output else content)
        return Prompt(within_limits((*attached, text)) if attached else text, tier=tier)
    given = (part for part in content if not isinstance(part, str) or part.strip())
    own = (clean_text(part) if isinstance(part, str) else read(part) for part in given)
    return Prompt(within_limits(chain(attached, own, [output.instruction] if output else [])), tier=tier)


def begin_prompt(
    content: PromptArg | None,
    output: OutputType[Any] | None,
    tier: Tier,
    images: Sequence[ImageArg],
    documents: Sequence[DocumentArg],
) -> Prompt | Callable[[], Prompt] | None:
    """The prompt or, if it has files, the function that reads them and makes it. All else is checked now."""
    if content is None:
        if images or documents:
            raise UsageError(f"{'Images' if images else 'Documents'} go with a prompt. Give one.")
        return None
    if isinstance(content, str) and not (images or documents):
        return make_prompt(content, output, tier)
    _check(content, tier)
    return lambda: make_prompt(content, output, tier, checked_files(images, documents))


async def make_prompts(
    contents: Iterable[PromptArg],
    output: OutputType[Any] | None,
    tier: Tier,
    images: Sequence[ImageArg],
    documents: Sequence[DocumentArg],
) -> list[Prompt]:
    """A file that several of the prompts have is read once, and shared."""
    listed = list(contents)

    def make() -> list[Prompt]:
        attached, read = checked_files(images, documents), cache(read_file)
        return [make_prompt(content, output, tier, attached, read) for content in listed]

    has_files = images or documents or not all(isinstance(content, str) for content in listed)
    return await in_source_thread(make) if has_files else make()


async def load_files(images: Sequence[ImageArg] = (), documents: Sequence[DocumentArg] = ()) -> tuple[File, ...]:
    """Read and check files in a thread, since on the event loop a slow disk would hold up every session."""
    return await in_source_thread(partial(checked_files, images, documents)) if images or documents else ()


def checked_files(images: Sequence[ImageArg] = (), documents: Sequence[DocumentArg] = ()) -> tuple[File, ...]:
    files: Iterable[File] = chain(map(read_document, _several(documents)), map(read_image, _several(images)))
    return within_limits(files)


def check_prompt(content: object) -> None:
    """Check a prompt's content without reading its files."""
    if isinstance(content, str):
        size, is_empty = len(content), not content or content.isspace()
    elif isinstance(content, list | tuple):
        for part in content:
            if isinstance(part, dict) and "role" in part:
                raise UsageError("A prompt is one turn. Give earlier messages to orch.start(agent, history=messages).")
            if not isinstance(part, Part | os.PathLike | bytes):
                raise UsageError(
                    "A prompt's parts are strings, and images or PDFs: as a pathlib.Path, as bytes, or from "
                    f"read_image or read_document. Got a {type(part).__name__}."
                )
        size = sum(len(part) for part in content if isinstance(part, str))
        is_empty = all(isinstance(part, str) and not part.strip() for part in content)
    else:
        raise UsageError(f"A prompt must be a string, or a list of parts. Got a {type(content).__name__}.")
    if is_empty:
        raise UsageError("The prompt is empty. Write one, or leave it out to continue the session.")
    if size > MAX_PROMPT_CHARACTERS:
        raise UsageError(f"A prompt can have at most {MAX_PROMPT_CHARACTERS:,} characters. Give it as a file to read.")


def prompt_digest(prompt: Prompt, digest_of: Callable[[File], bytes] | None = None) -> str:
    """What tells prompts apart: their text, their files, and the order of those."""
    if not prompt.files:
        return sha256(prompt.text.encode()).hexdigest()
    digest_of = digest_of or file_digest
    each = (sha256(part.encode()).digest() if isinstance(part, str) else digest_of(part) for part in prompt.parts)
    return sha256(b"\xff" + b"".join(each)).hexdigest()  # No text has this byte.


def file_digest(file: File) -> bytes:
    name = file.name if isinstance(file, Document) else ""
    return sha256(b"\xff" + f"{name}\n{file.base64}".encode()).digest()


def _check(content: object, tier: Tier) -> None:
    check_prompt(content)
    check_tier(tier)


def _several(files: object) -> Iterable[Any]:
    """The files as an iterable. A single file is taken as a list of one."""
    if not files:
        return ()
    return files if isinstance(files, Iterable) and not isinstance(files, str | bytes | bytearray) else [files]
