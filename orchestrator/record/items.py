"""A transcript's items as they are stored. These types are the format; the classes that runs use may change freely.

A field that an earlier format lacks is `NotRequired`.
"""

from typing import Literal, NotRequired, cast

from typing_extensions import TypedDict

from actors.codec import Decoder, encode
from actors.context.briefing import Briefing, Passage, Section
from actors.context.transcript import Approved, Deferred, Exposed, LastWord, LeftOut, Postponed, Summary, TranscriptItem
from actors.messages import Citation, Document, Image, Part, Prompt, Reply, Search, Stop, Tier, ToolCall, ToolResult
from actors.usage import StoredUsage, Usage, stored_usage


class StoredImage(TypedDict):
    """A stored `Image`."""

    media_type: str
    base64: str


class StoredDocument(TypedDict):
    """A stored `Document`."""

    media_type: str
    base64: str
    name: str
    pages: int


StoredMessagePart = str | StoredDocument | StoredImage


class StoredPrompt(TypedDict):
    """A stored `Prompt`. Content that is more than one text is in `parts` alone. Only format 1 fills `images`."""

    kind: Literal["prompt"]
    text: str
    images: list[StoredImage]
    tier: Tier
    automatic: bool
    parts: NotRequired[list[StoredMessagePart]]


class StoredCall(TypedDict):
    """A stored `ToolCall`."""

    id: str
    name: str
    arguments: str


class StoredSearch(TypedDict):
    """A stored `Search`."""

    query: str
    urls: tuple[str, ...]


class StoredCitation(TypedDict):
    """A stored `Citation`."""

    url: str
    title: str
    cited_text: str


class StoredReply(TypedDict):
    """A stored `Reply`."""

    kind: Literal["reply"]
    text: str
    calls: list[StoredCall]
    stop: Stop
    native: str
    origin: str
    usage: StoredUsage | None
    request_digest: str
    request_guess: int
    tier: NotRequired[Tier]
    searches: NotRequired[list[StoredSearch]]
    citations: NotRequired[list[StoredCitation]]
    hidden_tools: NotRequired[tuple[str, ...]]


class StoredLastWord(TypedDict):
    """A stored `LastWord`."""

    kind: Literal["last_word"]
    text: str
    tier: Tier


class StoredToolResult(TypedDict):
    """A stored `ToolResult`. Content that is more than one text is in `parts` alone."""

    kind: Literal["tool_result"]
    call_id: str
    name: str
    text: str
    is_error: bool
    tier: Tier
    pinned: bool
    parts: NotRequired[list[StoredMessagePart]]


class StoredPassage(TypedDict):
    """A stored `Passage`."""

    origin: str
    text: str
    tier: Tier


class StoredSection(TypedDict):
    """A stored `Section`."""

    source: str
    heading: str
    passages: list[StoredPassage]
    left_out: tuple[str, ...]
    held_bytes: int


class StoredBriefing(TypedDict):
    """A stored `Briefing`."""

    kind: Literal["briefing"]
    signature: str
    sections: list[StoredSection]
    notes: NotRequired[tuple[str, str] | None]
    instructions: NotRequired[str]


class StoredSummary(TypedDict):
    """A stored `Summary`. `keeps_images` is of documents too."""

    kind: Literal["compacted"]
    text: str
    kept: int
    tier: Tier
    keeps_images: bool


class StoredLeftOut(TypedDict):
    """A stored `LeftOut`."""

    kind: Literal["left_out"]
    files: tuple[tuple[int, int, str], ...]


class StoredExposed(TypedDict):
    """A stored `Exposed`."""

    kind: Literal["exposed"]
    tier: Tier
    notes: NotRequired[tuple[str, str] | None]
    citations: NotRequired[list[StoredCitation]]


class StoredDeferred(TypedDict):
    """A stored `Deferred`. `approval_id` is that of any wait."""

    kind: Literal["deferred"]
    call_id: str
    approval_id: str
    approved_by: NotRequired[str]


class StoredPostponed(TypedDict):
    """A stored `Postponed`. `approval_ids` are those of any waits."""

    kind: Literal["postponed"]
    call_id: str
    approval_ids: tuple[str, ...]


class StoredApproved(TypedDict):
    """A stored `Approved`."""

    kind: Literal["approved"]
    call_id: str
    approval_id: NotRequired[str]


StoredItem = (
    StoredPrompt
    | StoredReply
    | StoredLastWord
    | StoredToolResult
    | StoredBriefing
    | StoredSummary
    | StoredLeftOut
    | StoredExposed
    | StoredDeferred
    | StoredPostponed
    | StoredApproved
)
_decode: Decoder[StoredItem] = Decoder(StoredItem, "the transcript")


def encode_item(item: TranscriptItem) -> bytes:
    return encode(_stored(item))


