"""Settings that go to the model's provider."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, NoReturn

import orjson

from actors.errors import UsageError
from actors.messages import clean_text
from orchestrator.web_search import WebSearch

_WORD = re.compile(r"[a-z][a-z0-9_-]{0,63}")


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelSettings:
    """The options that go to a model's provider with each request. None leaves a choice to the provider.

    `timeout_seconds` limits a whole request, and `silence_seconds` each wait for its next bytes. With neither, a
    request may last for any time, but not be silent for 600 seconds. A run fills in the last two: `web_search` from
    its agent's tools, and `output_schema`, as JSON text, from its `output`. `reasoning_summary` asks for the reasoning
    of a model that shows none unasked. With `native_output=False`, only the prompt asks for an output's type.
    """

    temperature: float | None = None
    top_p: float | None = None
    stop: tuple[str, ...] = ()
    reasoning_effort: str | None = None
    thinking_tokens: int | None = None
    reasoning_summary: bool = False
    tool_choice: Literal["auto", "required", "none"] | None = None
    service_tier: str | None = None
    provider_tools: tuple[Mapping[str, Any], ...] = ()
    cache: bool = True
    native_output: bool = True
    keep_alive: bool | None = None
    timeout_seconds: float | None = None
    silence_seconds: float | None = None
    web_search: WebSearch | None = None
    output_schema: str | None = None

    def __post_init__(self) -> None:
        for name, most in (("temperature", 2), ("top_p", 1)):
            if (value := getattr(self, name)) is not None and not (_is_number(value) and 0 <= value <= most):
                self._refuse(name, f"a number from 0 to {most}")
        for name in ("timeout_seconds", "silence_seconds"):
            if (value := getattr(self, name)) is not None and not (_is_number(value) and 0 < value < math.inf):
                self._refuse(name, "a finite number above 0")
        if (tokens := self.thinking_tokens) is not None and not (type(tokens) is int and 0 <= tokens < 2**31):
            self._refuse("thinking_tokens", "a whole number of tokens, or 0 for no thinking")
        if self.tool_choice not in (None, "auto", "required", "none"):
            self._refuse("tool_choice", "'auto', 'required' or 'none'")
        for name in ("cache", "native_output", "reasoning_summary"):
            if not isinstance(getattr(self, name), bool):
                self._refuse(name, "True or False")
        if not isinstance(self.keep_alive, bool | None):
            self._refuse("keep_alive", "True, False or None")
        if not isinstance(self.web_search, WebSearch | None):
            self._refuse("web_search", "a WebSearch or None")
        self._read_word("reasoning_effort", "high")
        self._read_word("service_tier", "flex")
        self._read_stop()
        self._read_provider_tools()

    def changed_by(self, other: "ModelSettings") -> "ModelSettings":
        """A copy of these settings, overridden by each one that `other` changes from its default."""
        given = {each.name: value for each in fields(other) if (value := getattr(other, each.name)) != each.default}
        return replace(self, **given)

    def _read_word(self, name: str, example: str) -> None:
        if (value := getattr(self, name)) is None:
            return
        if not (isinstance(value, str) and _WORD.fullmatch(word := value.strip().lower())):
            self._refuse(name, f"one of the provider's own words, such as {example!r}")
        object.__setattr__(self, name, word)

    def _read_stop(self) -> None:
        given: object = self.stop
        stop = (given,) if isinstance(given, str) else given
        if not (isinstance(stop, tuple | list) and all(isinstance(text, str) and text for text in stop)):
            self._refuse("stop", "a list of strings, none of them empty")
        object.__setattr__(self, "stop", tuple(map(clean_text, stop)))

    def _read_provider_tools(self) -> None:
        wanted = "a list of JSON objects in the provider's own format"
        tools: object = self.provider_tools
        if not (isinstance(tools, tuple | list) and all(isinstance(tool, Mapping) for tool in tools)):
            self._refuse("provider_tools", wanted)
        try:
            copied = orjson.loads(orjson.dumps([dict(tool) for tool in tools]))
        except TypeError:
            self._refuse("provider_tools", wanted)
        object.__setattr__(self, "provider_tools", tuple(copied))

    def _refuse(self, name: str, wanted: str) -> NoReturn:
        # A provider's tool may carry a token for a remote server.
        given = "" if name == "provider_tools" else f", not {getattr(self, name)!r:.80}"
        raise UsageError(f"{name} must be {wanted}{given}.") from None


def _is_number(value: object) -> bool:
    return type(value) in (int, float)
