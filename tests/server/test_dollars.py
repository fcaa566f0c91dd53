"""Every dollar that the service shows is the verified ledger's, and a limit that is left out raises none."""

import json
from decimal import Decimal

import pytest

from orchestrator.server import Caller
from orchestrator.testing import Cut, Say
from tests.record.records import Stored
from tests.server.serving import workers

pytestmark = pytest.mark.anyio

REPLY = Say("Hi.", input_tokens=1_000, output_tokens=100)
REPLY_USD = Decimal("0.0045")
UNVERIFIED = {
    "cost_usd": None,
    "cost_status": "unknown",
    "cost_reason": "unverified_record",
    "known_usd": 0,
    "upper_bound_usd": None,
    "max_usd": None,
}


@pytest.fixture
def opened(tmp_path, record):
    return lambda script, **options: workers(tmp_path, script, orchestrator={"record": record.location}, **options)


def rewrite(record: Stored, table, column, change):
    for (body,) in record.sql(f"SELECT {column} FROM {table}"):
        changed = b"\n".join(map(change, bytes(body).split(b"\n")))
        record.sql(f"UPDATE {table} SET {column} = ? WHERE {column} = ?", changed, bytes(body))


def rewrite_copies(record, change):
    rewrite(record, "runs", "ending", change)
    rewrite(record, "run_events", "body", change)


def dearer(event):
    return event.replace(b"0.0045", b"99")


def unsealed(event):
    """As an earlier release stored it."""
    fields = json.loads(event)
    fields.pop("seal", None)
    fields.get("result", {}).pop("warnings", None)
    return json.dumps(fields).encode()


async def shown(client, run):
    """The run's result by every way that reads it from the record, and its replies' costs."""
    path, session = f"/runs/{run['id']}", f"/sessions/{run['session_id']}"
    listed = [each for each in (await client.get(f"{session}/runs"))["runs"] if each["id"] == run["id"]]
    views = [await client.get(path), await client.post(f"{path}/cancel"), *listed]
    events = await client.events(run["id"])
    assert not any("seal" in event.data for event in events)
    results = [each["result"] for each in (*views, events[-1].data)]
    assert results[1:] == results[:1] * 3
    return results[0], [event.data["cost_usd"] for event in events if event.name == "replied"]


async def test_a_run_keeps_the_figures_that_it_ended_with(opened):
    async with opened(REPLY) as (_, client):
        session = await client.session()
        runs = [await client.post(f"{session}/runs", prompt="Hello.") for _ in range(2)]
    async with opened([]) as (_, client):
        assert [await shown(client, run) for run in runs] == [(run["result"], [REPLY_USD]) for run in runs]
        assert [run["result"]["cost_usd"] for run in runs] == [REPLY_USD, 2 * REPLY_USD]


@pytest.mark.parametrize("damage", ["copy", "ledger", "key"])
async def test_an_edited_row_or_another_key_gives_no_figure(opened, record, tmp_path, damage):
    async with opened(REPLY) as (_, client):
        run = await client.post(f"{await client.session()}/runs", prompt="Hello.")
    if damage == "copy":
        rewrite_copies(record, dearer)
    elif damage == "ledger":
        rewrite(record, "ledger", "body", lambda entry: entry.replace(b":4500,", b":1,"))
    else:
        (tmp_path / "hmac.key").write_text("k" * 32)
    async with opened([]) as (_, client):
        result, replies = await shown(client, run)
    assert ({name: result[name] for name in UNVERIFIED}, replies) == (UNVERIFIED, [None])
    assert result["text"] == "Hi."


async def test_a_repeated_key_gives_no_edited_figure(opened, record):
    async with opened(REPLY) as (_, client):
        session = await client.session()
        await client.post(f"{session}/runs", prompt="Hello.", key="once")
        rewrite_copies(record, dearer)
        for mode in ("wait", "background"):
            again = await client.post(f"{session}/runs", prompt="Hello.", key="once", mode=mode)
            assert again["result"]["cost_reason"] == "unverified_record"


async def test_another_runs_sealed_result_does_not_verify(opened, record):
    async with opened(REPLY) as (_, client):
        session = await client.session()
        first, second = [await client.post(f"{session}/runs", prompt="Hello.") for _ in range(2)]
        moved = "UPDATE runs SET ending = (SELECT ending FROM runs WHERE id = ?) WHERE id = ?"
        record.sql(moved, first["id"], second["id"])
        assert (await shown(client, second))[0]["cost_reason"] == "unverified_record"


async def test_a_result_with_no_seal_takes_the_ledgers_figures(opened, record):
    async with opened(REPLY) as (_, client):
        run = await client.post(f"{await client.session()}/runs", prompt="Hello.")
        rewrite_copies(record, lambda event: unsealed(dearer(event)))
        assert await shown(client, run) == (run["result"], [None])


@pytest.mark.parametrize("ending", [b"{", b"[]", b'{"type":"finished","result":99}'])
async def test_a_result_that_cannot_be_read_is_an_unverified_record(opened, record, ending):
    async with opened(REPLY) as (_, client):
        run = await client.post(f"{await client.session()}/runs", prompt="Hello.")
        rewrite(record, "runs", "ending", lambda _: ending)
        assert await client.refusal("GET", f"/runs/{run['id']}") == (500, "unverified_record")


async def test_a_cost_that_was_unknown_is_shown_as_it_was_settled(opened):
    async with opened(Cut("Half")) as (_, client):
        run = await client.post(f"{await client.session()}/runs", prompt="Hello.")
        assert (await shown(client, run))[0] == run["result"]
        await client.service.orchestrator.reconcile(run["session_id"], not_billed=True)
        result, _ = await shown(client, run)
        assert (result["outcome"], result["cost_usd"]) == ("cost_unknown", 0)


async def test_an_edited_loss_gives_no_bound(opened, record):
    async def bounds(run):
        return [event.data["bound_usd"] for event in await client.events(run["id"]) if event.name == "request_lost"]

    async with opened(Cut("Half")) as (_, client):
        run = await client.post(f"{await client.session()}/runs", prompt="Hello.")
        assert await bounds(run) == [run["result"]["upper_bound_usd"]]
        rewrite_copies(record, lambda event: event.replace(b'"bound_usd":0.', b'"bound_usd":9.'))
    async with opened([]) as (_, client):
        assert await bounds(run) == [None]


async def test_a_run_that_was_refused_for_want_of_a_card_never_looks_free(tmp_path):
    async with workers(tmp_path, []) as (provider, client):
        provider.prices = {}
        run = await client.post(f"{await client.session()}/runs", prompt="Hello.")
        assert (await shown(client, run))[0]["cost_reason"] == "no_verified_rate_card"


@pytest.mark.parametrize(("recorded", "service", "limit"), [(5, None, 5), (50, None, 20), (5, 20, 20)])
async def test_only_an_amount_that_is_named_raises_an_allowance(tmp_path, recorded, service, limit):
    async with workers(tmp_path, [], authenticate=lambda _: Caller("ada", allowance=recorded)) as (_, client):
        await client.get("/cost")
    async with workers(tmp_path, [], **{"allowance": service} if service else {}) as (_, client):
        assert (await client.get("/cost"))["allowance"]["max_usd"] == limit
        assert (await client.calling_as("new").get("/cost"))["allowance"]["max_usd"] == 20
