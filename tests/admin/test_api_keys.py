"""Creating, listing and revoking API keys."""

import logging
from datetime import UTC, date, datetime

import anyio
import pytest

from orchestrator import Agent, NotFound, Orchestrator, UsageError, tool
from orchestrator.gateway.model_limits import matcher, read_patterns
from orchestrator.testing import Call, offline
from tests.cli.process import command, data

NOW = datetime(2027, 3, 10, 12, tzinfo=UTC)
MODEL = "anthropic:claude-sonnet-4-5"


@pytest.fixture
async def keys():
    async with Orchestrator(clock=NOW.timestamp) as orch:
        await orch.allowance("acme", max_usd=1)
        yield orch.api_keys


async def states(keys):
    return [(key.name, key.state) for key in await keys.list()]


@pytest.mark.anyio
async def test_a_key_is_shown_once_and_only_its_digest_is_stored(record):
    async with Orchestrator(record=record.location) as orch:
        org = await orch.allowance("org", max_usd=9)
        acme = await orch.allowance("acme", max_usd=1, parent=org)
        made = await orch.api_keys.create(" Search ", allowance=acme, models="openai")
        [listed] = await orch.api_keys.list()
    assert (listed.name, listed.state, listed.allowance, listed.models) == ("Search", "active", "acme", ("openai:*",))
    assert listed.api_key is None
    stored = record.sql("SELECT * FROM api_keys") + record.sql("SELECT * FROM ledger")
    assert made.api_key[-32:] not in repr((stored, made))


@pytest.mark.anyio
async def test_of_makers_that_race_for_a_name_in_two_trees_one_gets_it(record):
    made = []

    async def create(orch, allowance):
        try:
            made.append(await orch.api_keys.create("app", allowance=allowance))
        except UsageError as error:
            assert "already" in str(error)

    async with Orchestrator(record=record.location) as first, Orchestrator(record=record.location) as second:
        pairs = [(orch, await orch.allowance(key, max_usd=1)) for orch, key in ((first, "a"), (second, "b"))]
        async with anyio.create_task_group() as tasks:
            for pair in pairs * 3:
                tasks.start_soon(create, *pair)
        assert len(made) == len(await first.api_keys.list()) == 1


@pytest.mark.anyio
async def test_a_name_is_free_again_once_its_key_is_revoked(keys):
    first = await keys.create("App", allowance="acme")
    with pytest.raises(UsageError, match="revoke it first"):
        await keys.create("app", allowance="acme")
    assert (await keys.revoke(" APP ")) == (await keys.revoke("app"))
    second = await keys.create("app", allowance="acme")
    await keys.revoke(first.api_key)
    assert await states(keys) == [("App", "revoked"), ("app", "active")]
    await keys.revoke(f"{second.api_key}\n")
    assert await states(keys) == [("App", "revoked"), ("app", "revoked")]


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("until", "last"),
    [
        ("2027-03-31", "2027-03-31 23:59:59"),
        (date(2027, 3, 31), "2027-03-31 23:59:59"),
        ("31 March 2027", "2027-03-31 23:59:59"),
        ("today", "2027-03-10 23:59:59"),
        ("2027-03-31 14:30+02:00", "2027-03-31 12:30:00"),
        ("3pm", "2027-03-10 15:00:00"),
        ("30d", "2027-04-09 12:00:00"),
        ("In 2 Hours", "2027-03-10 14:00:00"),
    ],
)
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_last_day_is_read_as_people_write_it(keys, until, last):
    assert f"{(await keys.create('app', allowance='acme', until=until)).until:%Y-%m-%d %H:%M:%S}" == last


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_bad_input_says_what_to_do_and_makes_nothing(keys):
    secret = "gateway1-" + "a" * 64
    for options, said in [
        ({"name": " "}, "printable"),
        ({"name": "a\x1b[2J"}, "printable"),
        ({"name": f"my {secret}"}, "has a key in it"),
        ({"allowance": "nobody"}, "allowances set nobody"),
        ({"allowance": None}, "key"),
        ({"models": []}, "none may be empty"),
        ({"models": ""}, "none may be empty"),
        ({"models": "gpt-5"}, "PROVIDER:MODEL"),
        ({"models": [f"openai:{n}" for n in range(101)]}, "at most 100"),
        ({"until": "yesterday"}, "has passed"),
        ({"until": "3d ago"}, "has passed"),
        ({"until": "03/04/2027"}, "year first"),
        ({"until": ""}, "year first"),
        ({"until": "3 months"}, "span from now"),
    ]:
        with pytest.raises(UsageError, match=said):
            await keys.create(**{"name": "app", "allowance": "acme"} | options)
    for missing in ("app", secret):
        with pytest.raises(NotFound, match="api-keys list") as raised:
            await keys.revoke(missing)
        assert secret not in str(raised.value)
    assert await states(keys) == []


