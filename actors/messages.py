"""The messages of a conversation, in no provider's format, and the trust that text carries."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from actors.usage import Usage

Tier = Literal["operator", "workspace", "untrusted"]
TIERS: tuple[Tier, ...] = ("untrusted", "workspace", "operator")

_SURROGATE = re.compile("[\ud800-\udfff]")


def lowest(*tiers: Tier) -> Tier:
    """The tier of text derived from all of these."""
    return min(tiers, key=TIERS.index, default="operator")


def clean_text(text: str) -> str:
    """Replace lone surrogates, which UTF-8 can't hold. Text passes through here on entry."""
    if text.isascii() or not _SURROGATE.search(text):
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


@dataclass(frozen=True, slots=True)
class Image:
    """A picture in a prompt or in a tool's result."""

    media_type: str
    base64: str = field(repr=False)


@dataclass(frozen=True, slots=True)
class Document:
    """A PDF in a prompt or in a tool's result.

    `name` is the file's name, as the model is told it. `pages` is a guess for estimates, and bounds nothing.
    """

    media_type: str
    base64: str = field(repr=False)
    name: str = "document.pdf"
    pages: int = field(default=1, compare=False)


File = Image | Document
Part = str | File


def text_of(parts: Iterable[Part]) -> str:
    return "\n\n".join([part for part in parts if isinstance(part, str)])


def files_of(parts: Iterable[Part]) -> tuple[File, ...]:
    return tuple(part for part in parts if not isinstance(part, str))


def file_bytes(files: Iterable[File]) -> int:
    """The files' total size as base64, which is how they are kept and sent."""
    return sum(len(file.base64) for file in files)


def label_of(file: File) -> str:
    return f"document {file.name}" if isinstance(file, Document) else "image"


def text_with_labels(parts: Iterable[Part]) -> str:
    """Content as text alone, with a label in each file's place."""
    return "\n\n".join([part if isinstance(part, str) else f"[{label_of(part)}]" for part in parts])


def text_and_parts(given: str | Iterable[Part], earlier: tuple[Part, ...] = ()) -> tuple[str, tuple[Part, ...]]:
    """Content as it is kept: its text, and its parts unless it is only that text.

    `dataclasses.replace(message, text=...)` also passes the `earlier` parts. Their files then stay with the new text.
    """
    if isinstance(given, str):
        if not earlier or text_of(earlier) == given:
            return given, earlier
        given = (*files_of(earlier), given)
    parts = tuple(given)
    text = text_of(parts)
    return text, () if parts == (text,) else parts


class OfParts:
    """The base of messages that are made of text and files. `content` has the parts, and is empty for plain text."""

    __slots__ = ()
    text: str
    content: tuple[Part, ...]

    @property
    def parts(self) -> tuple[Part, ...]:
        return self.content or (self.text,)

    @property
    def files(self) -> tuple[File, ...]:
        return files_of(self.content) if self.content else ()


@dataclass(frozen=True, slots=True, init=False)
class Prompt(OfParts):
    """A user's turn, made from text or from a list of parts.

    `parts` is the whole content, in order, and `text`, `images` and `documents` are each one kind of it.
    `automatic` marks a turn that the library wrote, such as a request to go on.
    """

    text: str
    images: tuple[Image, ...]
    tier: Tier
    automatic: bool
    kind: Literal["prompt"]
    content: tuple[Part, ...] = field(repr=False)

    def __init__(
        self,
        text: str | Sequence[Part],
        images: Sequence[Image] = (),
        tier: Tier = "operator",
        automatic: bool = False,
        kind: Literal["prompt"] = "prompt",
        content: tuple[Part, ...] = (),
    ) -> None:
        if isinstance(text, str):
            text, parts = text_and_parts(text, content)
            if tuple(images) != _images_of(parts):  # They are new, as from `dataclasses.replace(prompt, images=...)`.
                others = (part for part in parts or (text,) if not isinstance(part, Image))
                text, parts = text_and_parts((*images, *others))
        else:
            text, parts = text_and_parts((*(image for image in images if image not in text), *text))
        put = object.__setattr__
        put(self, "text", text)
        put(self, "images", _images_of(parts))
        put(self, "tier", tier)
        put(self, "automatic", automatic)
        put(self, "kind", kind)
        put(self, "content", parts)

    @property
    def documents(self) -> tuple[Document, ...]:
        return tuple(part for part in self.content if isinstance(part, Document))

    def with_parts(self, parts: Iterable[Part]) -> "Prompt":
        return Prompt(tuple(parts), (), self.tier, self.automatic)


