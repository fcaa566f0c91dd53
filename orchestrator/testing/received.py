"""A request as the simulated provider received it, in the same shape for every protocol."""

from dataclasses import dataclass, field
from typing import Any, Literal

import orjson

from actors.usage import Usage

Role = Literal["user", "assistant", "tool"]


@dataclass(frozen=True, slots=True)
class ReceivedTool:
    """A tool that a request offered."""

    name: str
    description: str
    parameters: dict[str, Any]


@dataclass(frozen=True, slots=True)
class ReceivedSearchTool:
    """The web search that a request offered. `max_uses` is `None` where the request sets no limit."""

    max_uses: int | None = None
    allowed_domains: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class ReceivedDocument:
    """A PDF in a request. `name` is empty where it came with none, and `data` where it was only pointed to."""

    name: str
    pages: int
    data: bytes = field(repr=False)


@dataclass(frozen=True, slots=True)
class ReceivedCall:
    """A tool call in a request's history."""

    id: str
    name: str
    arguments_json: str


@dataclass(slots=True)
class ReceivedResult:
    """A tool's result in a request's history.

    `is_error` is always false in the OpenAI protocols, which have no such flag.
    """

    call_id: str
    text: str
    is_error: bool = False
    name: str = ""
    images: int = 0
    documents: tuple[ReceivedDocument, ...] = ()


@dataclass(slots=True)
class ReceivedMessage:
    """The results of one reply's calls make one message, whose role is `tool`."""

    role: Role
    text: str = ""
    calls: tuple[ReceivedCall, ...] = ()
    results: tuple[ReceivedResult, ...] = ()
    images: int = 0  # those of its results too, and likewise the documents
    documents: tuple[ReceivedDocument, ...] = ()


@dataclass(slots=True)
class ReceivedRequest:
    """One request that the simulated provider received.

    `status`, `error`, `usage` and `microusd` are set once the script has chosen a step.
    """

    id: str
    protocol: str  # anthropic, openai-responses, openai-chat or gemini
    path: str
    headers: dict[str, str] = field(repr=False)  # names in lower case
    body: bytes = field(repr=False)

    model: str = ""
    system: str = field(default="", repr=False)
    messages: list[ReceivedMessage] = field(default_factory=list, repr=False)
    tools: list[ReceivedTool] = field(default_factory=list, repr=False)
    web_search: ReceivedSearchTool | None = None
    output_schema: dict[str, Any] | None = field(default=None, repr=False)
    max_output_tokens: int | None = None
    choices: int = 1  # the replies that it asks for
    streams: bool = False
    embeds: bool = False
    prompt: str = ""  # the last user text
    first_prompt: str = field(default="", repr=False)
    turn: int = 0  # replies so far
    context_tokens: int = 0  # all input as counted from the content, cached or not

    status: int | None = None
    error: str | None = None
    usage: Usage | None = None
    microusd: int = 0

    @property
    def json(self) -> Any:
        return orjson.loads(self.body)

    @property
    def api_key(self) -> str | None:
        """The key or bearer token that it came with, in whichever header."""
        for name in ("x-api-key", "x-goog-api-key", "api-key"):
            if name in self.headers:
                return self.headers[name]
        scheme, _, token = self.headers.get("authorization", "").partition(" ")
        return token if scheme.lower() == "bearer" else None

    @property
    def images(self) -> int:
        return sum(message.images for message in self.messages)

    @property
    def documents(self) -> list[ReceivedDocument]:
        """The documents of the whole conversation, in prompts and in results."""
        return [document for message in self.messages for document in message.documents]

    @property
    def is_for_openrouter(self) -> bool:
        return self.path.startswith("/openrouter/")

    @property
    def tool_names(self) -> list[str]:
        return [tool.name for tool in self.tools]

    @property
    def tool_results(self) -> list[ReceivedResult]:
        """The results that answer the latest reply."""
        for message in reversed(self.messages):
            if message.role != "user":
                return list(message.results)
        return []

    def forget_content(self) -> None:
        """Drop all that grows with the conversation. The two prompts stay, to tell requests apart."""
        self.headers, self.body, self.system, self.messages, self.tools = {}, b"", "", [], []
        self.output_schema = None
