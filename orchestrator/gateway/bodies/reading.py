"""Turns a call and its bytes into a body whose cost can be bounded."""

from orchestrator.gateway.bodies.anthropic import MessagesBody
from orchestrator.gateway.bodies.body import Body
from orchestrator.gateway.bodies.chat import ChatBody
from orchestrator.gateway.bodies.embeddings import GeminiEmbeddingsBody, OpenAIEmbeddingsBody
from orchestrator.gateway.bodies.gemini import GeminiBody
from orchestrator.gateway.bodies.responses import ResponsesBody
from orchestrator.gateway.calls import Call

__all__ = ["Body", "read_body"]

_GENERATING: dict[str, type[Body]] = {
    "anthropic": MessagesBody,
    "openai-responses": ResponsesBody,
    "openai-chat": ChatBody,
    "gemini": GeminiBody,
}


def read_body(call: Call, data: bytes) -> Body:
    """Read the body of a call that generates or embeds. Raises `Refusal`."""
    if call.kind == "embed":
        return (GeminiEmbeddingsBody if call.protocol == "gemini" else OpenAIEmbeddingsBody)(call, data)
    return _GENERATING[call.protocol](call, data)
