"""What stands behind one orchestrator's ports."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import anyio

from actors.dispatch.endings import Ending, Failure
from actors.ports import Pricing, Progress, Provider, Request, Route, Trust
from orchestrator.clock import Clock
from orchestrator.record.sql import Database
from orchestrator.settings import ModelSettings


class ProviderPool(Protocol):
    """A maker of providers from models' names."""

    def route(self, model: str, base_url: str | None, settings: ModelSettings) -> Route:
        """Where `connect` would send requests. It needs no key."""

    def connect(self, model: str, base_url: str | None, settings: ModelSettings) -> Provider:
        """Get a model's provider. Every run calls this, so it gives the same object for the same arguments."""

    async def aclose(self) -> None: ...


class Sending(Protocol):
    """What sends one request with its own credential. `quota` names that credential's rate limit, and is no secret."""

    @property
    def quota(self) -> str: ...

    @property
    def secrets(self) -> tuple[str, ...]: ...

    async def count(self, request: Request) -> int | None: ...

    async def send(self, request: Request, progress: Progress) -> Ending: ...


class AuthorisingProvider(Protocol):
    """A provider that needs a credential for each request: the application's `key`, or else a cloud's token."""

    async def sender(self, key: str | None) -> Sending | Failure: ...


@dataclass(frozen=True, slots=True)
class Adapters:
    """What one orchestrator has behind its ports."""

    home: Path
    record: Database
    trust: Trust
    pricing: Pricing
    providers: ProviderPool
    clock: Clock
    read_only: bool = False

    async def aclose(self) -> None:
        with anyio.CancelScope(shield=True):
            try:
                await self.providers.aclose()
            finally:
                await self.record.aclose()
