"""What each format stored must open in every later release. Change the code to keep these passing, never a fixture."""

import shutil
import sqlite3
import subprocess
from contextlib import closing
from decimal import Decimal

import pytest

from actors.errors import NoVerifiedCard
from orchestrator import Memory, Usage
from orchestrator.pricing.cards import load_pricing
from orchestrator.pricing.keys import load_trust
from orchestrator.pricing.rates_file import find_rates
from orchestrator.testing import offline
from tests.cli.process import quick_command
from tests.stored.restoring import fixture, restore
from tests.stored.write import MODEL, model, support

REPLY_USD = Decimal("0.0045")
LOST_BOUND_USD = Decimal("0.018894")
# When each fixture's card ends, and how its digest begins.
CARDS = {1: (1_798_757_459_806, "3c7547ad138e8371"), 2: (1_798_918_597_784, "e8b8feaaa9b82ec3")}


@pytest.fixture(params=CARDS)
def version(request):
    return request.param


@pytest.fixture
def home(tmp_path, version):
    return shutil.copytree(fixture(version), tmp_path / "home")


@pytest.fixture
async def orch(tmp_path, record, version):
    """Its provider has an endpoint and a card of its own. The stored card has expired."""
    async with offline(model, home=restore(tmp_path / "home", record, version), record=record.location) as orch:
        yield orch


@pytest.fixture
async def ids(orch):
    return {session.key: session.id for session in await orch.sessions()}


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("key", "state", "replies", "unknown_usd"),
    [
        ("talk", "completed", 45, 0),
        ("lost", "cost_unknown", 1, LOST_BOUND_USD),
        ("written-off", "cost_unknown", 1, LOST_BOUND_USD),
        ("attested", "cost_unknown", 2, 0),
        ("refunded", "completed", 2, 0),
        ("waiting", "awaiting_approval", 1, 0),
    ],
)
async def test_a_session_lists_and_replays_to_its_exact_cost(orch, key, state, replies, unknown_usd):
    [listed] = [session for session in await orch.sessions() if session.key == key]
    replay = await orch.replay(listed.id)

    assert (listed.state, listed.cost, replay.problem) == (state, replay.cost, None)
    assert replay.usage == Usage(input_tokens=1_000 * replies, output_tokens=100 * replies)
    assert replay.cost.reason == ("billing_evidence_missing" if unknown_usd else None)
    assert replay.cost.known_usd == REPLY_USD * replies
    assert replay.cost.upper_bound_usd == REPLY_USD * replies + unknown_usd


@pytest.mark.anyio
async def test_a_compacted_session_goes_on_from_its_summary_and_its_checkpoint(orch, ids, version):
    with closing(sqlite3.connect(f"{(fixture(version) / 'record.db').as_uri()}?immutable=1", uri=True)) as stored:
        assert stored.execute("SELECT DISTINCT tree FROM checkpoints").fetchall() == [(ids["talk"],)]
    talk = await orch.resume(ids["talk"])
    assert [message.text[:20] for message in await talk.messages()] == [
        *("First: 日本語.", "Noted: First: 日本語."),
        *("A long story. A long", "The story so far."),
        *("Last.", "Noted: Last."),
    ]

    result = await talk.run("More.")

    assert (result.text, result.cost_usd, result.max_usd) == ("Noted: More.", REPLY_USD * 46, Decimal("1.50"))
    [request] = orch.provider.requests
    sent = "".join(message.text for message in request.messages)
    assert request.system == "Be brief."
    assert "The story so far." in sent and "Noted: First" not in sent
    assert (await orch.replay(talk.id)).cost.usd == REPLY_USD * 46


@pytest.mark.anyio
async def test_a_fork_is_found_by_its_key_with_its_history_and_ceiling(orch, ids):
    talk = await orch.resume(ids["talk"])
    fork = await talk.fork(key="fork")

    assert (fork.created, fork.max_usd, len(await talk.children())) == (False, Decimal("0.50"), 41)
    assert (await fork.run("More.")).cost_usd == REPLY_USD * 2
    assert [message.text for message in orch.provider.requests[0].messages] == [
        *("First: 日本語.", "Noted: First: 日本語.", "Aside.", "Noted: Aside.", "More.")
    ]


@pytest.mark.anyio
async def test_a_loss_keeps_its_ceiling_closed_until_it_is_attested_under_the_expired_card(orch, ids):
    session = await orch.resume(ids["lost"])
    assert ((await session.run("More.")).outcome, len(orch.provider.requests)) == ("cost_unknown", 0)

    await orch.reconcile(session.id, usage=Usage(input_tokens=1_000, output_tokens=100))

    assert (await session.run("More.")).cost_usd == REPLY_USD * 3


@pytest.mark.anyio
async def test_a_write_off_still_counts_and_leaves_its_ceiling_open(orch, ids):
    session = await orch.resume(ids["written-off"])

    assert (await session.run("More.")).outcome == "completed"
    assert (await session.ceilings())[0].spent_usd == REPLY_USD * 2 + LOST_BOUND_USD


