"""A hand-written loop on the openai SDK, with the SDK's default HTTP client."""

import json
from contextlib import asynccontextmanager
from functools import partial

from openai import AsyncOpenAI

from benchmarks.work import INSTRUCTIONS, MODEL, PROMPT, TOOL_SCHEMA, find_order


@asynccontextmanager
async def ready(url, turns):
    async with AsyncOpenAI(base_url=url) as client:
        yield partial(run, client)


async def run(client, model=MODEL, before_request=lambda: None, **settings):
    messages, characters = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": PROMPT}], 0
    settings |= {"model": model, "tools": [TOOL_SCHEMA], "stream": True, "stream_options": {"include_usage": True}}
    while True:
        before_request()
        text, calls = [], []
        async for chunk in await client.chat.completions.create(messages=messages, **settings):
            for choice in chunk.choices:
                text.append(choice.delta.content or "")
                calls += choice.delta.tool_calls or ()
        characters += len(content := "".join(text))
        if not calls:
            return characters
        (call,) = calls
        function = {"name": call.function.name, "arguments": call.function.arguments}
        echoed = {"id": call.id, "type": "function", "function": function}
        result = await find_order(**json.loads(call.function.arguments))
        messages.append({"role": "assistant", "content": content, "tool_calls": [echoed]})
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
