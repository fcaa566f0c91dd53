"""Request bodies: only `Refusal` is raised, and what is sent differs from what came by rule 24 alone."""

import json
from dataclasses import replace

from actors.ports import Route
from orchestrator.gateway.bodies.reading import read_body
from orchestrator.gateway.calls import find_call
from orchestrator.gateway.refusal import Refusal
from orchestrator.pricing.card import Card, Rates
from orchestrator.providers.routes import resolve_route

_CARD = Card(Route("", "", "", ""), 1, 0, 9_000, (Rates(0, 1, 10, 1, 2, 4),), 20_000, 20_000, 300, (), (), (), False)
_PATHS = {
    "/anthropic/v1/messages": ("max_tokens",),
    "/openai/v1/responses": ("max_output_tokens", "n_predict"),
    "/llamacpp/v1/chat/completions": ("max_tokens", "max_completion_tokens", "n_predict"),
    "/gemini/v1beta/models/m:generateContent": ("maxOutputTokens", "max_output_tokens"),
    "/openai/v1/embeddings": (),
    "/gemini/v1beta/models/m:batchEmbedContents": (),
}
_MAY_CHANGE = {"service_tier", "stream_options", "thinking", "reasoning", "generationConfig", "generation_config"}


def seeds():
    yield (
        b'{"model":"m","max_tokens":9000,"speed":"fast","thinking":{"type":"enabled","budget_tokens":8000},"tools":'
        b'[{"name":"t","cache_control":{"ttl":"1h"}},{"type":"bash_20250124"}],"context_management":{"edits":[]},'
        b'"messages":[{"role":"user","content":[{"type":"tool_result","content":[{"type":"tool_reference",'
        b'"tool_name":"t"},{"type":"image","source":{"type":"base64","media_type":"image/png","data":"AAAA"}}]},'
        b'{"type":"tool_addition","tool":{"definition":{"name":"u"}}}]}],"thread":{"type":"create"}}'
    )
    yield (
        b'{"model":"m", "max_output_tokens": 9000, "service_tier": "auto", "reasoning": {"mode": "standard"}, "input": '
        b'[{"type": "additional_tools", "tools": [{"type": "shell", "environment": {"type": "local"}}]}, {"role": "user'
        b'", "content": [{"type": "input_file", "file_data": "AA"}]}, {"type": "configuration_update", "tools": {}}]}'
    )
    yield (
        b'{"model":"claude","stream":true,"stream_options":{"include_usage":false},"n":2,"n_predict":-1,"prediction":'
        b'{"content":"\\ufdfa"},"reasoning":{"max_tokens":8000},"plugins":[{"id":"file-parser","pdf":{"engine":"native"'
        b'}}],"modalities":["text"],"tools":[{"type":"function"}],"messages":[{"role":"user","content":[{"type":'
        b'"image_url","image_url":{"url":"data:image/png;base64,AAAA"},"cache_control":{"ttl":"5m"}}]}]}'
    )
    yield (
        b'{"contents":[{"parts":[{"text":"a\\u003a"},{"functionResponse":{"parts":[{"inline_data":{"mimeType":'
        b'"image/png","data":"AAAA"}}]}}]}],"tools":[{"computerUse":{}}],"generation_config":{"maxOutputTokens":"9000",'
        b'"candidateCount":2,"responseModalities":["TEXT"]}}'
    )
    yield b'{"model":"m","input":[[1,2],"a"],"requests":[{"model":"models/m","content":{"parts":[{"text":"a"}]}}]}'


def check_bodies(data):
    for path, cap_fields in _PATHS.items():
        call = find_call("POST", path, "")
        try:
            body = read_body(call, data)
            route = replace(resolve_route(f"{call.provider}:m", environ={}), model=body.model)
            quote = body.quote(route, lambda route: _CARD.terms, 32_768)
        except Refusal as refusal:
            assert refusal.body(call.protocol) and len(refusal.message) < 1_000
            continue
        assert type(quote.input_bound_tokens) is type(quote.max_output_tokens) is int
        assert quote.input_bound_tokens > 1_024
        for cap in {quote.max_output_tokens, min(quote.max_output_tokens, 2_000)}:
            if (sent := body.to_send(quote, cap)) is not None:
                _check_sent(_strictly(data), _strictly(sent), cap_fields, cap)
            else:
                assert cap <= 1_024


def _check_sent(before, after, cap_fields, cap):
    changed = {name for name in before | after if before.get(name) != after.get(name)}
    assert changed <= ({*_MAY_CHANGE, *cap_fields} if cap_fields else set())
    if "maxOutputTokens" in cap_fields:
        after = after.get("generationConfig") or after["generation_config"]
    caps = [float(after[name]) for name in cap_fields if after.get(name) is not None]
    assert not cap_fields or (min(caps) >= 0 and max(caps) == cap)


def _strictly(data):
    """Numbers stay as they were written."""

    def without_repeats(pairs):
        assert len(dict(pairs)) == len(pairs)
        return dict(pairs)

    return json.loads(data, object_pairs_hook=without_repeats, parse_int=str, parse_float=str)