@pytest.mark.anyio
async def test_an_allowance_is_listed_takes_children_and_can_be_erased(orch, ids, version):
    await orch.allowance("ann", max_usd=1, parent="acme")
    listed = [(each.key, each.parent, each.max_usd, each.on_loss) for each in await orch.allowances(under="acme")]
    assert listed == [("acme", None, 25, "close" if version == 1 else "count"), ("ann", "acme", 1, "count")]
    assert ids["waiting"] in (await orch.erase("allowance:acme", purge=False)).session_ids


@pytest.mark.anyio
async def test_a_waiting_call_is_approved_under_its_allowance(orch, ids):
    refunded = await (await orch.resume(ids["refunded"], support)).run()
    assert (refunded.text, refunded.tier, len(orch.provider.requests)) == ("Refunded $700.", "untrusted", 0)
    [approval] = await orch.approvals(ids["waiting"])
    assert (approval.tool, approval.arguments.replace(" ", "")) == ("give_refund", '{"dollars":700}')

    await orch.decide(approval, approve=True)
    session = await orch.resume(ids["waiting"], support)

    assert (await session.run()).text == "Refunded $700."
    assert [(each.id, each.max_usd) for each in await session.ceilings()] == [
        (session.id, Decimal("0.50")),
        ("allowance:acme", 25),
    ]
    assert (await orch.report("allowance:acme")).cost.usd == REPLY_USD * 4


@pytest.mark.anyio
async def test_a_job_is_finished_without_redoing_an_item(orch):
    [job] = [each for each in await orch.jobs.list() if each.key == "night"]
    assert (job.key, job.max_usd, job.cost_usd) == ("night", 5, REPLY_USD * 2)
    assert [item.state async for item in orch.jobs.results(job.job_id)] == ["completed", "awaiting_approval", "queued"]

    await orch.decide(*await orch.approvals(job.session_id), approve=True)
    await orch.jobs.work(agents={"support": support}, until_idle=True)

    texts = {item.key: item.result.text async for item in orch.jobs.results(job.job_id)}
    assert texts == {"done": "Noted: Thanks.", "waiting": "Refunded $700.", "queued": "Noted: Later."}
    assert ((await orch.jobs.get(job.job_id)).cost_usd, len(orch.provider.requests)) == (REPLY_USD * 4, 2)


@pytest.mark.anyio
async def test_notes_are_recalled_in_their_scope_and_tier(home):
    acme, other = (Memory(home / "memory.db", scope) for scope in ("acme", "other"))
    await acme.save("Acme wants a refund in a week.")

    assert [(note.text, note.tier) for note in await other.search("zahlt refund")] == [("Größe zählt.", "untrusted")]
    assert [note.text for note in await acme.search("cheques refund")] == [
        "Refunds to Acme go by cheque.",
        "Acme wants a refund in a week.",
    ]


def test_the_card_verifies_and_admits_until_the_moment_it_expires(home, version):
    [card] = [signed.card for signed in find_rates(home, {}).read()]
    pricing = load_pricing(home, load_trust(home, {}), {})

    assert (card.route.name, card.valid_until_ms) == (MODEL, CARDS[version][0])
    assert pricing.terms(card.route, card.valid_until_ms - 1).card_digest[:16] == CARDS[version][1]
    with pytest.raises(NoVerifiedCard, match="expired"):
        pricing.terms(card.route, card.valid_until_ms)


def make_newer(path):
    statements = {"record.db": "UPDATE record_format SET version = 3", "memory.db": "PRAGMA user_version = 2"}
    if path.name in statements:
        with closing(sqlite3.connect(path, isolation_level=None)) as database:
            database.execute(statements[path.name])
    else:
        path.write_text(path.read_text().replace('"version": 1', '"version": 3', 1).replace("1-", "2-", 1))


SIGN = "rates sign groq:model --input 1 --output 2 --context-window 8192 --yes"


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("record.db", "sessions"),
        ("rates.json", "rates list"),
        ("rates.json", SIGN),
        ("rates.json", "rates rotate signing --yes"),
        ("hmac.key", "sessions"),
        ("hmac.key", "rates rotate hmac --yes"),
        ("public.key", "sessions"),
        ("public.key", "rates rotate signing --yes"),
        ("signing.key", SIGN),
        ("signing.key", "rates rotate signing --yes"),
        ("memory.db", "memory list"),
        ("memory.db", "memory delete --all --scope acme"),
    ],
)
@pytest.mark.parametrize("version", [1])
def test_a_file_from_a_newer_release_is_refused_and_nothing_is_touched(home, name, command):
    make_newer(home / name)
    before = {path.name: path.read_bytes() for path in home.iterdir()}

    ran = subprocess.run([*quick_command(), *command.split()], capture_output=True, text=True)

    assert ran.returncode in (1, 2)
    assert name in ran.stderr and "Upgrade" in ran.stderr and "Traceback" not in ran.stderr, ran.stderr
    assert {name: (home / name).read_bytes() for name in before} == before
