"""What stands behind one orchestrator's ports, and the defaults that depend on the machine."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import anyio

from actors.errors import UsageError
from actors.ports import Pricing, Provider, Route, Trust
from orchestrator.record.sql import Database
from orchestrator.settings import ModelSettings

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider

    from orchestrator.telemetry import Tracer


class ProviderPool(Protocol):
    def route(self, model: str, base_url: str | None, settings: ModelSettings) -> Route:
        """Where `connect` would send requests. It needs no key."""

    def connect(self, model: str, base_url: str | None, settings: ModelSettings) -> Provider:
        """Called on every run, so it gives the same object for the same arguments."""

    async def aclose(self) -> None: ...


@dataclass(frozen=True, slots=True)
class Adapters:
    home: Path
    record: Database
    trust: Trust
    pricing: Pricing
    providers: ProviderPool
    tracer: "Tracer | None" = None

    async def aclose(self) -> None:
        with anyio.CancelScope(shield=True):
            try:
                await self.providers.aclose()
            finally:
                await self.record.aclose()


def make_tracer(provider: "TracerProvider") -> "Tracer":
    try:
        from orchestrator.telemetry import Tracer
    except ImportError:
        raise UsageError('Tracing needs the telemetry extra. In a clone, run: pip install ".[telemetry]"') from None
    return Tracer(provider)