def decode_item(body: bytes) -> TranscriptItem:
    """Decode a stored transcript item. Raises `UnverifiedRecord`."""
    it = _decode(body)
    match it["kind"]:
        case "reply":
            return _reply(it)
        case "tool_result":
            return ToolResult(it["call_id"], it["name"], _content(it), it["is_error"], it["tier"], it["pinned"])
        case "prompt":
            return Prompt(_content(it), [Image(**image) for image in it["images"]], it["tier"], it["automatic"])
        case "last_word":
            return LastWord(it["text"], it["tier"])
        case "briefing":
            sections = tuple(map(_section, it["sections"]))
            return Briefing(it["signature"], sections, it.get("notes"), it.get("instructions", ""))
        case "compacted":
            return Summary(it["text"], it["kept"], it["tier"], it["keeps_images"])
        case "left_out":
            return LeftOut(it["files"])
        case "exposed":
            return Exposed(it["tier"], it.get("notes"), tuple(Citation(**each) for each in it.get("citations", ())))
        case "deferred":
            return Deferred(it["call_id"], it["approval_id"], it.get("approved_by", ""))
        case "postponed":
            return Postponed(it["call_id"], it["approval_ids"])
        case "approved":
            return Approved(it["call_id"], it.get("approval_id", ""))


def _stored(it: TranscriptItem) -> StoredItem:
    match it:
        case Reply():
            return _stored_reply(it)
        case ToolResult():
            result = StoredToolResult(
                kind="tool_result",
                call_id=it.call_id,
                name=it.name,
                text=it.text,
                is_error=it.is_error,
                tier=it.tier,
                pinned=it.pinned,
            )
            return _with_parts(result, it.parts)
        case Prompt():
            prompt = StoredPrompt(kind="prompt", text=it.text, images=[], tier=it.tier, automatic=it.automatic)
            return _with_parts(prompt, it.parts)
        case LastWord():
            return StoredLastWord(kind="last_word", text=it.text, tier=it.tier)
        case Briefing():
            sections = list(map(_stored_section, it.sections))
            return StoredBriefing(
                kind="briefing", signature=it.signature, sections=sections, notes=it.notes, instructions=it.instructions
            )
        case Summary():
            return StoredSummary(
                kind="compacted", text=it.text, kept=it.kept, tier=it.tier, keeps_images=it.keeps_files
            )
        case LeftOut():
            return StoredLeftOut(kind="left_out", files=it.files)
        case Exposed():
            exposed = StoredExposed(kind="exposed", tier=it.tier, notes=it.notes)
            if it.citations:
                exposed["citations"] = stored_citations(it.citations)
            return exposed
        case Deferred():
            return StoredDeferred(
                kind="deferred", call_id=it.call_id, approval_id=it.wait_id, approved_by=it.approved_by
            )
        case Postponed():
            return StoredPostponed(kind="postponed", call_id=it.call_id, approval_ids=it.wait_ids)
        case Approved():
            return StoredApproved(kind="approved", call_id=it.call_id, approval_id=it.wait_id)


def _with_parts(stored: StoredPrompt | StoredToolResult, parts: tuple[Part, ...]) -> StoredItem:
    if parts != (stored["text"],):
        stored["text"], stored["parts"] = "", list(map(stored_part, parts))
    return stored


def _content(it: StoredPrompt | StoredToolResult) -> str | list[Part]:
    return list(map(part_from, it["parts"])) if "parts" in it else it["text"]


def stored_part(part: Part) -> StoredMessagePart:
    if isinstance(part, Document):
        return StoredDocument(media_type=part.media_type, base64=part.base64, name=part.name, pages=part.pages)
    return part if isinstance(part, str) else StoredImage(media_type=part.media_type, base64=part.base64)


def part_from(stored: StoredMessagePart) -> Part:
    if isinstance(stored, str):
        return stored
    return Document(**cast(StoredDocument, stored)) if "name" in stored else Image(**stored)


def _stored_reply(it: Reply) -> StoredReply:
    stored = StoredReply(
        kind="reply",
        text=it.text,
        calls=[StoredCall(id=call.id, name=call.name, arguments=call.arguments) for call in it.calls],
        stop=it.stop,
        native=it.native,
        origin=it.origin,
        usage=stored_usage(it.usage) if it.usage else None,
        request_digest=it.request_digest,
        request_guess=it.request_guess,
        tier=it.tier,
    )
    if it.searches:
        stored["searches"] = [StoredSearch(query=each.query, urls=each.urls) for each in it.searches]
    if it.citations:
        stored["citations"] = stored_citations(it.citations)
    if it.hidden_tools:
        stored["hidden_tools"] = it.hidden_tools
    return stored


def stored_citations(citations: tuple[Citation, ...]) -> list[StoredCitation]:
    return [StoredCitation(url=each.url, title=each.title, cited_text=each.cited_text) for each in citations]


def _reply(it: StoredReply) -> Reply:
    return Reply(
        it["text"],
        tuple([ToolCall(**call) for call in it["calls"]]),
        it["stop"],
        it["native"],
        it["origin"],
        Usage(**it["usage"]) if it["usage"] else None,
        it["request_digest"],
        it["request_guess"],
        it.get("tier", "operator"),
        tuple(Search(**each) for each in it["searches"]) if "searches" in it else (),
        tuple(Citation(**each) for each in it["citations"]) if "citations" in it else (),
        tuple(it.get("hidden_tools", ())),
    )


def _stored_section(it: Section) -> StoredSection:
    passages = [StoredPassage(origin=each.origin, text=each.text, tier=each.tier) for each in it.passages]
    return StoredSection(
        source=it.source, heading=it.heading, passages=passages, left_out=it.left_out, held_bytes=it.held_bytes
    )


def _section(it: StoredSection) -> Section:
    passages = tuple(Passage(**passage) for passage in it["passages"])
    return Section(it["source"], it["heading"], passages, it["left_out"], it["held_bytes"])
