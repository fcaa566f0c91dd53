"""The model, its prices and the requests that every gateway is given."""

import json

from benchmarks.work import INSTRUCTIONS, PROMPT, TOOL_SCHEMA

# No gateway has a price of its own for either name. Each is told the first one's.
MODEL, UNPRICED_MODEL = "shop-model-1", "house-model-1"
OUTPUT_USD = 10
WINDOW_TOKENS, OUTPUT_LIMIT_TOKENS = 400_000, 128_000
CAP_TOKENS = 5_000


def short_body(model=MODEL, cap=CAP_TOKENS):
    return _body(model, cap, messages=[{"role": "user", "content": PROMPT}])


def agent_body():
    """50 KB, as a coding agent sends: long instructions, a dozen tools and a history of calls."""
    function = TOOL_SCHEMA["function"]
    tools = [
        {**TOOL_SCHEMA, "function": {**function, "name": f"tool_{number}", "description": INSTRUCTIONS[:1200]}}
        for number in range(12)
    ]
    messages = [{"role": "system", "content": INSTRUCTIONS * 5}, {"role": "user", "content": PROMPT}]
    for turn in range(20):
        call = {"id": f"call_{turn}", "type": "function", "function": {"name": "tool_0", "arguments": '{"number":1}'}}
        messages += [
            {"role": "assistant", "content": "I'll look that up.", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": '  "packed" \N{RIGHTWARDS ARROW} carrier\n' * 34},
        ]
    return _body(MODEL, CAP_TOKENS, tools=tools, messages=messages)


def _body(model, cap, **fields):
    fields = {"model": model, "stream": True, "stream_options": {"include_usage": True}, **fields}
    return json.dumps(fields | ({"max_tokens": cap} if cap else {}), ensure_ascii=False).encode()
