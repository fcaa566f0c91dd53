"""OpenTelemetry spans by the GenAI conventions. Imported only by an orchestrator that was given a tracer provider.

A span holds names, ids, counts and amounts: never a message, a tool's arguments or result, or an exception's text.
Its parent is the calling task's current span, which tasks inherit on asyncio and trio alike.
"""

import time
from collections.abc import Awaitable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import anyio
from opentelemetry import context
from opentelemetry.trace import INVALID_SPAN, Span, SpanKind, StatusCode, TracerProvider, set_span_in_context

from actors.budget.admission import Quote
from actors.budget.messages import Ended
from actors.cost import Cost, KnownCost, UnknownCost
from actors.dispatch.endings import Lost, Metered, Rejected
from actors.errors import UsageError
from actors.messages import ToolCall
from actors.money import parse_usd
from orchestrator import log
from orchestrator.agent import Agent, label
from orchestrator.record.sessions import SessionRow
from orchestrator.result import Result
from orchestrator.running.tool_calls import ApprovalsPending
from orchestrator.running.tracing import Sent
from orchestrator.settings import ModelSettings
from orchestrator.tools.tool import Tool, ToolOutput

Attributes = dict[str, Any]

_PROVIDER_NAMES = {"openai-chat": "openai", "gemini": "gcp.gemini", "mistral": "mistral_ai"}
_FINISH_REASONS = {"end": "stop", "refusal": "content_filter"}


class SpanMaker:
    """The `Tracer` that writes to an OpenTelemetry tracer provider."""

    def __init__(self, provider: TracerProvider) -> None:
        if not callable(getattr(provider, "get_tracer", None)):
            raise UsageError(f"tracer_provider takes an OpenTelemetry TracerProvider. Got {type(provider).__name__}.")
        self._tracer = provider.get_tracer("orchestrator")

    async def agent(self, agent: Agent[Any, Any], row: SessionRow, work: Awaitable[Result[Any]]) -> Result[Any]:
        provider, _, model = agent.model.partition(":")
        name = label(agent) if agent.name else None
        attributes = {
            "gen_ai.provider.name": _provider_name(provider),
            "gen_ai.request.model": model.strip(),
            "gen_ai.agent.name": name,
            "gen_ai.conversation.id": row.id,
            "orchestrator.session.parent_id": row.parent,
        }
        with self._current("invoke_agent", name, attributes) as learned:
            result = await work
            learned |= {"orchestrator.outcome": result.outcome, "orchestrator.reason": result.reason}
            learned |= _cost("orchestrator.session.cost", _cost_of_session(result))
            if result.outcome in ("failed", "budget_exhausted", "cost_unknown"):
                learned["error.type"] = result.reason or result.outcome
            return result

    async def fan_out(self, session_id: str, size: int, work: Awaitable[list[Result[Any]]]) -> list[Result[Any]]:
        attributes = {
            "gen_ai.workflow.name": "fan_out",
            "gen_ai.conversation.id": session_id,
            "orchestrator.fan_out.size": size,
        }
        with self._current("invoke_workflow", "fan_out", attributes):
            return await work

    async def tool(
        self, session_id: str, call: ToolCall, tool: Tool[Any] | None, work: Awaitable[ToolOutput]
    ) -> ToolOutput:
        name = call.name if tool else "unknown"  # A name that the model made up is the model's text.
        attributes = {
            "gen_ai.tool.name": name,
            "gen_ai.tool.call.id": call.id,
            "gen_ai.tool.type": "function",
            "gen_ai.conversation.id": session_id,
        }
        with self._current("execute_tool", name, attributes) as learned:
            output = await work
            if output.is_error:
                learned["error.type"] = "ToolError"
            return output

    def chat(self, session_id: str, quote: Quote, settings: ModelSettings, sent: Sent, ended: Ended | None) -> None:
        """Made afterwards, so it times the request alone. With no `ended`, the caller left before the reply came."""
        route = quote.route
        server = urlsplit(route.endpoint)
        attributes = {
            "gen_ai.provider.name": _provider_name(route.provider),
            "gen_ai.request.model": route.model,
            "gen_ai.request.max_tokens": sent.permit.max_output_tokens,
            "gen_ai.request.temperature": None if settings.temperature is None else float(settings.temperature),
            "gen_ai.request.top_p": None if settings.top_p is None else float(settings.top_p),
            "gen_ai.request.stream": True,
            "gen_ai.conversation.id": session_id,
            "server.address": server.hostname,
            "server.port": server.port or (443 if server.scheme == "https" else 80),
            "orchestrator.request.id": sent.permit.request_id,
            "orchestrator.request.waited_seconds": sent.waited_seconds,
        }
        # A span's times are the system's, whatever clock the orchestrator has.
        at_ns = time.time_ns() - int((time.monotonic() - sent.at_seconds) * 1e9)  # noqa: TID251
        span = self._start("chat", route.model, attributes, SpanKind.CLIENT, at_ns)
        learned = _ending(ended) if ended else {"orchestrator.outcome": "cancelled"}
        _finish(span, learned | _cost("orchestrator.cost", _cost_of_request(quote, sent, ended)))

    @contextmanager
    def _current(self, operation: str, subject: str | None, attributes: Attributes) -> Iterator[Attributes]:
        """What the block adds to the dictionary goes on the span as it ends."""
        span = self._start(operation, subject, attributes, SpanKind.INTERNAL, None)
        learned: Attributes = {}
        token = context.attach(set_span_in_context(span))
        try:
            yield learned
        except ApprovalsPending:
            learned["orchestrator.outcome"] = "awaiting_approval"
            raise
        except anyio.get_cancelled_exc_class():
            learned["orchestrator.outcome"] = "cancelled"
            raise
        except Exception as error:
            learned["error.type"] = type(error).__name__
            raise
        finally:
            context.detach(token)
            _finish(span, learned)

    def _start(
        self, operation: str, subject: str | None, attributes: Attributes, kind: SpanKind, at_ns: int | None
    ) -> Span:
        name = f"{operation} {subject}" if subject else operation
        given = _given({"gen_ai.operation.name": operation} | attributes)
        with _harmless():
            return self._tracer.start_span(name, kind=kind, attributes=given, start_time=at_ns)
        return INVALID_SPAN


