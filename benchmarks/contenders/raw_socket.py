"""The floor: a socket and a JSON parser, with no TLS, errors, limits or record."""

import asyncio
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import orjson

from benchmarks.work import INSTRUCTIONS, MODEL, PROMPT, TOOL_SCHEMA, find_order

_HEAD = b"POST /v1/chat/completions HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-length: %d\r\n\r\n"


@asynccontextmanager
async def ready(url, turns):
    async def run():
        reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
        messages, characters = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": PROMPT}], 0
        while True:
            body = orjson.dumps({"model": MODEL, "stream": True, "tools": [TOOL_SCHEMA], "messages": messages})
            writer.write(_HEAD % len(body) + body)
            text, calls = await _reply(reader)
            characters += len(text)
            if not calls:
                writer.close()
                return characters
            result = await find_order(**orjson.loads(calls[0]["function"]["arguments"]))
            messages.append({"role": "assistant", "content": text, "tool_calls": calls})
            messages.append({"role": "tool", "tool_call_id": calls[0]["id"], "content": result})

    yield run


async def _reply(reader):
    text, calls, unread = [], [], b""
    while not unread.endswith(b"0\r\n\r\n"):
        *events, unread = (unread + await reader.read(65536)).split(b"\n\n")
        for event in events:
            data = event.partition(b"data: ")[2]
            for choice in orjson.loads(data)["choices"] if data != b"[DONE]" else ():
                text.append(choice["delta"].get("content", ""))
                calls += choice["delta"].get("tool_calls", ())
    return "".join(text), calls
