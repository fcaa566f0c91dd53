"""`orchestrator show`."""

import json
import os
from pathlib import Path

import anyio
import pytest

from orchestrator import Agent, ToolContext, WebSearch, Workspace, delegate, tool
from orchestrator.cli.main import main
from orchestrator.home import find_home
from orchestrator.testing import Call, Page, Say, offline
from tests.cli.process import command, data, on_terminal, parsed, started
from tests.cli.simulated import MODEL, SONNET, simulate_fixture  # noqa: F401
from tests.stored.restoring import restore

PDF = b"%PDF-1.4\n%%EOF\n"
PNG = b"\x89PNG\r\n\x1a\n" + bytes(20)


def recorded(script, work, **options):
    """The id of the session that `work(orch)` gives."""

    async def record():
        async with offline(script, home=find_home(), **options) as orch:
            return (await work(orch)).id

    return anyio.run(record)


def ran(agent, *prompts, **options):
    async def work(orch):
        session = await orch.start(agent, max_usd=50)
        for prompt in prompts:
            await session.run(prompt, **options)
        return session

    return work


@pytest.fixture
def show(capsys):
    def show(*words, code=0):
        assert main(["show", *words]) == code
        return capsys.readouterr().out

    return show


@pytest.fixture
def sessions(show):
    return lambda *words: parsed(show(*words, "--output-format", "json"))["sessions"]


