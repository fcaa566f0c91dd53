"""Traces from a command, sent where the standard OTEL_ variables say."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from orchestrator.cli.output import note

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider


@contextmanager
def tracing_from_environment() -> Iterator["TracerProvider | None"]:
    """A tracer provider for the block, or None unless an endpoint is set. Leaving sends the queued spans."""
    provider = _provider() if _is_asked_for() else None
    try:
        yield provider
    finally:
        if provider:
            provider.shutdown()


def _is_asked_for() -> bool:
    exporters = (_variable("OTEL_TRACES_EXPORTER") or "otlp").replace(",", " ").split()
    return bool(_otlp("ENDPOINT")) and "otlp" in exporters and _variable("OTEL_SDK_DISABLED") != "true"


def _provider() -> "TracerProvider | None":
    """Build a tracer provider, or None. The variables are often machine-wide, so an unusable one stops no command."""
    if _otlp("PROTOCOL") not in ("", "http/protobuf"):
        note("warning: No traces are sent. Set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf, with the endpoint for it.")
        return None
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        resource = Resource.create({"service.name": "orchestrator"}).merge(OTELResourceDetector().detect())
        provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    except ImportError:
        note('warning: An OTLP endpoint is set, but no traces are sent. In a clone, run: pip install ".[telemetry]"')
    except (ValueError, RuntimeError) as error:
        note(f"warning: No traces are sent. Check the OTEL_ variables: {error}")
    else:
        return provider
    return None


def _otlp(setting: str) -> str:
    return _variable(f"OTEL_EXPORTER_OTLP_TRACES_{setting}") or _variable(f"OTEL_EXPORTER_OTLP_{setting}")


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip().lower()
