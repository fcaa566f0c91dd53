"""Builds a received request from a protocol's pieces, counts its tokens, and checks what every provider checks."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import orjson

from orchestrator.testing.cache import Block
from orchestrator.testing.prices import IMAGE_TOKENS
from orchestrator.testing.quirks import Quirks
from orchestrator.testing.received import (
    ReceivedCall,
    ReceivedMessage,
    ReceivedRequest,
    ReceivedResult,
    ReceivedTool,
    Role,
)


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


class Conversation:
    """A received request while it is being read."""

    def __init__(self, request: ReceivedRequest, quirks: Quirks) -> None:
        self.request = request
        self.quirks = quirks
        self._count = quirks.tokenizer
        self.blocks: list[Block] = []  # stays empty for a protocol with no breakpoints
        self.wants_usage = True
        self.options: dict[str, object] = {}  # settings that the usage repeats
        self._in_blocks = 0

    def add_tool(self, name: str, description: str | None, parameters: dict[str, Any] | None) -> None:
        self.request.tools.append(ReceivedTool(name, description or "", parameters or {}))
        self.request.context_tokens += self._count(name + (description or "") + orjson.dumps(parameters).decode())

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

    def add_image(self, role: Role, *, new_message: bool = False) -> None:
        self._message(role, new_message).images += 1
        self.request.context_tokens += IMAGE_TOKENS

    def add_call(self, call_id: str, name: str, arguments_json: str) -> None:
        self._message("assistant").calls += (ReceivedCall(call_id, name, arguments_json),)
        self.request.context_tokens += self._count(name + arguments_json)

    def add_result(self, call_id: str, text: str, *, is_error: bool = False, images: int = 0) -> None:
        message = self._message("tool")
        message.results += (ReceivedResult(call_id, text, is_error),)
        message.images += images
        self.request.context_tokens += self._count(text) + images * IMAGE_TOKENS

    def assume_stored_calls(self) -> None:
        """Results that open a request answer calls that the provider has stored."""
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
        """As Mistral's templates do on llama.cpp, which answers 500. Calls and their results are passed over."""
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
