"""What counts as an answer, and what a result says that its run went on without."""

from dataclasses import dataclass

import pytest

from orchestrator import Agent, ModelSettings, Retry, Section, tool
from orchestrator.providers.models import CURRENT, EXAMPLE
from orchestrator.testing import Call, Cut, Quirks, Reject, Say, offline

pytestmark = pytest.mark.anyio

MODELS = [*CURRENT.values(), "llamacpp:local"]


@dataclass
class Finding:
    note: str


@tool
def look() -> str:
    """Look around."""
    return "A bug."


async def test_prose_that_mentions_an_empty_list_is_asked_again():
    async with offline(["I found an SQL injection: run() is called with args=[].", '[{"note": "SQL"}]']) as orch:
        result = await (await orch.start(Agent(EXAMPLE, output=list[Finding]))).run("Review it.")
    assert (result.outcome, result.output) == ("completed", [Finding("SQL")])


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("empty", [Say("", reasoning="Hm.", output_tokens=2), Say(" \n")])
async def test_a_reply_with_no_text_is_asked_to_go_on(model, empty):
    async with offline([Call("look"), empty, "There is a bug."]) as orch:
        result = await (await orch.start(Agent(model, tools=[look]), max_usd=1)).run("Look.")
    assert (result.outcome, result.text) == ("completed", "There is a bug.")


async def test_empty_replies_fail_the_run_after_three_in_a_row_and_it_can_go_on():
    empty = Say("", reasoning="Hm.", output_tokens=2)
    async with offline([empty, empty, Call("look"), empty, empty, empty, "Done."]) as orch:
        session = await orch.start(Agent(EXAMPLE, tools=[look]), max_usd=1)
        result = await session.run("Look.")
        assert (result.outcome, result.reason, len(orch.provider.requests)) == ("failed", "empty_reply", 6)
        assert (await session.run()).text == "Done."


@pytest.mark.parametrize("needs_approval", [False, True])
async def test_a_required_tool_call_is_required_once_for_each_prompt(needs_approval):
    def obedient(request):
        return Call("look") if request.json.get("tool_choice") == "required" else "Done."

    tools = [tool(look.function, approval=needs_approval)]
    agent = Agent("llamacpp:local", tools=tools, settings=ModelSettings(tool_choice="required"), max_turns=5)
    async with offline(obedient) as orch:
        session = await orch.start(agent, max_usd=1)
        for prompt in ("Look.", "Again."):
            result = await session.run(prompt)
            if needs_approval:
                await orch.decide(result.approvals[0], approve=True)
                result = await session.run()
            assert result.text == "Done."
    assert [request.json.get("tool_choice") for request in orch.provider.requests] == ["required", None] * 2


@pytest.mark.parametrize("prompt", ["one more word " * 7_000, "天地玄黄宇宙洪荒。" * 4_000, "f(x,y);" * 3_000], ids=len)
async def test_a_server_that_silently_keeps_a_part_of_the_prompt_is_reported(prompt):
    async with offline("Fine.", quirks=Quirks(kept_input_tokens=4_096)) as orch:
        session = await orch.start(Agent("ollama:qwen3"))
        [warning] = (await session.run(prompt)).warnings
        assert "counted 4,096 input tokens" in warning and "context_window" in warning
        assert (await session.run()).warnings == (warning,)


@pytest.mark.parametrize(
    "prompt", ["one more word " * 7_000, "=" * 50_000, "1234567890" * 5_000, "x" + " " * 50_000 + "y"], ids=len
)
async def test_text_that_packs_into_few_tokens_is_not_taken_for_truncation(prompt):
    async with offline("Fine.", quirks=Quirks(tokenizer=lambda text: len(text.split()) + 1)) as orch:
        result = await (await orch.start(Agent("ollama:qwen3"))).run(prompt, images=[b"\x89PNG" + bytes(50)] * 5)
    assert (result.outcome, result.warnings) == ("completed", ())


async def test_a_source_that_fails_is_in_each_result_until_it_loads():
    faults = [ConnectionError(), ConnectionError()]

    @dataclass(frozen=True)
    class Tickets:
        name: str = "tickets"
        max_bytes: int = 4_096
        max_entries: int = 5

        async def load(self, query):
            if faults:
                raise faults.pop()
            return Section(self.name, "Tickets", (), ("older tickets: no room",))

    async with offline("Done.") as orch:
        session = await orch.start(Agent(EXAMPLE, sources=[Tickets()]))
        for result in (await session.run("One"), *await session.fan_out(["Two"])):
            [warning] = result.warnings
            assert "tickets" in warning and "ConnectionError" in warning
        assert (await session.run("Three")).warnings == ()


async def test_a_broken_skill_and_a_missing_import_are_in_the_result(tmp_path):
    for name, text in {"broken": "No front matter.", "long": f"---\ndescription: {'word ' * 300}\n---\nBody."}.items():
        (folder := tmp_path / "repo" / ".agents" / "skills" / name).mkdir(parents=True)
        (folder / "SKILL.md").write_text(text)
    (tmp_path / "repo" / "AGENTS.md").write_text("Follow @rules/gone.md too.")
    async with offline("Done.") as orch:
        instructions, skills = (
            await (await orch.start(Agent(EXAMPLE, workspace=tmp_path / "repo"))).run("Hi")
        ).warnings
    assert "gone.md" in instructions and "broken/SKILL.md" in skills and "more" not in skills


async def test_a_spent_quota_goes_to_the_fallback_after_one_attempt():
    async with offline([Reject(402, "Your credit balance is too low."), "Done."]) as orch:
        result = await (await orch.start(Agent(EXAMPLE, fallback=CURRENT["openai"]), max_usd=1)).run("Hi")
    assert (result.text, len(orch.provider.requests)) == ("Done.", 2)


async def test_the_cut_text_of_a_model_that_searches_is_untrusted():
    async with offline([Cut("The page says")]) as orch:
        result = await (await orch.start(Agent("openrouter:vendor/model:online", retry=Retry(attempts=1)))).run("Hi")
    assert (result.outcome, result.text, result.tier) == ("failed", "The page says", "untrusted")
