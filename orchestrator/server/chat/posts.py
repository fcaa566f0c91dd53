"""What `useChat` posts. It sends the whole chat each time, and only the last message is taken from that."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field
from pydantic_core import from_json
from starlette.requests import Request

from actors.errors import UsageError
from actors.messages import Part, text_of
from orchestrator.serialise import to_json
from orchestrator.server.bodies import (
    Body,
    Decision,
    Key,
    MaxUsd,
    NewSession,
    TagValues,
    base64_characters,
    parse_body,
    receive_json,
)
from orchestrator.server.policy import Limits
from orchestrator.server.refusals import Refusal, invalid
from orchestrator.tools.media import from_base64, read_file, within_limits

# How many times the limits of one message a whole chat may take.
_CHAT_FACTOR = 10
_INLINE_URL = re.compile(rb'"url"\s*:\s*"data:[^"]*')
_INLINE_START = re.compile(r"data:[^,]{0,255};base64,", re.IGNORECASE)


class _Open(Body):
    """An object of the AI SDK's, whose other fields are passed over."""

    model_config = ConfigDict(extra="ignore")


class PostedApproval(_Open):
    """A tool call's approval. `reason` is the note that the model is told."""

    id: Key
    approved: bool | None = None
    reason: str | None = None


class PostedPart(_Open):
    """A part of a message: text, a file in a `data:` URL, or a tool call."""

    type: str
    text: str = ""
    url: str = ""
    filename: str | None = None
    call_id: str | None = Field(None, alias="toolCallId")
    state: str = ""
    input: Any = None
    approval: PostedApproval | None = None


class PostedMessage(_Open):
    """A `UIMessage` of the AI SDK."""

    id: Key
    role: Literal["user", "assistant", "system"]
    parts: list[PostedPart]
    metadata: Any = None

    @property
    def text(self) -> str:
        return text_of(part.text for part in self.parts if part.type == "text" and part.text.strip())

    def file_characters(self) -> int:
        """The length of all the base64 in the message."""
        return sum(len(part.url) - part.url.find(",") - 1 for part in self.parts if part.type == "file")

    def prompt(self) -> list[Part]:
        """The message as a prompt's parts. This decodes its files, so call it in a thread if there are any."""
        try:
            parts = within_limits(_content(part) for part in self.parts if part.type == "file" or part.text.strip())
        except UsageError as error:
            raise invalid(f"messages: {error}") from None
        if not parts:
            raise invalid("messages: The last message is empty. Give it text, an image or a PDF.")
        return list(parts)

    def decisions(self) -> dict[str, Decision]:
        """The decisions in this message, by approval id."""
        answered = (part.approval for part in self.parts if part.approval and part.approval.approved is not None)
        return {
            each.id: parse_body(bytearray(to_json({"approve": each.approved, "note": each.reason or ""})), Decision)
            for each in answered
        }


class ChatPost(Body):
    """A request for a chat's next answer. `agent`, `max_usd` and `tags` are for the session of a new chat."""

    id: Annotated[Key, Field(description="The chat's id, which you choose. It can have no slash.")]
    messages: list[PostedMessage] = Field(min_length=1, description="Of all but the last, only the ids are read.")
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: Key | None = Field(None, alias="messageId", description="The message to edit, regenerate or continue.")
    agent: str | None = Field(None, description="It may be left out if only one agent is on offer.")
    max_usd: MaxUsd = None
    tags: TagValues = None


@dataclass(frozen=True, slots=True)
class Post:
    """What is taken from a `ChatPost`. `chat` has its fields for a new chat's session."""

    id: str
    message_ids: list[str]
    last: PostedMessage
    regenerates: bool
    message_id: str | None
    chat: NewSession
    digest: str


async def read_post(request: Request, limits: Limits, take: Callable[[int], None]) -> Post:
    """Read a chat's request. The last message has the limits of any prompt; earlier ones only have to fit in memory."""
    most_text, most_files = _CHAT_FACTOR * limits.body_bytes, _CHAT_FACTOR * limits.file_bytes
    too_long = Refusal(
        413,
        "body_too_large",
        f"A chat's request can have {most_text:,} bytes, and files of {most_files:,} bytes. Send only its last "
        "messages, with the transport's prepareSendMessagesRequest, or start a new chat.",
    )
    data = await receive_json(request, most_text + base64_characters(most_files), too_long, limits, take)
    if len(data) > limits.body_bytes:
        rest = _INLINE_URL.sub(b"", data)
        # Parsing costs by the value, and a chat may have no more of those than any other body.
        if len(rest) > most_text or sum(map(rest.count, b",[{")) > limits.body_bytes // 2:
            raise too_long
    post = _parse(data)
    if "/" in post.id or post.id in (".", ".."):
        raise invalid("id: A chat's id goes in a URL's path, so it can't have a slash, or be only dots.")
    if post.last.role == "system":
        raise invalid("messages: The last message must be the user's. The agent's instructions are the server's.")
    if post.last.role == "user" and (
        len(post.last.text.encode()) > limits.body_bytes
        or post.last.file_characters() > base64_characters(limits.file_bytes)
    ):
        most = f"{limits.body_bytes:,} bytes of text, and files of {limits.file_bytes:,} bytes in all"
        raise Refusal(413, "body_too_large", f"A message can have at most {most}.")
    return post


def _parse(data: bytearray) -> Post:
    body, ids = _last_and_ids(data) or (parse_body(data, ChatPost), None)
    last, regenerates = body.messages[-1], body.trigger == "regenerate-message"
    # It is the same when the request is sent again, even by `sendMessage()`, which adds a `messageId`.
    asked = to_json((body.trigger, body.message_id if regenerates else None)) + last.model_dump_json().encode()
    chat = NewSession(agent=body.agent, max_usd=body.max_usd, tags=body.tags, key=None, history=None)
    ids = ids or [message.id for message in body.messages]
    return Post(body.id, ids, last, regenerates, body.message_id, chat, sha256(asked).hexdigest())


def _last_and_ids(data: bytearray) -> tuple[ChatPost, list[str]] | None:
    """The post with only its last message, and the ids of all. None if it has a fault, which `parse_body` can name.

    Checking every message of a long chat would take longer than all the rest of its turn.
    """
    with suppress(ValueError, TypeError, LookupError):
        fields = from_json(data, cache_strings="keys")
        ids = [message["id"] for message in fields["messages"]]
        if {*map(type, ids)} == {str}:
            return ChatPost.model_validate(fields | {"messages": fields["messages"][-1:]}), ids
    return None


def _content(part: PostedPart) -> Part:
    if part.type == "text":
        return part.text
    if part.type != "file":
        raise UsageError("A user's message can have only text and files.")
    if not (start := _INLINE_START.match(part.url)):
        raise UsageError("Give a file inline, as a data: URL in base64. No path or address is taken.")
    return read_file(from_base64(part.url[start.end() :]), name=part.filename or "document.pdf")
