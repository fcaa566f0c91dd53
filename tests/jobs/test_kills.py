"""Batches through `kill -9`. BATCH_ITEMS and BATCH_KILLS set the size, and `pytest -s` shows the figures."""

import os
import time
from collections import Counter
from contextlib import ExitStack

import pytest

from orchestrator.testing import Cut, RateLimit, Say
from tests.cli.process import command, data, read_until, started
from tests.jobs.batches import echo, results, submit_file, tickets

pytestmark = pytest.mark.slow

ITEMS = int(os.environ.get("BATCH_ITEMS", 160))
KILLS = int(os.environ.get("BATCH_KILLS", 2))


@pytest.mark.timeout(900)
def test_a_batch_finishes_through_kills_rate_limits_and_cut_streams(simulate, record, monkeypatch):
    burst = range(ITEMS // 3, ITEMS // 3 + ITEMS // 20)
    steps, burst_times = [], []

    def script(request):
        step = Say(echo(request), output_tokens=200, delay_seconds=0.05)
        if len(steps) in burst:
            # It also ends with time: after repeated losses workers send too little to use a count up.
            burst_times.append(time.monotonic())
            if len(burst_times) <= 4 or burst_times[-1] < burst_times[0] + 5:
                step = RateLimit(0.2) if len(steps) % 4 else Cut("par", output_tokens=200)
        steps.append(type(step).__name__)
        return step

    monkeypatch.setenv("ORCHESTRATOR_RECORD", record.location)
    provider = simulate(script, write_off_lost=True)
    job_id, began = submit_file(ITEMS, "--max-usd", "200", "--concurrency", "16"), time.monotonic()
    # For each item that was finished at a kill, how many requests the provider had had by then.
    finished_by = {}
    with ExitStack() as stack:
        workers = [stack.enter_context(started("worker", "--concurrency", "8")) for _ in range(2)]
        for kill in range(KILLS):
            provider.wait_for_requests(ITEMS * (kill + 1) // (KILLS + 1), 240)
            workers.pop(0).kill()
            keys = record.sql("SELECT key FROM job_items WHERE state = 'completed'")
            finished_by = dict.fromkeys((key for (key,) in keys), len(provider.requests)) | finished_by
            workers.append(stack.enter_context(started("worker", "--concurrency", "8")))
        job = data("jobs", "watch", job_id)
    seconds = time.monotonic() - began

    lines, requests = results(job_id), provider.requests
    assert [(line["key"], line["text"]) for line in lines] == [(k, f"done: {p}") for k, p in tickets(ITEMS).items()]
    last_asked = {request.prompt: number for number, request in enumerate(requests)}
    assert finished_by and all(last_asked[f"ticket {key[1:]}"] < count for key, count in finished_by.items())
    assert job["usage"]["output_tokens"] == 200 * ITEMS, "exactly one reply of each item is booked"
    assert job["known_usd"] < provider.invoice_usd <= job["upper_bound_usd"] <= 200
    assert job["cost_reason"] == "billing_evidence_missing"
    kinds = Counter(steps)
    assert kinds["RateLimit"] and kinds["Cut"]
    print(
        f"\n{ITEMS} items, {KILLS} kills, {seconds:.0f} s: {dict(kinds)}, "
        f"known {job['known_usd']}, invoice {provider.invoice_usd}, upper bound {job['upper_bound_usd']}"
    )


def test_on_an_ordinary_card_the_first_kill_stops_the_job_until_reconcile(simulate):
    provider = simulate(lambda request: Say(echo(request), gate=provider.gate))
    job_id = submit_file(6, "--max-usd", "5", "--concurrency", "2")
    with started("worker"):
        provider.wait_for_requests(2)
    provider.gate.set()
    with started("worker") as worker:
        read_until(worker.stderr, "orchestrator reconcile")
        paused = data("jobs", "watch", job_id, code=4)
        assert (paused["counts"], len(provider.requests)) == ({"queued": 6}, 2)
        command("reconcile", paused["session_id"], "--write-off", "--yes")
        job = data("jobs", "watch", job_id)
    assert (job["counts"], len(provider.requests)) == ({"completed": 6}, 8)
    assert job["known_usd"] < provider.invoice_usd <= job["upper_bound_usd"]