def _images_of(parts: tuple[Part, ...]) -> tuple[Image, ...]:
    return tuple(part for part in parts if isinstance(part, Image)) if parts else ()


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A model's request to run a tool.

    `arguments` is JSON text as the model wrote it, so it may be malformed. `id` is unique within its reply.
    """

    id: str
    name: str
    arguments: str


@dataclass(frozen=True, slots=True)
class Citation:
    """A web page that a reply draws on. `cited_text` is the page's own words, where the provider gives them."""

    url: str
    title: str = ""
    cited_text: str = ""


@dataclass(frozen=True, slots=True)
class Search:
    """A web search that the provider ran for a reply, and the pages that it found, where the provider lists them."""

    query: str
    urls: tuple[str, ...] = ()


Stop = Literal["end", "length", "refusal", "paused", "error"]


@dataclass(frozen=True, slots=True)
class Reply:
    """A model's turn. Only one that stopped with "end" has calls.

    `native` is JSON that only the route named by `origin` understands, such as signed reasoning, to be echoed intact.
    `usage` is what the provider counted for the request whose content has the digest `request_digest`, and which
    was guessed at `request_guess` tokens. `tier` is that of any text that the provider's own tools brought in.
    `hidden_tools` are the agent's tools that a hook left out of the request, and that its calls can't run.
    """

    text: str
    calls: tuple[ToolCall, ...] = ()
    stop: Stop = "end"
    native: str = ""
    origin: str = ""
    usage: Usage | None = None
    request_digest: str = ""
    request_guess: int = 0
    tier: Tier = "operator"
    searches: tuple[Search, ...] = ()
    citations: tuple[Citation, ...] = ()
    hidden_tools: tuple[str, ...] = ()
    kind: Literal["reply"] = "reply"


@dataclass(frozen=True, slots=True, init=False)
class ToolResult(OfParts):
    """What a call gave back, made from text or from a list of parts.

    The text of a `pinned` result, such as a loaded skill, outlives compaction.
    """

    call_id: str
    name: str
    text: str
    is_error: bool
    tier: Tier
    pinned: bool
    kind: Literal["tool_result"]
    content: tuple[Part, ...] = field(repr=False)

    def __init__(
        self,
        call_id: str,
        name: str,
        text: str | Sequence[Part],
        is_error: bool = False,
        tier: Tier = "workspace",
        pinned: bool = False,
        kind: Literal["tool_result"] = "tool_result",
        content: tuple[Part, ...] = (),
    ) -> None:
        text, parts = text_and_parts(text, content)
        put = object.__setattr__
        put(self, "call_id", call_id)
        put(self, "name", name)
        put(self, "text", text)
        put(self, "is_error", is_error)
        put(self, "tier", tier)
        put(self, "pinned", pinned)
        put(self, "kind", kind)
        put(self, "content", parts)

    def with_parts(self, parts: Iterable[Part]) -> "ToolResult":
        return ToolResult(self.call_id, self.name, tuple(parts), self.is_error, self.tier, self.pinned)


@dataclass(frozen=True, slots=True)
class ToolResults:
    """One result for each call of the reply before it, in the order of the calls."""

    results: tuple[ToolResult, ...]
    kind: Literal["tool_results"] = "tool_results"


Message = Prompt | Reply | ToolResults


def files_in(message: Message) -> tuple[File, ...]:
    if isinstance(message, ToolResults):
        return tuple([file for result in message.results if result.content for file in result.files])
    return message.files if isinstance(message, Prompt) else ()


@dataclass(frozen=True, slots=True)
class ToolSpec:
    """A tool as the model sees it. `parameters` is a JSON Schema of an object."""

    name: str
    description: str
    parameters: dict[str, Any]