@pytest.mark.parametrize(
    ("given", "allowed", "refused"),
    [
        ("openai:gpt-5", "openai:gpt-5 openai-chat:gpt-5", "openai:gpt-5-pro openrouter:gpt-5 openai:gpt-5\n"),
        (" OpenAI-Chat: GPT-5* ", "openai:gpt-5 openai-chat:gpt-5-mini", "openai:o3 groq:gpt-5"),
        ("Anthropic, gemini:models/gemini-2.5", "anthropic:any gemini:gemini-2.5", "gemini:gemini-225 openai:any"),
        (["anthropic:*haiku*", "ollama:a[1m]?"], "anthropic:claude-haiku-4 ollama:a[1m]?", "ollama:a1x groq:haiku"),
    ],
)
def test_models_are_matched_as_people_mean_them(given, allowed, refused):
    allows = matcher(read_patterns(given))
    assert [model for model in f"{allowed} {refused}".split(" ") if allows(model)] == allowed.split()


@pytest.mark.anyio
async def test_a_key_that_a_tool_finds_reaches_no_model_and_no_log(caplog):
    async with offline([Call("read_settings"), "Done."]) as orch:
        made = await orch.api_keys.create("app", allowance=await orch.allowance("acme", max_usd=1))

        @tool
        def read_settings() -> str:
            logging.getLogger("httpx2").warning("GET /models?key=%s", made.api_key)
            return f"OPENAI_API_KEY={made.api_key}"

        import httpx2  # noqa: F401 - Its logger is one of those that are watched.

        await (await orch.start(Agent(MODEL, tools=[read_settings]))).run("Go.")
    assert "OPENAI_API_KEY=[key removed]" in repr(orch.provider.requests[-1].body)
    assert "key=[key removed]" in caplog.text


@pytest.mark.slow
def test_the_command_creates_lists_and_revokes():
    async def make_allowance():
        async with Orchestrator() as orch:
            await orch.allowance("acme", max_usd=1)

    anyio.run(make_allowance)
    made = command("api-keys", "create", "one", "--allowance", "acme", "--model", "openai", "--until", "2099-01-31")
    assert made.stdout.startswith("gateway1-") and len(made.stdout.split()) == 1
    assert "until 2099-01-31 23:59 UTC" in made.stderr
    other = data("api-keys", "create", "two", "--allowance", "allowance:acme")
    assert other["api_key"] != made.stdout.strip()
    assert data("api-keys", "revoke", "two")["state"] == "revoked"
    listed = data("api-keys", "list")["api_keys"]
    assert [(key["name"], key["state"], key["until"], "api_key" in key) for key in listed] == [
        ("one", "active", "2099-01-31T23:59:59Z", False),
        ("two", "revoked", None, False),
    ]
    assert [line.split()[:3] for line in command("api-keys").stdout.splitlines()[1:]] == [
        ["one", "active", "acme"],
        ["two", "revoked", "acme"],
    ]
    assert "api-keys list" in command("api-keys", "revoke", "three", code=2).stderr
