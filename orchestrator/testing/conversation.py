"""Builds a received request from a protocol's pieces, counts its tokens, and checks what every provider checks."""

import base64
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, TypeAlias

import orjson

from orchestrator.testing.cache import Block
from orchestrator.testing.pdfs import count_pages
from orchestrator.testing.prices import IMAGE_TOKENS, PAGE_TOKENS
from orchestrator.testing.quirks import Quirks
from orchestrator.testing.received import (
    ReceivedCall,
    ReceivedDocument,
    ReceivedMessage,
    ReceivedRequest,
    ReceivedResult,
    ReceivedSearchTool,
    ReceivedTool,
    Role,
)

Media: TypeAlias = ReceivedDocument | Literal["image"]


class Invalid(Exception):
    """A request that the real provider would refuse."""

    def __init__(self, message: str, *, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.code = code
        self.status = status


@contextmanager
def wrong_shapes_refused() -> Iterator[None]:
    """A block that reads a body. What a wrong one makes it raise becomes `Invalid`."""
    try:
        yield
    except orjson.JSONDecodeError as error:
        raise Invalid(f"The request body is not valid JSON: {error}") from error
    except KeyError as error:
        raise Invalid(f"{error}: Field required") from error
    except (TypeError, AttributeError) as error:
        raise Invalid(f"A field of the request has the wrong type: {error}") from error


def document(name: str | None, encoded: str | None) -> ReceivedDocument:
    """A PDF from its base64. One that the request only points to counts as a page."""
    try:
        # Google's SDK writes the URL-safe alphabet.
        data = base64.b64decode((encoded or "").replace("-", "+").replace("_", "/"), validate=True)
    except ValueError:
        raise Invalid("The document's data is not valid base64.") from None
    return ReceivedDocument(name or "", count_pages(data), data)


class Conversation:
    """A received request while it is being read."""

    def __init__(self, request: ReceivedRequest, quirks: Quirks) -> None:
        self.request = request
        self.quirks = quirks
        self._count = quirks.tokenizer
        self.blocks: list[Block] = []  # stays empty for a protocol with no breakpoints
        self.wants_usage = True
        self.options: dict[str, object] = {}  # settings that the usage repeats
        self.open_searches: dict[str, str] = {}  # queries by id, which a paused reply left with no result
        self._in_blocks = 0

    def add_tool(self, name: str, description: str | None, parameters: dict[str, Any] | None) -> None:
        self.request.tools.append(ReceivedTool(name, description or "", parameters or {}))
        self.request.context_tokens += self._count(name + (description or "") + orjson.dumps(parameters).decode())

    def offer_search(self, max_uses: int | None = None, allowed_domains: Iterable[str] | None = None) -> None:
        if max_uses is not None and not (type(max_uses) is int and max_uses > 0):
            raise Invalid("The limit on searches must be an integer above 0.")
        self.request.web_search = ReceivedSearchTool(max_uses, tuple(allowed_domains or ()))

    def take_schema(self, schema: dict[str, Any]) -> bool:
        """Returns whether the server holds the model to it."""
        if self.quirks.output_schema == "refused":
            raise Invalid("This response_format type is unavailable now: json_schema is not supported.")
        if self.quirks.output_schema == "ignored":
            return False
        self.request.output_schema = schema
        self.request.context_tokens += self._count(orjson.dumps(schema).decode())
        return True

    def add_system(self, text: str) -> None:
        self.request.system = _joined(self.request.system, text)
        self.request.context_tokens += self._count(text)

    def add_text(self, role: Role, text: str, *, new_message: bool = False) -> None:
        message = self._message(role, new_message)
        message.text = _joined(message.text, text)
        self.request.context_tokens += self._count(text)

    def add_reasoning(self, text: str) -> None:
        self._message("assistant")
        self.request.context_tokens += self._count(text)

    def add_media(self, role: Role, media: Media, *, new_message: bool = False) -> None:
        message = self._message(role, new_message)
        if media == "image":
            message.images += 1
            self.request.context_tokens += IMAGE_TOKENS
        else:
            message.documents += (media,)
            self.request.context_tokens += media.pages * PAGE_TOKENS

    def add_call(self, call_id: str, name: str, arguments_json: str) -> None:
        self._message("assistant").calls += (ReceivedCall(call_id, name, arguments_json),)
        self.request.context_tokens += self._count(name + arguments_json)

    def add_result(self, call_id: str, text: str, *, is_error: bool = False, media: Sequence[Media] = ()) -> None:
        documents = tuple(one for one in media if one != "image")
        result = ReceivedResult(call_id, text, is_error, images=media.count("image"), documents=documents)
        self._message("tool").results += (result,)
        self.request.context_tokens += self._count(text)
        for one in media:
            self.add_media("tool", one)

    def assume_stored_calls(self) -> None:
        """Add the calls that a request's opening results answer, as if the provider had stored them."""
        if (messages := self.request.messages) and messages[0].results:
            calls = tuple(ReceivedCall(result.call_id, "", "{}") for result in messages[0].results)
            messages.insert(0, ReceivedMessage("assistant", calls=calls))

    def finish(self, *, unanswered: str, unexpected: str) -> None:
        """Sum the conversation up and pair calls with results. The two messages take a call's id at `{}`."""
        request = self.request
        prompts = [message.text for message in request.messages if message.role == "user" and message.text]
        if prompts:
            # A long run repeats its prompt in every request; one copy serves them all.
            request.first_prompt, request.prompt = sys.intern(prompts[0]), sys.intern(prompts[-1])
        request.turn = sum(message.role == "assistant" for message in request.messages)
        if not request.messages:
            raise Invalid("At least one message is required.")
        if len(set(request.tool_names)) < len(request.tools):
            raise Invalid("Tool names must be unique.")
        calls: Sequence[ReceivedCall] = ()
        for message in [*request.messages, ReceivedMessage("user")]:
            waiting = {call.id: call.name for call in calls}
            for result in message.results:
                if result.call_id not in waiting:
                    raise Invalid(unexpected.format(result.call_id))
                result.name = waiting.pop(result.call_id)
            if waiting:
                raise Invalid(unanswered.format(", ".join(waiting)))
            calls = message.calls
        if self.quirks.alternating_roles:
            self._check_alternation()

    def add_block(self, identity: object, ttl: str | None, *, continues_run: bool = False) -> None:
        """End a block of the cache, which holds all that was counted since the last one."""
        self.blocks.append(Block(identity, self.request.context_tokens - self._in_blocks, ttl, continues_run))
        self._in_blocks = self.request.context_tokens

    def _check_alternation(self) -> None:
        """Refuse roles that don't alternate, with a 500 as Mistral's templates do on llama.cpp. Calls and results are
        skipped."""
        roles = [message.role for message in self.request.messages if message.role != "tool" and not message.calls]
        if any((role == "user") != (index % 2 == 0) for index, role in enumerate(roles)):
            raise Invalid("Jinja Exception: conversation roles must alternate user and assistant roles.", status=500)

    def _message(self, role: Role, new_message: bool = False) -> ReceivedMessage:
        messages = self.request.messages
        if not messages or messages[-1].role != role or (new_message and role == "user"):
            messages.append(ReceivedMessage(role))
        return messages[-1]


def _joined(earlier: str, later: str) -> str:
    return f"{earlier}\n\n{later}" if earlier and later else earlier or later
