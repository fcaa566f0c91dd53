"""What a program under a gateway inherits."""

import os

import pytest

from orchestrator import Orchestrator, UsageError

pytestmark = pytest.mark.anyio
REAL = "sk-the-real-key-of-the-provider"


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def inherited(monkeypatch):
    """The child's environment, with the gateway's key as KEY and its address as URL."""

    async def inherited(**variables):
        async with Orchestrator() as orch:
            with monkeypatch.context() as patch:
                for name in list(os.environ):
                    patch.delenv(name)
                for name, value in variables.items():
                    patch.setenv(name, value)
                async with orch.gateway(max_usd="1") as gateway:
                    given = gateway.environment()
        return {
            name: value.replace(gateway.api_key, "KEY").replace(gateway.url, "URL") for name, value in given.items()
        }

    return inherited


def keys_in(environment):
    return {name for name, value in environment.items() if value == "KEY"}


async def test_only_a_provider_that_had_a_key_gets_one_but_every_base_url_leads_to_the_gateway(inherited):
    child = await inherited(OPENAI_API_KEY=REAL, GEMINI_API_KEY=REAL)
    assert keys_in(child) == {"OPENAI_API_KEY", "CODEX_API_KEY", "GEMINI_API_KEY", "GOOGLE_GENERATIVE_AI_API_KEY"}
    assert child["OPENAI_BASE_URL"] == child["OPENAI_API_BASE"] == "URL/openai/v1"
    assert child["ANTHROPIC_BASE_URL"] == child["ANTHROPIC_API_URL"] == child["ANTHROPIC_API_BASE"] == "URL/anthropic"
    assert child["GROQ_API_BASE"] == "URL/groq"


async def test_with_no_key_at_all_a_program_still_gets_as_far_as_the_gateways_advice(inherited):
    assert {"ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY", "GROQ_API_KEY"} <= keys_in(await inherited())


async def test_a_local_server_is_put_behind_the_gateway_only_if_it_was_named(inherited):
    assert not [name for name in await inherited() if "LLAMA" in name]
    child = await inherited(OLLAMA_HOST="127.0.0.1:1")
    assert (child["OLLAMA_BASE_URL"], child["OLLAMA_HOST"]) == ("URL/ollama/v1", "127.0.0.1:1")


async def test_a_real_key_under_another_name_becomes_the_gateways(inherited):
    child = await inherited(
        OPENAI_API_KEY=f" {REAL}\n", ANTHROPIC_AUTH_TOKEN="short-token", GROQ_API_KEY="lm-studio",
        MINE=REAL, CONFIG=f'{{"key": "{REAL}"}}', AUTH="Bearer short-token", PATH="/opt/lm-studio/bin",
    )  # fmt: skip
    assert [child[name] for name in ("MINE", "CONFIG", "AUTH")] == ["KEY", '{"key": "KEY"}', "Bearer KEY"]
    assert child["PATH"] == "/opt/lm-studio/bin"


async def test_our_keys_and_the_ways_past_the_gateway_are_left_out(inherited):
    gone = {
        "ORCHESTRATOR_SERVER_TOKEN": "the-servers-token",
        "ORCHESTRATOR_RECORD": "postgresql://me:password@db/record",
        "TOKEN": "the-servers-token",
        "BACKUP": "signing1-" + "0" * 64,
        "ANTHROPIC_AUTH_TOKEN": REAL,
        "CLAUDE_CODE_OAUTH_TOKEN": REAL,
        "OPENAI_ADMIN_KEY": REAL,
        "AZURE_OPENAI_API_KEY": REAL,
        "CLAUDE_CODE_USE_VERTEX": "1",
        "GOOGLE_GENAI_USE_VERTEXAI": "true",
    }
    child = await inherited(**gone, OPENAI_API_KEY=REAL, GITHUB_TOKEN="for-its-own-work")
    assert not gone.keys() & child.keys()
    assert (child["ANTHROPIC_API_KEY"], child["GITHUB_TOKEN"]) == ("KEY", "for-its-own-work")


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, (None, None)),
        ({"https_proxy": "http://127.0.0.1:1"}, ("127.0.0.1", "127.0.0.1")),
        ({"ALL_PROXY": "http://127.0.0.1:1", "NO_PROXY": "a,"}, ("a,127.0.0.1", "a,127.0.0.1")),
        ({"HTTP_PROXY": "http://127.0.0.1:1", "no_proxy": "*", "NO_PROXY": "b"}, ("*", "b,127.0.0.1")),
    ],
)
async def test_the_gateway_is_reached_past_any_proxy(inherited, given, expected):
    child = await inherited(**given)
    assert (child.get("no_proxy"), child.get("NO_PROXY")) == expected


async def test_a_key_for_another_host_is_not_sent_to_the_providers_own(inherited):
    with pytest.raises(UsageError, match=r"OPENAI_API_BASE is set, but .* OPENAI_BASE_URL"):
        await inherited(OPENAI_API_KEY=REAL, OPENAI_API_BASE="http://127.0.0.1:1/v1")
    assert await inherited(OPENAI_API_KEY=REAL, OPENAI_API_BASE="https://api.openai.com/v1")


async def test_uploads_of_traces_are_off_unless_the_user_has_chosen(inherited):
    name = "OPENAI_AGENTS_DISABLE_TRACING"
    assert [(await inherited(**given))[name] for given in ({}, {name: "0"})] == ["1", "0"]
