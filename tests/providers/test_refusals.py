"""What a model refuses is not sent, or the message names the change to make."""

import pytest

from actors.messages import Prompt, ToolSpec
from orchestrator import Agent, ModelSettings, tool
from orchestrator.providers.models import CURRENT
from orchestrator.testing import Prices, Reject, SimulatedProvider, offline
from tests.providers import sdk_types
from tests.providers.simulated import ending_from
from tests.providers.wire import body_of, encoder_for

pytestmark = pytest.mark.anyio
TOOLS = [ToolSpec("look", "Look.", {"type": "object"})]
NO_TOOLS = (
    "Function tools with reasoning_effort are not supported for this model in /v1/chat/completions. "
    "To use function tools, use /v1/responses or set reasoning_effort to 'none'."
)
PER_MINUTE = "Request too large for model `m` in organization `o` on tokens per minute (TPM): Limit 8000, Requested {}"


@tool
def look() -> str:
    """Look."""
    return "Fine."


async def run(script, agent, **options):
    async with offline(script, **options) as orch:
        return await (await orch.start(agent)).run("Hi"), orch.provider.requests


@pytest.mark.parametrize(
    ("model", "step"),
    [
        (CURRENT["openai"], Reject(429, "You exceeded your current quota.", code="insufficient_quota")),
        (CURRENT["anthropic"], Reject(429, "This request would exceed your account's monthly spend limit.")),
        (CURRENT["gemini"], Reject(429, "Your billing account has exceeded its monthly spending cap.")),
    ],
)
async def test_an_empty_account_is_asked_once(model, step):
    result, requests = await run(step, Agent(model))
    assert (result.reason, len(requests)) == ("no_credit", 1)


@pytest.mark.parametrize(
    ("model", "settings", "sent"),
    [
        ("openai-chat:gpt-5.6-sol", {}, "none"),
        ("openai-chat:gpt-6-luna", {}, "none"),
        ("openai-chat:gpt-5.6-sol", {"reasoning_effort": "high"}, "high"),
        ("openai-chat:gpt-5.5", {}, None),
        ("openrouter:openai/gpt-5.6-sol", {}, None),
    ],
)
def test_chat_completions_at_openai_gets_tools_with_thinking_off(model, settings, sent):
    encoder = encoder_for(model, **settings)
    assert body_of(encoder, Prompt("Hi"), tools=TOOLS).get("reasoning_effort") == sent
    assert body_of(encoder, Prompt('"tools":[')).get("reasoning_effort") == settings.get("reasoning_effort")


def takes_tools_only_without_thinking(request):
    return "Fine." if request.json.get("reasoning_effort") == "none" else Reject(400, NO_TOOLS)


async def test_a_proxy_that_refuses_tools_with_thinking_gets_them_without():
    result, requests = await run(takes_tools_only_without_thinking, Agent("openai-chat:gpt-5.6-sol", tools=[look]))
    assert (result.text, len(requests)) == ("Fine.", 2)


@pytest.mark.parametrize(("model", "effort"), [("gpt-6.2-sol", None), ("gpt-6.2-sol", "none"), ("gpt-5.6-sol", "high")])
async def test_tools_with_thinking_name_the_protocol_that_takes_both(model, effort):
    agent = Agent(f"openai-chat:{model}", tools=[look], settings=ModelSettings(reasoning_effort=effort))
    result, requests = await run(takes_tools_only_without_thinking, agent)
    assert f"Use openai:{model}" in result.message
    assert len(requests) == 1


