"""The endpoint that lists a caller's waiting calls. None delivers: a client must not give a tool's result."""

from pydantic import Field
from starlette.responses import Response

from orchestrator.server.account import waits_of
from orchestrator.server.bodies import Count
from orchestrator.server.request_context import RequestContext, json_response
from orchestrator.server.views import Waits


class WaitQuery(Count):
    """A choice of the waiting calls to list."""

    due: bool = Field(False, description="Only those that can go on: decided, delivered or out of time.")


async def list_waits(context: RequestContext, query: WaitQuery) -> Response:
    """The tool calls in your sessions and jobs that wait for a decision, a delivery or a time, oldest first."""
    return json_response(Waits(await waits_of(context, None, query.limit, is_due=query.due or None)))
