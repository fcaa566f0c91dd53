"""examples/overnight_batch.py, through the night and the morning that its docstring describes."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from orchestrator.testing import Call, Cut, RateLimit, SimulatedProvider

EXAMPLE = Path(__file__).parents[2] / "examples" / "overnight_batch.py"
REFUNDS = {3: 20, 11: 700, 12: 9_000}
TICKETS = 40


def lines_of(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.mark.slow
def test_large_refunds_wait_for_the_morning_and_nothing_is_done_twice(tmp_path):
    faults = {20: Cut("{"), 21: RateLimit(0)}

    def model(request):
        order = int(re.search(r"Order (\d+)", request.first_prompt)[1])
        if order in faults:
            return faults.pop(order)
        if order in REFUNDS and not request.tool_results:
            return Call("give_refund", order=order, dollars=REFUNDS[order])
        denied = any(result.text != "Refunded." for result in request.tool_results)
        return json.dumps({"status": "escalated" if denied else "solved", "reply": f"About order {order}."})

    tickets = [json.dumps({"id": f"T-{order}", "text": f"Order {order} is late."}) for order in range(TICKETS)]
    (tmp_path / "tickets.jsonl").write_text("\r\n".join(tickets) + "\r\n\r\n", encoding="utf-8-sig")
    with SimulatedProvider(model) as provider:

        def run(*arguments, code=0):
            environment = os.environ | provider.environment()
            command = [sys.executable, *arguments]
            ran = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
            assert ran.returncode == code, ran.stderr
            return ran

        run("-m", "orchestrator", "rates", "sign", "anthropic:claude-haiku-5-5", "--write-off-lost", "--yes")
        night = run(EXAMPLE, "tickets.jsonl", code=5)

        states = {line["id"]: line["state"] for line in lines_of(night.stdout) if line["state"] != "completed"}
        assert states == {"T-11": "awaiting_approval", "T-12": "awaiting_approval"}
        assert lines_of((tmp_path / "refunds.jsonl").read_text()) == [{"order": 3, "dollars": 20}]
        assert len(provider.requests) == TICKETS + 3  # two retries, and the turn after the small refund

        waiting = re.findall(r"Waiting: (\S+) give_refund '(.*)'", night.stderr)
        approvals = {json.loads(arguments)["dollars"]: approval for approval, arguments in waiting}
        run("-m", "orchestrator", "approvals", "approve", approvals[700])
        run("-m", "orchestrator", "approvals", "deny", approvals[9_000])
        morning = run(EXAMPLE, "tickets.jsonl")

    assert [line["answer"] for line in lines_of(morning.stdout)] == [
        {"status": "escalated" if order == 12 else "solved", "reply": f"About order {order}."}
        for order in range(TICKETS)
    ]
    assert [refund["dollars"] for refund in lines_of((tmp_path / "refunds.jsonl").read_text())] == [20, 700]
    assert len(provider.requests) == TICKETS + 5
