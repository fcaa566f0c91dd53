"""A connection to PostgreSQL that dies at each round trip of a run in turn, before the server hears it or after."""

from contextlib import suppress
from itertools import count

import pytest

from benchmarks.interfaces._round_trips import CountingRelay
from orchestrator import Agent, RecordError
from orchestrator.testing import offline

pytestmark = pytest.mark.anyio

AGENT = Agent("anthropic:claude-sonnet-4-5")


class CuttingRelay(CountingRelay):
    """It ends the connection that makes round trip number `cut_at`. If that `is_heard`, only its answer is lost."""

    cut_at = None
    is_heard = False
    _doomed = None

    def _passed_on(self, source, target, requests):
        if source is self._doomed:
            answer = b""
            while not answer[-6:].startswith(b"Z\0\0\0\5") and (data := source.recv(2**16)):  # Ready for the next.
                answer += data
            return False
        if not (requests and self.cut_at):
            return super()._passed_on(source, target, requests)
        data = source.recv(2**16)
        self.round_trips += requests.count(data)
        if self.round_trips >= self.cut_at:
            self.cut_at, self._doomed = None, target
            if not self.is_heard:
                return False
        target.sendall(data)
        return bool(data)


@pytest.mark.slow
@pytest.mark.parametrize("is_heard", [False, True])
async def test_nothing_is_sent_without_a_hold_and_nothing_is_stored_twice(postgres, is_heard):
    held_in_time = []

    def reply(request):
        holds = postgres.sql("SELECT count(*) FROM ledger WHERE position(CAST('\"held\"' AS BYTEA) IN body) > 0")
        held_in_time.append(holds[0][0] > holds_before)
        return "Done."

    with CuttingRelay(postgres.location) as relay:
        relay.is_heard = is_heard
        async with offline(reply, record=relay.url) as orch:
            acme = await orch.allowance("acme", max_usd=100)
            for trip in count(1):
                holds_before = len((await orch.report(acme.id)).requests)
                relay.cut_at = relay.round_trips + trip
                with suppress(RecordError):
                    await (await orch.start(AGENT, allowance=acme, key=str(trip))).run("First.")
                was_cut, relay.cut_at = relay.cut_at is None, None
                session = await orch.start(AGENT, allowance=acme, key=str(trip))
                holds_before = len((await orch.report(acme.id)).requests)
                assert (await session.run("Second.")).text == "Done."
                said = [each.text for each in await session.messages()]
                assert said in ([*first, "Second.", "Done."] for first in ([], ["First."], ["First.", "Done."]))
                assert (await orch.replay(acme.id)).cost.usd == orch.provider.invoice_usd
                if not was_cut:
                    break
    assert trip > 10
    assert held_in_time and all(held_in_time)
