"""Plain HTTP clients of a gateway, and a gateway in front of a scripted server."""

import json
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import anyio
import httpx2
from anyio.streams.buffered import BufferedByteReceiveStream

from orchestrator import Orchestrator, sign_card
from orchestrator.testing import Prices

CHAT = "/openai/v1/chat/completions"
PATHS = {
    "anthropic": "/anthropic/v1/messages",
    "openai-responses": "/openai/v1/responses",
    "openai-chat": CHAT,
    "gemini": "/gemini/v1beta/models/served:streamGenerateContent?alt=sse",
}
REAL_KEY = "sk-the-real-key-of-the-provider"
# Input is free, so a hold is its cap: 5,000 tokens are five cents.
BY_OUTPUT = Prices(input=0, output=10)


def body(protocol="openai-chat", cap=5_000, prompt="Hi.", **more):
    """A streamed request."""
    messages = [{"role": "user", "content": prompt}]
    if protocol == "gemini":
        config = {"generationConfig": {"maxOutputTokens": cap}} if cap else {}
        return {"contents": [{"role": "user", "parts": [{"text": prompt}]}], **config, **more}
    if protocol == "openai-responses":
        return {
            "model": "served",
            "stream": True,
            "input": prompt,
            **({"max_output_tokens": cap} if cap else {}),
            **more,
        }
    return {"model": "served", "stream": True, "messages": messages, **({"max_tokens": cap} if cap else {}), **more}


def client_of(gateway, **headers):
    return httpx2.AsyncClient(
        base_url=gateway.url,
        headers={"authorization": f"Bearer {gateway.api_key}", **headers},
        limits=httpx2.Limits(max_connections=None),
        timeout=60,
        verify=False,  # It speaks no TLS, and loading certificates is slow.
    )


async def ask(gateway, protocol="openai-chat", headers=None, **fields):
    async with client_of(gateway) as client:
        return await client.post(PATHS[protocol], json=body(protocol, **fields), headers=headers)


def message_of(response):
    return response.json()["error"]["message"]


def raw(gateway, document=None, *headers, path=CHAT, version="1.1"):
    data = json.dumps(document or body()).encode()
    fields = ["host: gateway", f"authorization: Bearer {gateway.api_key}", f"content-length: {len(data)}", *headers]
    return "\r\n".join([f"POST {path} HTTP/{version}", *fields, "", ""]).encode() + data


@asynccontextmanager
async def connected(gateway, first=b""):
    async with await anyio.connect_tcp("127.0.0.1", urlsplit(gateway.url).port) as stream:
        if first:
            await stream.send(first)
        yield stream, BufferedByteReceiveStream(stream)


async def rest_of(reader):
    pieces = []
    try:
        while True:
            pieces.append(await reader.receive(2**20))
    except (anyio.EndOfStream, anyio.BrokenResourceError):
        return b"".join(pieces)


async def until(test):
    """Waits for an async test, which is given no event to wait on."""
    with anyio.fail_after(50):
        while not await test():
            await anyio.sleep(0.005)


@asynccontextmanager
async def in_front_of(url, home, monkeypatch, **options):
    """A gateway whose providers are all at `url`, with cards for the model "served"."""
    for name in ("ANTHROPIC", "OPENAI", "GEMINI"):
        monkeypatch.setenv(f"{name}_API_KEY", REAL_KEY)
        monkeypatch.setenv(f"{name.replace('GEMINI', 'GOOGLE_GEMINI')}_BASE_URL", url)
    for provider in ("anthropic", "openai", "openai-chat", "gemini"):
        sign_card(home, f"{provider}:served", input=1, output=10, context_window=200_000)
    async with Orchestrator(home=home) as orch, orch.gateway(**{"max_usd": "5"} | options) as gateway:
        yield gateway
