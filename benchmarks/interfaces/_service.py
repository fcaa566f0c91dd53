"""`orchestrator serve` in a process of its own, and a lean client for each way to hold a conversation through it."""

import asyncio
import json
import os
import subprocess
import sys
import time
from contextlib import asynccontextmanager, contextmanager
from itertools import count
from pathlib import Path
from urllib.parse import urlsplit

import httptools
import orjson

from benchmarks.contenders.ours import ROOMY_USD, make_agent
from benchmarks.work import PROMPT

SESSION_USD = "100"
_TOKEN = "not-a-real-token-" * 3
_HEAD = (
    "{} {} HTTP/1.1\r\nhost: 127.0.0.1\r\nauthorization: Bearer {}\r\n"
    "content-type: application/json\r\ncontent-length: {}\r\n\r\n"
)
_chat_numbers = count()

if _url := os.environ.get("BENCHMARK_PROVIDER"):  # In the server.
    agent = make_agent(_url)


class Server:
    """A running `orchestrator serve`."""

    def __init__(self, pid, url):
        self.pid, self.port = pid, urlsplit(url).port

    def cpu_seconds(self):
        """Of all its threads. Linux gives every process a clock, whose id is made from the process's."""
        return time.clock_gettime(~self.pid << 3 | 2)

    @asynccontextmanager
    async def connect(self):
        transport, connection = await asyncio.get_running_loop().create_connection(Connection, "127.0.0.1", self.port)
        try:
            yield connection
        finally:
            transport.close()


@contextmanager
def serving(provider_url, record=None, python=(sys.executable,)):
    """It has the cards of this process's home, and a record of its own."""
    command = [*python, "-m", "orchestrator", "serve", "--port", "0", "--output-format", "json"]
    command += ["--agent", f"{__name__}:agent", "--max-usd", SESSION_USD, "--allowance", ROOMY_USD]
    variables = {
        "BENCHMARK_PROVIDER": provider_url,
        "ORCHESTRATOR_SERVER_TOKEN": _TOKEN,
        "ORCHESTRATOR_RECORD": record or str(Path(os.environ["ORCHESTRATOR_HOME"], "served.db")),
    }
    with subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE) as process:
        try:
            yield Server(process.pid, json.loads(process.stdout.readline())["url"])
        finally:
            process.terminate()


class Connection(asyncio.Protocol):
    """One kept-alive connection, with one request at a time."""

    def connection_made(self, transport):
        self._transport, self._parser, self._answer = transport, httptools.HttpResponseParser(self), None

    def connection_lost(self, error):
        if self._answer and not self._answer.done():
            self._answer.set_exception(ConnectionError("The server closed the connection."))

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_body(self, body):
        self._pieces.append(body)

    def on_message_complete(self):
        self._answer.set_result((self._parser.get_status_code(), b"".join(self._pieces)))

    async def send(self, method, path, body=None):
        content = b"" if body is None else orjson.dumps(body)
        self._pieces, self._answer = [], asyncio.get_running_loop().create_future()
        self._transport.write(_HEAD.format(method, path, _TOKEN, len(content)).encode() + content)
        status, answer = await self._answer
        assert status < 300, answer
        return answer

    async def events(self, path, body):
        lines = (await self.send("POST", path, body)).split(b"\n")
        return [orjson.loads(line[6:]) for line in lines if line.startswith(b"data: {")]


@asynccontextmanager
async def through_runs(server):
    """Gives a function that takes a turn of a new session, and gives the text that was streamed."""

    async def ask():
        events = await connection.events(f"/sessions/{session['id']}/runs", {"prompt": PROMPT, "mode": "stream"})
        assert events[-1]["result"]["outcome"] == "completed", events[-1]
        return "".join(event["text"] for event in events if event["type"] == "text_delta")

    async with server.connect() as connection:
        session = orjson.loads(await connection.send("POST", "/sessions", {}))
        yield ask


@asynccontextmanager
async def through_chat(server):
    """Likewise. It posts the whole chat with each turn, as `useChat` does."""
    chat_id, messages = f"chat{next(_chat_numbers)}", []

    async def ask():
        messages.append({"id": f"m{len(messages)}", "role": "user", "parts": [{"type": "text", "text": PROMPT}]})
        chunks = await connection.events("/chat", {"id": chat_id, "messages": messages, "trigger": "submit-message"})
        assert chunks[-1]["messageMetadata"]["outcome"] == "completed", chunks[-1]
        text = "".join(chunk["delta"] for chunk in chunks if chunk["type"] == "text-delta")
        parts = [{"type": "step-start"}, {"type": "text", "text": text, "state": "done"}]
        metadata = chunks[-1]["messageMetadata"]
        messages.append({"id": chunks[0]["messageId"], "role": "assistant", "parts": parts, "metadata": metadata})
        return text

    async with server.connect() as connection:
        yield ask
