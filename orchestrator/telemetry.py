"""OpenTelemetry spans by the GenAI conventions. Imported only by an orchestrator that was given a tracer provider.

A span holds names, ids, counts and amounts: never a message, a tool's arguments or result, or an exception's text.
Its parent is the calling task's current span, which tasks inherit on asyncio and trio alike.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any
from urllib.parse import urlsplit

import anyio
from opentelemetry import context
from opentelemetry.trace import Span, SpanKind, StatusCode, TracerProvider, set_span_in_context

from actors.cost import Cost, KnownCost, UnknownCost
from actors.errors import UsageError
from actors.money import parse_usd
from orchestrator.agent import label
from orchestrator.hooks import SentRequest, ToolUse
from orchestrator.result import Result
from orchestrator.running.waiting import CallWaits
from orchestrator.tools.tool import RunContext, ToolContext, ToolError

Attributes = dict[str, Any]

_PROVIDER_NAMES = {"openai-chat": "openai", "gemini": "gcp.gemini", "mistral": "mistral_ai"}
_FINISH_REASONS = {"end": "stop", "refusal": "content_filter"}


# The innermost open span's session, and what the span will be given as it ends.
_learned: ContextVar[tuple[str, Attributes] | None] = ContextVar("learned", default=None)


class SpanMaker:
    """The hook that writes to an OpenTelemetry tracer provider."""

    def __init__(self, provider: TracerProvider) -> None:
        if not callable(getattr(provider, "get_tracer", None)):
            raise UsageError(f"tracer_provider takes an OpenTelemetry TracerProvider. Got {type(provider).__name__}.")
        self._tracer = provider.get_tracer("orchestrator")

    def around_run(self, ctx: RunContext[Any]) -> AbstractContextManager[None]:
        agent = ctx.session.agent
        provider, _, model = agent.model.partition(":")
        name = label(agent) if agent.name else None
        attributes = {
            "gen_ai.provider.name": _provider_name(provider),
            "gen_ai.request.model": model.strip(),
            "gen_ai.agent.name": name,
            "orchestrator.session.parent_id": ctx.session.parent_id,
        }
        return self._current(ctx, "invoke_agent", name, attributes)

    def after_run(self, ctx: RunContext[Any], result: Result[Any]) -> None:
        session_id, learned = _learned.get() or ("", {})
        if session_id != result.session_id:  # The run's own span failed to start.
            return
        learned |= {"orchestrator.outcome": result.outcome, "orchestrator.reason": result.reason}
        learned |= _cost("orchestrator.session.cost", _cost_of_session(result))
        if result.outcome in ("failed", "budget_exhausted", "cost_unknown"):
            learned["error.type"] = result.reason or result.outcome

    def around_fan_out(self, ctx: RunContext[Any], size: int) -> AbstractContextManager[None]:
        attributes = {"gen_ai.workflow.name": "fan_out", "orchestrator.fan_out.size": size}
        return self._current(ctx, "invoke_workflow", "fan_out", attributes)

    def around_tool(self, ctx: ToolContext[Any], call: ToolUse) -> AbstractContextManager[None]:
        name = call.name if call.tool else "unknown"  # A name that the model made up is the model's text.
        attributes = {"gen_ai.tool.name": name, "gen_ai.tool.call.id": ctx.call_id, "gen_ai.tool.type": "function"}
        return self._current(ctx, "execute_tool", name, attributes)

    def after_request(self, ctx: RunContext[Any], request: SentRequest) -> None:
        """Make the request's span. That is done afterwards, so that it times the request alone."""
        route, settings = request.route, request.settings
        server = urlsplit(route.endpoint)
        attributes = {
            "gen_ai.provider.name": _provider_name(route.provider),
            "gen_ai.request.model": route.model,
            "gen_ai.request.max_tokens": request.max_output_tokens,
            "gen_ai.request.temperature": None if settings.temperature is None else float(settings.temperature),
            "gen_ai.request.top_p": None if settings.top_p is None else float(settings.top_p),
            "gen_ai.request.stream": True,
            "server.address": server.hostname,
            "server.port": server.port or (443 if server.scheme == "https" else 80),
            "orchestrator.request.id": request.id,
            "orchestrator.request.waited_seconds": request.waited_seconds,
        }
        # A span's times are the system's, whatever clock the orchestrator has.
        at_ns = time.time_ns() - int(request.seconds * 1e9)  # noqa: TID251
        span = self._start(ctx, "chat", route.model, attributes, SpanKind.CLIENT, at_ns)
        _finish(span, _ending(request) | _cost("orchestrator.cost", request.cost))

    @contextmanager
    def _current(
        self, ctx: RunContext[Any], operation: str, subject: str | None, attributes: Attributes
    ) -> Iterator[None]:
        span = self._start(ctx, operation, subject, attributes, SpanKind.INTERNAL, None)
        learned: Attributes = {}
        learned_token = _learned.set((ctx.session.id, learned))
        token = context.attach(set_span_in_context(span))
        try:
            yield
        except CallWaits as pending:
            learned["orchestrator.outcome"] = pending.outcome
            raise
        except anyio.get_cancelled_exc_class():
            learned["orchestrator.outcome"] = "cancelled"
            raise
        except Exception as error:
            learned["error.type"] = "ToolError" if isinstance(error, ToolError) else type(error).__name__
            raise
        finally:
            context.detach(token)
            _learned.reset(learned_token)
            _finish(span, learned)

    def _start(
        self,
        ctx: RunContext[Any],
        operation: str,
        subject: str | None,
        attributes: Attributes,
        kind: SpanKind,
        at_ns: int | None,
    ) -> Span:
        name = f"{operation} {subject}" if subject else operation
        given = _given({"gen_ai.operation.name": operation, "gen_ai.conversation.id": ctx.session.id} | attributes)
        return self._tracer.start_span(name, kind=kind, attributes=given, start_time=at_ns)


def _finish(span: Span, learned: Attributes) -> None:
    span.set_attributes(_given(learned))
    if learned.get("error.type"):
        span.set_status(StatusCode.ERROR)
    span.end()


def _ending(request: SentRequest) -> Attributes:
    attributes: Attributes = {
        "error.type": request.failure,
        "http.response.status_code": request.status,
        "gen_ai.response.model": request.served_model,
        "orchestrator.outcome": "cancelled" if request.was_left else None,
    }
    if reply := request.reply:
        reason = "tool_call" if reply.calls else _FINISH_REASONS.get(reply.stop, reply.stop)
        attributes["gen_ai.response.finish_reasons"] = (reason,)
    if usage := request.usage:
        attributes |= {
            "gen_ai.usage.input_tokens": usage.all_input_tokens,  # By the conventions, cached tokens included.
            "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens,
            "gen_ai.usage.cache_write.input_tokens": usage.cache_write_tokens,
            "gen_ai.usage.output_tokens": usage.output_tokens,
            "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens or None,
        }
    return attributes


def _cost_of_session(result: Result[Any]) -> Cost:
    known, bound = parse_usd(result.known_usd), result.upper_bound_usd
    if result.cost_reason is None:
        return KnownCost(known)
    return UnknownCost(result.cost_reason, known, None if bound is None else parse_usd(bound))


def _cost(prefix: str, cost: Cost) -> Attributes:
    """A cost as span attributes. An unknown cost has no `microusd`, so no sum takes it for an amount."""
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
