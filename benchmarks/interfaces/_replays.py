"""A provider of every protocol on loopback, in a process of its own, which also acts as a gateway's clients.

The simulated provider writes the reply to a request that is new. It is then given in one write each time that request
comes. Each line on the input names a gateway, and is answered once the last request has been sent through that.
"""

import asyncio
import json
import re
import subprocess
import sys
from contextlib import contextmanager, suppress
from functools import partial
from urllib.parse import urlsplit

from benchmarks.work import WORD
from orchestrator.testing import Call, Say, SimulatedProvider

_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_FRAMING = re.compile(rb"\r\n[0-9a-f]+\r\n")
_END = b"\r\n0\r\n\r\n"


@contextmanager
def replaying(turns, words):
    """Gives the variables that lead to it, and a function that has it call a gateway."""
    command = [sys.executable, "-m", "benchmarks.interfaces._replays", str(turns), str(words)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def call(**arguments):
            print(json.dumps(arguments), file=process.stdin, flush=True)
            return int(process.stdout.readline())

        yield json.loads(process.stdout.readline()), call


def _script(turns, words, request):
    calls = [Call("find_order", number=request.turn)] if request.turn + 1 < turns else []
    return Say(WORD * words, calls=calls, chunks=words)


async def _post(connection, request):
    reader, writer = connection
    writer.write(request)
    head = await reader.readuntil(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 200 "), head + await reader.read(2000)
    return head + await reader.readuntil(_END)


class _Replays:
    def __init__(self, simulated_port, words):
        self._connect = partial(asyncio.open_connection, "127.0.0.1", limit=2**24)
        self._simulated_port, self._words = simulated_port, words
        self._replies = {}
        self._last = None

    async def answer(self, reader, writer):
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                body = await reader.readexactly(int(_LENGTH.search(head)[1]))
                if body not in self._replies:
                    connection = await self._connect(self._simulated_port)
                    self._replies[body], self._last = await _post(connection, head + body), (head, body)
                    connection[1].close()
                writer.write(self._replies[body])

    async def call(self, url, key, clients, rounds):
        """Gives the number of replies that came whole."""
        gateway, (head, body) = urlsplit(url), self._last
        path = f"/{gateway.path.split('/')[1]}{head.split()[1].decode()}"
        head = f"POST {path} HTTP/1.1\r\nhost: {gateway.netloc}\r\nauthorization: Bearer {key}\r\n"
        request = f"{head}content-length: {len(body)}\r\n\r\n".encode() + body

        async def client():
            connection = await self._connect(gateway.port)
            replies = [_FRAMING.sub(b"", await _post(connection, request)) for _ in range(rounds)]
            connection[1].close()
            return sum(reply.count(WORD.encode()) >= self._words for reply in replies)

        last = self._last
        whole = sum(await asyncio.gather(*(client() for _ in range(clients))))
        self._last = last
        return whole


async def _serve(turns, words):
    with SimulatedProvider(partial(_script, turns, words), window_tokens=10**6) as simulated:
        replays = _Replays(urlsplit(simulated.url).port, words)
        listener = await asyncio.start_server(replays.answer, "127.0.0.1", 0, backlog=4096)
        url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        print(json.dumps(simulated.environment()).replace(simulated.url, url), flush=True)
        while line := await asyncio.to_thread(sys.stdin.readline):
            print(await replays.call(**json.loads(line)), flush=True)


if __name__ == "__main__":
    asyncio.run(_serve(*map(int, sys.argv[1:])))
