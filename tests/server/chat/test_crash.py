"""A chat whose worker is killed in mid-answer."""

import httpx2
import pytest

from orchestrator.testing import Say, SimulatedProvider
from tests.server.chat.sdk import shown
from tests.server.serving import LONG_TEXT, PATIENCE_SECONDS
from tests.server.test_tenant_service import example

__all__ = ["example"]


@pytest.mark.slow
def test_the_page_is_told_and_the_answer_goes_on(example, gate):
    hello = {"id": "m1", "role": "user", "parts": [{"type": "text", "text": "Hello."}]}
    headers = {"Authorization": "Bearer " + "acme" * 4}
    with (
        SimulatedProvider([Say(LONG_TEXT, gate=gate), "Hi."]) as provider,
        example(provider, "uvicorn", 1) as server,
        httpx2.Client(base_url=server.url, headers=headers, trust_env=False, timeout=PATIENCE_SECONDS) as http,
    ):
        with http.stream("POST", "/chat", json={"id": "chat", "messages": [hello]}) as response:
            assert any("word1" in line for line in response.iter_lines())
        server.process.kill()
        server.restart()
        gate.set()

        resumed = http.get("/chat/chat/stream").text
        assert '"errorText":"The run\'s process stopped. To go on, try again."' in resumed and "word1" not in resumed
        messages = http.get("/chat/chat").json()["messages"]
        assert messages[-1]["metadata"]["outcome"] == "aborted"
        assert '"finishReason":"stop"' in http.post("/chat", json={"id": "chat", "messages": messages}).text
        chat = http.get("/chat/chat").json()
        assert (shown(chat["messages"]), chat["cost"]["cost_usd"]) == ([["Hello."], ["Hi."]], None)
