"""Agents over HTTP: an ASGI app that stands alone or is mounted in another."""

from importlib.util import find_spec

from actors.errors import UsageError

if not (find_spec("starlette") and find_spec("uvicorn")):
    raise UsageError('The server needs its extra. In a clone of the project, run: pip install ".[server]"')

from orchestrator.server.policy import Caller, Limits, Offer
from orchestrator.server.service import Service
from orchestrator.server.tokens import bearer_tokens

__all__ = ["Caller", "Limits", "Offer", "Service", "bearer_tokens"]