@pytest.mark.parametrize(
    ("model", "path", "sent"),
    [
        ("openai:gpt-6.2-sol", "reasoning.effort", "low"),
        ("openai:gpt-5-mini", "reasoning.effort", "minimal"),
        ("openai:gpt-6-sol", "reasoning.effort", "none"),
        ("groq:openai/gpt-oss-120b", "reasoning_effort", "low"),
        ("openrouter:anthropic/claude-sonnet-5.6", "reasoning.effort", "low"),
        ("anthropic:claude-haiku-5-5", "thinking.type", "disabled"),
        ("gemini:gemini-3.8-flash", "generationConfig.thinkingConfig", {"thinkingLevel": "LOW"}),
        ("gemini:gemini-2.5-pro", "generationConfig.thinkingConfig", {"thinkingBudget": 128}),
        ("gemini:gemini-2.5-flash", "generationConfig.thinkingConfig", {"thinkingBudget": 0}),
    ],
)
def test_no_thinking_is_the_least_that_the_model_takes(model, path, sent):
    value = body_of(encoder_for(model, reasoning_effort="none"), Prompt("Hi"), cap=8192)
    for name in path.split("."):
        value = value[name]
    assert value == sent


@pytest.mark.parametrize("settings", [{"reasoning_effort": "none"}, {"thinking_tokens": 0}])
def test_a_claude_that_always_thinks_is_not_told_to_stop(settings):
    body = body_of(encoder_for("anthropic:claude-sonnet-5-6", **settings), Prompt("Hi"))
    sdk_types.check("anthropic", body)
    assert (body.get("thinking"), body["output_config"]) == (None, {"effort": "low"})


@pytest.mark.parametrize(
    ("settings", "said", "change"),
    [
        ({"tool_choice": "required"}, 'tool_choice: type "any" is not supported', "ask for the tool in the prompt"),
        ({"temperature": 0, "top_p": 1}, "`temperature` is deprecated for this model.", "Leave temperature out"),
        ({"reasoning_effort": "none"}, "This model only works in thinking mode.", 'Set reasoning_effort="low"'),
        ({"thinking_tokens": 2000}, '"thinking.type.enabled" is not supported', "Leave thinking_tokens out"),
        ({}, "max_tokens: 100 > 64, which is the maximum", "--max-output-tokens"),
        ({}, "`temperature` is deprecated for this model.", "Check the model and settings"),
    ],
)
async def test_a_refused_setting_is_named_with_the_change_to_make(settings, said, change):
    with SimulatedProvider(Reject(400, said)) as simulated:
        assert change in (await ending_from(simulated, "anthropic:m", **settings)).failure.message


@pytest.mark.parametrize("status", [413, 429])
async def test_a_cap_above_the_limit_per_minute_names_one_that_fits(status):
    def script(request):
        requested = 500 + request.max_output_tokens
        return Reject(status, PER_MINUTE.format(requested), code="rate_limit_exceeded") if requested > 8000 else "Fine."

    result, requests = await run(script, Agent("groq:m"))
    assert "Set max_output_tokens (--max-output-tokens) to 7500 or less" in result.message
    assert len(requests) == 1
    assert (await run(script, Agent("groq:m", max_output_tokens=7500)))[0].text == "Fine."


@pytest.mark.parametrize("requested", [9_000, 90_000])
async def test_a_request_above_the_limit_per_minute_goes_to_the_fallback(requested):
    script = [Reject(429, PER_MINUTE.format(requested), code="rate_limit_exceeded"), "Fine."]
    result, requests = await run(script, Agent("openai:first", fallback=["anthropic:second"]))
    assert (result.text, [request.model for request in requests]) == ("Fine.", ["first", "second"])


async def test_an_input_above_the_limit_per_minute_is_overflow():
    with SimulatedProvider(Reject(413, PER_MINUTE.format(20_000), code="rate_limit_exceeded")) as simulated:
        assert (await ending_from(simulated, "groq:m")).failure.kind == "context_overflow"


@pytest.mark.parametrize(
    ("model", "hint"),
    [
        *((f"{name}:old", f"may have been retired; a current one is {current}") for name, current in CURRENT.items()),
        ("openai-chat:old", CURRENT["openai"]),
        ("ollama:old", "`ollama pull old`"),
        (CURRENT["anthropic"], "may have been retired. "),
    ],
)
async def test_an_unknown_model_may_be_retired(model, hint):
    with SimulatedProvider([], prices={"other": Prices("1", "1")}) as simulated:
        assert hint in (await ending_from(simulated, model)).failure.message
