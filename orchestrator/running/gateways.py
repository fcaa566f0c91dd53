"""A gateway that a program opens for a while, with an account and a throwaway key of its own."""

import os
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from hmac import compare_digest
from typing import TYPE_CHECKING, Self

import anyio

from actors.budget.accounts import Statement
from actors.cost import Cost
from actors.errors import RecordError, ShuttingDown, UsageError
from actors.money import Dollars, optional_usd
from orchestrator.forking import keep_from_forks
from orchestrator.gateway.payer import Payer
from orchestrator.gateway.refusal import Refusal
from orchestrator.record.sessions import SessionRow
from orchestrator.redaction import new_gateway_key
from orchestrator.result import Ceiling, Outcome, Result, Stopped, make_result
from orchestrator.running import opening
from orchestrator.running.engine import Engine
from orchestrator.running.runs import Activity
from orchestrator.tags import check_tags
from orchestrator.task_groups import alongside

if TYPE_CHECKING:
    from orchestrator.gateway.proxy import Proxy

OnRefusal = Callable[[Refusal], object]


class Gateway:
    """A server on loopback, through which any client of a provider spends under a ceiling. Use it with `async with`.

    `id` is that of its session, which has an account and no transcript. Leaving the block waits for what is in flight.
    """

    id: str
    url: str
    title = ""  # What the list of sessions shows, if it is set before the gateway opens.
    _payer: Payer
    _proxy: "Proxy"

    def __init__(
        self,
        engine: Engine,
        *,
        tree: str | None,
        account: str | None,
        parent: str | None,
        max_usd: Dollars | None,
        tags: Mapping[str, str] | None,
        max_output_tokens: int | None,
        wait_seconds: float | None,
        on_refusal: OnRefusal | None,
        sessions_above: tuple[str, ...] = (),
    ) -> None:
        from orchestrator.gateway.proxy import Proxy  # With the parsers, which most programs never need.

        self.api_key = new_gateway_key()
        self._engine = engine
        self._place = (tree, account, parent)
        self._max_microusd = optional_usd(max_usd)
        self._tags = check_tags(tags)
        self._activity = Activity(sessions_above, in_request=True)  # So a drain lets its replies end.
        self._was_entered = False
        self._closed = anyio.Event()
        self._proxy = Proxy(
            engine.budget,
            engine.adapters.providers,
            self._authenticate,
            max_output_tokens=max_output_tokens,
            wait_seconds=wait_seconds,
            on_refusal=on_refusal,
        )

    async def __aenter__(self) -> Self:
        if self._was_entered:
            raise UsageError("A gateway opens once. Call `gateway()` again.")
        self._was_entered, engine, (tree, account, parent) = True, self._engine, self._place
        try:
            listener = socket.create_server(("127.0.0.1", 0), backlog=2048)
        except OSError as error:
            raise UsageError(f"The gateway can't listen on 127.0.0.1: {error.strerror}.") from None
        keep_from_forks(listener)
        try:
            row = await opening.open_gateway(
                engine,
                tree=tree,
                account=account,
                parent=parent,
                max_microusd=self._max_microusd,
                tags=self._tags,
                title=self.title,
            )
            self.id, self._payer = row.id, Payer(row.tree, row.id, fixed_tags=dict(self._tags))
            engine.tasks().start_soon(self._serve, listener, row)
        except BaseException:
            listener.close()
            raise
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        return self

    async def __aexit__(self, error_type: object, *_: object) -> None:
        """Stop the gateway, with no wait after an error or a cancellation. Under a ceiling, replies are still
        metered."""
        self._proxy.stop()
        try:
            if error_type is None:
                await self._closed.wait()
        finally:
            self._activity.scope.cancel()

    @property
    def requests(self) -> int:
        """How many have been passed on and have ended, leaving out the free ones."""
        return self._proxy.requests

    def base_url(self, provider: str) -> str:
        """What the usual client of a provider, such as "openai", takes as its base URL."""
        self._check_opened()
        from orchestrator.gateway import environment

        return environment.base_url(self.url, provider)

    def environment(self) -> dict[str, str]:
        """This process's environment, for a child: each SDK's variables lead here, and the real keys are left out."""
        self._check_opened()
        from orchestrator.gateway import environment

        return environment.environment_for(self.url, self.api_key, os.environ, self._proxy.upstreams.reaches)

    async def cost(self) -> Cost:
        return (await self._statement()).cost

    async def ceilings(self) -> list[Ceiling]:
        """Every ceiling over the gateway, its own first."""
        return [Ceiling.of(state) for state in (await self._statement()).ceilings]

    async def result(self) -> Result[None]:
        """The cost and usage so far. The outcome is `completed` unless a ceiling has refused a request, cut one or
        closed."""
        statement = await self._statement()
        return make_result(self.id, "", None, self._stopped(), statement, "untrusted")

    async def _statement(self) -> Statement:
        self._check_opened()
        return await self._engine.budget.statement(self._payer.tree, self.id)

    def _stopped(self) -> Stopped:
        if (stop := self._payer.stop) is None:
            return Stopped("completed", None, None)
        outcome: Outcome = "budget_exhausted" if stop.reason == "max_usd" else "cost_unknown"
        return Stopped(outcome, stop.reason, stop.message, stop.ceiling)

    def _check_opened(self) -> None:
        if not hasattr(self, "url"):
            raise UsageError("This gateway is not open. Use `async with orch.gateway(...) as gateway:`.")

    async def _authenticate(self, key: str) -> Payer:
        if compare_digest(key.encode(), self.api_key.encode()):
            return self._payer
        raise Refusal(
            401,
            "bad_api_key",
            "The request doesn't carry this gateway's key. The program must use what it is given in the provider's "
            "usual variable, such as OPENAI_API_KEY (in Python, gateway.api_key). If it loads its own from a file, "
            "such as .env, export that key before the gateway starts, and don't let the file override it.",
        )

    async def _serve(self, listener: socket.socket, row: SessionRow) -> None:
        engine = self._engine

        async def stop_for_drain() -> None:
            await engine.draining.wait()
            self._proxy.stop()

        with engine.runs.tracking(self._activity):
            try:
                with self._activity.scope:
                    async with alongside(stop_for_drain):
                        await self._proxy.serve(listener)
            finally:
                stopped = self._stopped()
                with anyio.CancelScope(shield=True), suppress(RecordError, ShuttingDown):
                    await opening.close_gateway(engine, row, stopped.outcome, stopped.reason)
                self._closed.set()
