"""The bodies that the HTTP service takes. Each is read, or refused with a message that can be sent."""

import json

import anyio
from starlette.requests import Request

from orchestrator.serialise import to_json
from orchestrator.server import bodies
from orchestrator.server.chat.posts import read_post
from orchestrator.server.policy import Limits
from orchestrator.server.refusals import Refusal

_SHAPES = (bodies.NewSession, bodies.NewFork, bodies.NewRun, bodies.NewJob, bodies.NewTopUp, bodies.Decision)


def seeds():
    parts = [
        {"type": "text", "text": "Hi."},
        {"type": "file", "url": "data:image/png;base64,iVBORw0KGgo=", "filename": "a.png"},
    ]
    call = {"type": "tool-refund", "toolCallId": "1", "input": {}, "approval": {"id": "a_1", "approved": True}}
    messages = [{"id": "m1", "role": "user", "parts": parts}, {"id": "m2", "role": "assistant", "parts": [call]}]
    posted = [
        {"id": "chat", "messages": messages[:1], "trigger": "submit-message", "max_usd": "1.5", "tags": {"a": "b"}},
        {"id": "chat", "messages": messages, "messageId": "m2"},
        {"agent": "support", "max_usd": 2, "key": "k", "tags": {"a": "b"}},
        {"prompt": "Hi.", "images": [{"base64": "iVBORw0KGgo="}]},
        {"agent": "support", "items": {"a": "One.", "b": {"prompt": "Two."}}, "max_usd": "3"},
        {"approve": False, "note": "No."},
    ]
    return [json.dumps(each).encode() for each in posted]


def check_posts(data):
    for shape in _SHAPES:
        _read_or_refused(bodies.parse_body, bytearray(data), shape)
    _read_or_refused(anyio.run, _read_chat, data)


def _read_or_refused(read, *arguments):
    try:
        read(*arguments)
    except Refusal as refusal:
        to_json(str(refusal))


async def _read_chat(data):
    async def receive():
        return {"type": "http.request", "body": data}

    request = Request({"type": "http", "headers": [(b"content-type", b"application/json")]}, receive)
    post = await read_post(request, Limits(), lambda size: None)
    to_json(post.last.prompt() if post.last.role == "user" else list(post.last.decisions()))
