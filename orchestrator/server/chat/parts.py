"""Prompts and steps as the parts of the AI SDK's `UIMessage`."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import orjson

from actors.messages import Document, Prompt, ToolCall
from orchestrator.record.waits import Status
from orchestrator.server.chat.conversation import CallProgress, Step
from orchestrator.server.views import TOOL_FAILED

Json = dict[str, Any]


def prompt_parts(prompt: Prompt) -> list[Json]:
    return [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "file", "mediaType": part.media_type, "url": f"data:{part.media_type};base64,{part.base64}"}
        | ({"filename": part.name} if isinstance(part, Document) else {})
        for part in prompt.parts
    ]


def step_parts(step: Step, approvals: Mapping[str, Status]) -> list[Json]:
    text = [{"type": "text", "text": step.text, "state": "done"}] if step.text else []
    return [{"type": "step-start"}, *text, *source_parts(step), *tool_parts(step, approvals)]


def source_parts(step: Step) -> list[Json]:
    titles = {citation.url: citation.title for citation in step.citations}
    return [{"type": "source-url", "sourceId": url, "url": url, "title": title} for url, title in titles.items()]


def tool_parts(step: Step, approvals: Mapping[str, Status]) -> list[Json]:
    """A step's tool parts, less calls that an approval holds up: the SDK sends no answers while a call is
    unfinished."""
    parts = [part for call, progress in step.calls for part in _parts_of_call(call, progress, approvals)]
    if any(part["state"] == "approval-requested" for part in parts):
        return [part for part in parts if part["state"] != "input-available"]
    return parts


def approval_field(approval_id: str, approved: bool | None, note: str | None) -> Json:
    return {"id": approval_id} | (
        {} if approved is None else {"approved": approved} | ({"reason": note} if note else {})
    )


def _parts_of_call(call: ToolCall, progress: CallProgress, approvals: Mapping[str, Status]) -> Iterator[Json]:
    """The call, and then each call of its sub-agents that needed approval."""
    own, result = approvals.get(progress.approval_id or ""), progress.result
    part = _approval_part(call.id, own) if own else _call_part(call.id, call.name, call.arguments)
    if result and own and own.wait.state not in ("waiting", "approved"):
        part["state"] = "output-denied"
    elif result and result.is_error:
        part |= {"state": "output-error", "errorText": TOOL_FAILED}
    elif result:
        part |= {"state": "output-available", "output": result.text}
    elif progress.has_begun:
        part = _call_part(call.id, call.name, own.wait.arguments if own else call.arguments)
    yield part
    for approval_id in progress.sub_agents_approval_ids:
        if status := approvals.get(approval_id):
            part = _approval_part(approval_id, status)
            if status.wait.state == "approved":  # Its result goes to the sub-agent.
                part |= {"state": "output-available", "output": None}
            elif status.wait.state != "waiting":
                part["state"] = "output-denied"
            yield part


def _approval_part(call_id: str, status: Status) -> Json:
    """The message part for an approval. It shows the arguments that the tool will get, which a hook may have
    changed."""
    approval, approved = status.wait, None if status.wait.state == "waiting" else status.wait.state == "approved"
    return _call_part(call_id, approval.tool, approval.arguments) | {
        "state": "approval-requested" if approved is None else "approval-responded",
        "approval": approval_field(approval.id, approved, status.text),
    }


def _call_part(call_id: str, name: str, arguments: str) -> Json:
    return {"type": f"tool-{name}", "toolCallId": call_id, "state": "input-available", "input": _input(arguments)}


def _input(arguments: str) -> object:
    """The model's own text where it is not JSON, or has a key for which the SDK would refuse the whole stream."""
    with suppress(ValueError, TypeError):
        written = orjson.dumps([[[[[[value := orjson.loads(arguments)]]]]]])  # As deep as it lies in a history.
        if b'"__proto__":' not in written and not (b'"constructor":' in written and b'"prototype":' in written):
            return value
    return arguments
