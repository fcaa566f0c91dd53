"""One process of `orchestrator gateway`: the proxy, with the record's API keys, a health check and metrics."""

import socket
from collections.abc import Sequence

import anyio

from orchestrator.admin.metrics.endpoint import metrics_page
from orchestrator.admin.metrics.page import Metrics
from orchestrator.admin.metrics.tally import Tally
from orchestrator.admin.tokens import Token
from orchestrator.gateway.key_check import KeyCheck
from orchestrator.gateway.proxy import Proxy
from orchestrator.running.engine import Engine
from orchestrator.task_groups import alongside

_SHARE_SECONDS = 0.25


class GatewayService:
    """A gateway for whoever has an API key. `tallies` are those of all its workers, this one's first."""

    def __init__(
        self,
        engine: Engine,
        token: Token,
        tallies: Sequence[Tally] = (),
        *,
        max_output_tokens: int | None = None,
        wait_seconds: float | None = None,
    ) -> None:
        self._engine = engine
        self._keys = KeyCheck(engine.record, engine.adapters.trust, engine.clock.now_ms)
        self._metrics = Metrics(engine, tallies)
        self._proxy = Proxy(
            engine.budget,
            engine.adapters.providers,
            self._keys.authenticate,
            max_output_tokens=max_output_tokens,
            wait_seconds=wait_seconds,
            on_refusal=lambda refusal: self._metrics.counts.refused(refusal.reason),
            pages={"/health": self._health, "/metrics": metrics_page(self._metrics, token)},
        )

    async def serve(self, listener: socket.socket) -> None:
        """Serve until the orchestrator drains, and then until the requests in flight have been answered."""

        async def stop_for_drain() -> None:
            await self._engine.draining.wait()
            self._proxy.stop()
            # At once, so that new clients go elsewhere, and a successor can have the port.
            anyio.notify_closing(listener)
            listener.close()

        async with alongside(stop_for_drain), alongside(self._keys.run), alongside(self._share_counts):
            await self._proxy.serve(listener)

    async def _health(self, _: str) -> tuple[str, bytes]:
        await self._keys.check_record()
        return "application/json", b'{"status":"ok"}'

    async def _share_counts(self) -> None:
        """Keep the shared counts fresh, since another worker may be the one that is asked for the page."""
        while True:
            await anyio.sleep(_SHARE_SECONDS)
            self._metrics.counts.update()