def test_sub_agents_stand_under_their_calls_and_edits_are_diffs(show, sessions, tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work/a.py").write_text("keep\nold\n")

    def script(request):
        steps = {
            "Go": [Call("delegate", tasks=[{"agent": "coder", "prompt": "Fix"}]), "All good."],
            "Fix": [
                Say(calls=[Call("edit", path="a.py", old="keep\nold", new="keep\nnew")]),
                Say(calls=[Call("write", path="b.txt", content="one\n"), Call("edit", path="c", old="x", new="y")]),
                "Fixed.",
            ],
        }
        return steps[request.prompt][request.turn]

    coder = Agent(SONNET, workspace=Workspace(tmp_path / "work", allow=["edit", "write"]))
    lead_id = recorded(script, ran(Agent(SONNET, name="lead", tools=[delegate(agents={"coder": coder})]), "Go"))
    lead, child = sessions(lead_id[:10])
    failure = child["messages"][4]["results"][1]["text"]

    assert show(lead_id).splitlines() == [
        f"session {lead_id} · lead · completed · cost ${lead['cost_usd']}",
        "",
        "#1 user",
        "  │ Go",
        "",
        "#2 assistant",
        f"  → delegate {lead['messages'][1]['calls'][0]['arguments']}",
        f"    session {child['session_id']} · coder · completed · cost ${child['cost_usd']}",
        "    #1 user",
        "      │ Fix",
        "    #2 assistant",
        "      → edit a.py",
        "      │  keep",
        "      │ -old",
        "      │ +new",
        "    #3 tool results",
        "      ← edit",
        "      │ Made 1 replacement in a.py.",
        "    #4 assistant",
        "      → write b.txt (the whole file)",
        "      │ +one",
        "      → edit (failed) c",
        "      │ -x",
        "      │ +y",
        "    #5 tool results",
        "      ← write",
        "      │ Wrote 4 bytes to b.txt.",
        "      ✗ edit",
        f"      │ {failure}",
        "    #6 assistant",
        "      │ Fixed.",
        "",
        "#3 tool results",
        "  ← delegate",
        "  │ Task 1 (coder): completed",
        "  │ Fixed.",
        "",
        "#4 assistant",
        "  │ All good.",
    ]
    assert 0 < child["cost_usd"] < lead["cost_usd"]
    assert lead["messages"][1]["calls"][0]["sub_agents"] == [child["session_id"]]
    listed_only = show(lead_id, "--depth", "0")
    assert (child["session_id"] in listed_only, "→ edit" in listed_only) == (True, False)


def test_each_sub_agent_is_placed_at_the_call_that_made_it_and_other_children_come_last(show, sessions):
    @tool
    async def aside(ctx: ToolContext) -> str:
        return (await (await ctx.session.fork(key="aside")).run("Same")).text

    def script(request):
        if request.prompt == "Same" or request.turn == 2:
            return "Done."
        return Say(calls=[Call("delegate", tasks=[{"prompt": "Same"}] * 2), Call("aside")][: 2 - request.turn])

    top = recorded(script, ran(Agent(SONNET, tools=[delegate(), aside]), "Go"))
    lead, *below = sessions(top)
    first, second = (lead["messages"][number]["calls"][0]["sub_agents"] for number in (1, 3))
    fresh = [each["session_id"] for each in below if not each["history_from"]]
    assert (first, second) == (fresh[:2], fresh[2:])
    [fork] = [each for each in below if each["history_from"]]
    assert [each["number"] for each in fork["messages"]] == [3, 4, 5]
    assert f"other sessions below this one:\n    session {fork['session_id']}" in show(top)


def test_messages_are_numbered_as_a_fork_counts_them_across_compaction(show, sessions):
    kept = []

    async def work(orch):
        session = await ran(Agent(SONNET), "one " * 500, "two " * 500, "three")(orch)
        await session.compact()
        fork = await session.fork()
        await fork.run("four")
        kept.extend(await (await fork.fork(at=7)).messages())
        return fork

    top = recorded(lambda request: f"Re: {request.prompt[:5]}", work)
    entries = sessions(top)[0]["messages"]
    assert [each["number"] for each in entries] == [1, 2, 3, 4, 5, 6, None, 7, 8]
    assert [each["text"] for each in entries if each["number"]][:7] == [each.text for each in kept]
    assert "Messages 1 to 6 are from session s_" in show(top)
    assert "\ncompacted, with loss" in show(top)


def test_files_are_named_and_searches_and_sources_are_listed(show, tmp_path):
    (tmp_path / "paper.pdf").write_bytes(PDF)
    found = Say("Found.", searches={"tides": [Page("https://example.org/tides", "Tides", "Twice a day.")]})
    agent = Agent(SONNET, tools=[WebSearch(max_uses=1)])
    top = recorded(found, ran(agent, "Read.", documents=[tmp_path / "paper.pdf"], images=[PNG]))
    text = show(top)
    assert f"  [document paper.pdf, application/pdf, {len(PDF)} bytes]\n  [image, image/png, 28 bytes]\n" in text
    assert "  ⌕ searched the web: tides (1 page)\n  │ Found.\n  source: https://example.org/tides (Tides)\n" in text
    assert "JVBER" not in text + show(top, "--output-format", "json")


@pytest.mark.slow
def test_long_results_are_shortened_unless_asked_for_in_full(show):
    def dump() -> str:
        return "\n".join(["x" * 1_000, *map(str, range(100))])

    top = recorded([Call("dump"), "Done."], ran(Agent(SONNET, tools=[dump]), "Go"))
    assert "600 more characters" in show(top)
    assert "  │ 10\n  … 89 more lines; --full prints all\n" in show(top)
    assert all(f"  │ {line}\n" in show(top, "--full") for line in dump().split("\n"))


@pytest.mark.slow
def test_text_stays_text_and_passes_for_no_line_of_ours_in_a_terminal():
    hostile = "\x1b]0;retitled\x07\x1b[2J\x9b2J\r#9 user\n#9 user\n  → shell rm"
    step = Say(hostile, calls=[Call("edit", path=hostile, old=hostile, new="x"), Call("write", content=3)])
    top = recorded([step, "Done."], ran(Agent(SONNET, name=hostile), hostile))
    with on_terminal("show", top) as (process, screen):
        written = screen.all()
        assert process.wait() == 0
    assert "\x1b[32m  │ +x\x1b[0m" in written
    assert not any(code in written for code in ("\x1b]", "\x07", "\x1b[2J", "\x9b", "\r#9", "\n#9", "\n  → shell"))
    assert "\x1b" not in command("show", top).stdout


def test_open_calls_say_what_they_wait_for(show):
    @tool(approval=True)
    def pay() -> None: ...

    def count() -> int:
        return 3

    text = show(recorded(Say(calls=[Call("pay"), Call("count")]), ran(Agent(SONNET, tools=[pay, count]), "Go")))
    assert "· awaiting_approval (pay) ·" in text
    assert text.endswith("  → pay (needs approval) {}\n  → count {}\n\ntool results so far\n  ← count\n  │ 3\n")


@pytest.mark.slow
def test_a_session_that_another_process_is_running_is_shown_as_far_as_it_has_got(simulate, show):
    def script(request):
        if request.prompt == "Child":
            return Say("Slowly.", gate=provider.gate)
        return "Done." if request.turn else Call("delegate", tasks=[{"prompt": "Child"}])

    provider = simulate(script)
    with started("run", *MODEL, "-C", ".", "--max-usd", "5", "Go") as process:
        provider.wait_for_requests(2)
        text = show(data("sessions")["sessions"][0]["session_id"])
        provider.gate.set()
        assert process.wait() == 0
    assert text.count("· running · cost unknown (usage_pending)") == 2
    assert "→ delegate (no result yet)" in text
    assert text.endswith("    #1 user\n      │ Child\n")


def test_a_job_is_shown_in_its_own_state_with_its_items(simulate, show):
    simulate(lambda request: f"Re: {request.prompt}")
    job = data("jobs", "submit", *MODEL, "--max-usd", "5", "One")["job_id"]
    command("worker", "--exit-when-idle")
    text = show(job)
    assert "· completed ·" in text.splitlines()[0]
    assert text.endswith("    #2 assistant\n      │ Re: One\n")


def test_an_erased_session_keeps_its_cost_and_has_no_text(show, sessions):
    async def work(orch):
        session = await ran(Agent(SONNET), "Private")(orch)
        await session.fan_out(["Private too"])
        await orch.erase(session.id)
        return session

    top = recorded("Secret.", work)
    assert show(top).count("Its transcript has been erased.") == 2
    assert [(each["messages"], each["cost_usd"] > 0) for each in sessions(top)] == [([], True)] * 2


def test_a_damaged_transcript_is_said_to_be_and_the_others_are_still_shown(show, record, monkeypatch):
    async def work(orch):
        session = await ran(Agent(SONNET), "First")(orch)
        await (await session.spawn()).run("Second")
        return session

    monkeypatch.setenv("ORCHESTRATOR_RECORD", os.fspath(record.location))
    top = recorded("Answer.", work, record=record.location)
    record.sql("UPDATE transcripts SET body = ? WHERE session = ? AND position = 1", b"{", top)
    text = show(top, code=1)
    assert all(part in text for part in ("can't be read to the end", "│ First", "│ Second"))


def test_every_session_of_a_format_1_record_is_shown(show, sessions, record, capsys, monkeypatch):
    restore(Path(find_home()), record)
    monkeypatch.setenv("ORCHESTRATOR_RECORD", os.fspath(record.location))
    main(["sessions", "--output-format", "json"])
    listed = {each["key"]: each for each in json.loads(capsys.readouterr().out)["sessions"]}
    texts = {key: show(each["session_id"]) for key, each in listed.items()}
    assert "compacted, with loss" in texts["talk"]
    assert "(needs approval)" in texts["waiting"]
    assert "cost unknown (billing_evidence_missing)" in texts["lost"]


@pytest.mark.parametrize(("words", "told"), [(["s_none"], "No session"), (["s_0", "--depth", "-1"], "0 or more")])
def test_a_mistake_is_explained(words, told, capsys):
    assert main(["show", *words]) == 2
    assert told in capsys.readouterr().err
