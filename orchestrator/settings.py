"""Settings that go to the model's provider."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelSettings:
    """None leaves a choice to the provider."""

    temperature: float | None = None
    top_p: float | None = None
    stop: tuple[str, ...] = ()
    reasoning_effort: str | None = None
    thinking_tokens: int | None = None
    tool_choice: Literal["auto", "required", "none"] | None = None
    service_tier: str | None = None
    provider_tools: tuple[Mapping[str, Any], ...] = ()
    cache: bool = True
    keep_alive: bool | None = None
    timeout_seconds: float = 600
