"""`/metrics` as a page of the gateway's own HTTP server."""

from actors.errors import UsageError
from orchestrator.admin.metrics.page import CONTENT_TYPE, NEEDS_TOKEN, Metrics, check_installed
from orchestrator.admin.tokens import Token
from orchestrator.gateway.proxy import Page, Payer, Proxy
from orchestrator.gateway.refusal import Refusal
from orchestrator.running.engine import Engine


def metrics_page(metrics: Metrics, token: Token) -> Page:
    async def page(given: str) -> tuple[str, bytes]:
        if not token.matches(given):
            raise Refusal(401, "unauthenticated", NEEDS_TOKEN)
        try:
            check_installed()
        except UsageError as error:
            raise Refusal(501, "not_installed", str(error)) from None
        return CONTENT_TYPE, await metrics.page()

    return page


def metrics_server(engine: Engine, token: Token) -> Proxy:
    """Make a server for /metrics alone, for a process that serves nothing else. It counts from now."""

    async def nobody(_: str) -> Payer:
        raise Refusal(404, "unknown_path", "This port serves only /metrics.")

    pages = {"/metrics": metrics_page(Metrics(engine), token)}
    return Proxy(engine.budget, engine.adapters.providers, nobody, pages=pages)
