"""`/metrics`, which only the operator's token opens. No caller does, since it shows every tenant's allowance."""

from starlette.requests import Request
from starlette.responses import Response

from actors.errors import UsageError
from orchestrator.admin.metrics.page import CONTENT_TYPE, NEEDS_TOKEN, Metrics, check_installed
from orchestrator.admin.tokens import Token
from orchestrator.running.engine import Engine
from orchestrator.server.refusals import Refusal
from orchestrator.server.tokens import bearer_of


class MetricsEndpoint:
    """A service's metrics. With no token it has none, and counts nothing."""

    def __init__(self, token: str | None) -> None:
        self._token = None if token is None else Token(token, "metrics_token")
        self._metrics: Metrics | None = None

    def start(self, engine: Engine) -> None:
        if self._token:
            self._metrics = Metrics(engine)

    def refused(self, refusal: Refusal) -> None:
        if self._metrics:
            self._metrics.counts.refused(refusal.problem.code)

    async def respond(self, request: Request) -> Response:
        if not (self._token and self._metrics):
            raise Refusal(404, "not_found", "This service has no metrics. Its operator can give it a metrics_token.")
        if not self._token.matches(bearer_of(request)):
            raise Refusal(401, "unauthenticated", NEEDS_TOKEN, {"WWW-Authenticate": "Bearer"})
        try:
            check_installed()
        except UsageError as error:
            raise Refusal(501, "not_installed", str(error)) from None
        return Response(await self._metrics.page(), media_type=CONTENT_TYPE)
