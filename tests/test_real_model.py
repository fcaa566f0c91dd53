"""The main job through the real command, on a real model, over each protocol that llama.cpp speaks."""

from decimal import Decimal
from pathlib import Path

import pytest

from tests.cli.process import command, data, parsed, read_until, started
from tests.parts import llama_server

FILES = sorted(path for path in (Path(__file__).parent.parent / "actors").rglob("*.py") if path.stat().st_size > 500)
RATES = {"input": 1, "cache_read": 1, "cache_write": 1, "output": 20}
GROUP_USD = Decimal("0.005")


def price(usage):
    return Decimal(sum(usage[f"{name}_tokens"] * rate for name, rate in RATES.items())).scaleb(-6)


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(("provider", "path"), [("anthropic", ""), ("openai", "/v1"), ("openai-chat", "/v1")])
def test_a_ceiling_stops_a_fan_out_and_closes_when_the_server_dies(provider, path):
    with llama_server(parallel=2, context=4096) as server:
        route = [f"{provider}:smollm2", "--base-url", server.url + path]
        rates = [f"--{name.replace('_', '-')}={rate}" for name, rate in RATES.items()]
        command("rates", "sign", *route, *rates, "--context-window", "2048", "--yes")

        settings = ["--model", *route, "--temperature", "0", "--max-output-tokens", "100"]
        first = data("run", "Complete this: The capital of France is", *settings, "--max-usd", "0.10")
        assert "Paris" in first["text"]
        session = first["session_id"]

        prompts = [f"Say in one sentence what {file.name} is for:\n{file.read_text()[:160]}" for file in FILES]
        results = data("fork", session, *prompts, "--max-output-tokens", "30", "--max-usd", str(GROUP_USD), code=3)[
            "results"
        ]
        answered = [result for result in results if result["text"]]
        assert 3 <= len(answered) < len(FILES)
        assert {result["reason"] for result in results if not result["text"]} == {"max_usd"}
        assert [result["cost_usd"] for result in results] == [price(result["usage"]) for result in results]
        spent = sum(result["cost_usd"] for result in results)
        assert GROUP_USD / 2 < spent <= GROUP_USD
        assert data("replay", session)["cost_usd"] == first["cost_usd"] + spent

        story = ["Tell a very long story about a dragon.", "--max-output-tokens", "1000"]
        known = first["cost_usd"] + spent
        for _ in range(3):  # If this process stalls, the story can end before the kill.
            with started("resume", session, *story, "--output-format", "stream-json") as process:
                read_until(process.stdout, '"text_delta"')
                server.process.kill()
                cut = parsed(process.stdout.readlines()[-1])["result"]
                code = process.wait()
            server.restart()
            if cut["cost_usd"] is None:
                break
            known = cut["cost_usd"]
        assert code == 4
        assert (cut["outcome"], cut["reason"], cut["cost_usd"]) == ("cost_unknown", "billing_evidence_missing", None)

        # The server is back, so only the closed ceiling can be what refuses this.
        [refused] = data("fork", session, "Are you there?", code=4)["results"]
        assert (refused["stopped_by"], refused["cost_usd"]) == (session, 0)

    replayed = data("replay", session, code=4)
    assert replayed["verified"]
    assert (replayed["cost_reason"], replayed["known_usd"]) == ("billing_evidence_missing", known)
    assert replayed["known_usd"] < replayed["upper_bound_usd"] == cut["upper_bound_usd"] <= Decimal("0.10")
    assert data("replay", session, "--no-trust", code=4)["cost_reason"] == "unverified_record"