def _finish(span: Span, learned: Attributes) -> None:
    with _harmless():
        span.set_attributes(_given(learned))
        if learned.get("error.type"):
            span.set_status(StatusCode.ERROR)
        span.end()


@contextmanager
def _harmless() -> Iterator[None]:
    """The application's samplers and processors run in our task, and must not end a run that is being paid for."""
    try:
        yield
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        log.warn("tracing_failed", error=type(error).__name__)


def _ending(ended: Ended) -> Attributes:
    ending = ended.ending
    attributes: Attributes = {"error.type": ending.failure and ending.failure.kind}
    if isinstance(ending, Rejected):
        attributes["http.response.status_code"] = ending.status
    if isinstance(ending, Metered | Lost) and (reply := ending.reply):
        reason = "tool_call" if reply.calls else _FINISH_REASONS.get(reply.stop, reply.stop)
        attributes["gen_ai.response.finish_reasons"] = (reason,)
    if isinstance(ending, Metered):
        attributes |= {
            "gen_ai.response.model": ending.served_model or None,
            "gen_ai.usage.input_tokens": ending.usage.all_input_tokens,  # By the conventions, cached tokens included.
            "gen_ai.usage.cache_read.input_tokens": ending.usage.cache_read_tokens,
            "gen_ai.usage.cache_write.input_tokens": ending.usage.cache_write_tokens,
            "gen_ai.usage.output_tokens": ending.usage.output_tokens,
            "gen_ai.usage.reasoning.output_tokens": ending.usage.reasoning_tokens or None,
        }
    return attributes


def _cost_of_request(quote: Quote, sent: Sent, ended: Ended | None) -> Cost:
    if ended and ended.microusd is not None:
        return KnownCost(ended.microusd)
    if quote.terms is None:
        return UnknownCost("no_verified_rate_card")
    if ended and isinstance(ended.ending, Metered):
        return UnknownCost("unpriced_usage")
    return UnknownCost("billing_evidence_missing" if ended else "usage_pending", 0, sent.permit.bound_microusd)


def _cost_of_session(result: Result[Any]) -> Cost:
    known, bound = parse_usd(result.known_usd), result.upper_bound_usd
    if result.cost_reason is None:
        return KnownCost(known)
    return UnknownCost(result.cost_reason, known, None if bound is None else parse_usd(bound))


def _cost(prefix: str, cost: Cost) -> Attributes:
    """An unknown cost has no `microusd`, so no sum takes it for an amount."""
    if isinstance(cost, KnownCost):
        return {f"{prefix}.status": "known", f"{prefix}.microusd": cost.microusd}
    return {
        f"{prefix}.status": "unknown",
        f"{prefix}.reason": cost.reason,
        f"{prefix}.known_microusd": cost.known_microusd or None,
        f"{prefix}.upper_bound_microusd": cost.upper_bound_microusd,
    }


def _provider_name(provider: str) -> str:
    name = provider.strip().lower()
    return _PROVIDER_NAMES.get(name, name)


def _given(attributes: Mapping[str, Any]) -> Attributes:
    return {name: value for name, value in attributes.items() if value is not None}
