"""A lean Chat Completions server on loopback. It runs in a process of its own, so its CPU is nobody's.

Each line on its input is a new script, and is answered with the invoice for the last one.
"""

import asyncio
import gc
import json
import re
import ssl
import subprocess
import sys
from dataclasses import asdict, dataclass
from functools import cache

from benchmarks.work import INPUT_USD, OUTPUT_USD, WORD, WORDS

_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_MODEL = re.compile(rb'"model": *"([^"]+)"')
_CAP = re.compile(rb'"max(?:_completion)?_tokens": *(\d+)')


@dataclass
class Script:
    """How the provider answers. It bills each request in full as it arrives, up to the output cap that it carries.

    No reply starts until `gather` requests wait. Every `cut_every`th reply is cut before its usage.
    """

    turns: int = 1
    pace_seconds: float = 0
    gather: int = 1
    cut_every: int = 0
    output_tokens: int = 50
    output_usd: int = OUTPUT_USD
    omits_usage: bool = False


@dataclass
class Invoice:
    requests: int = 0
    microusd: int = 0
    most_at_once: int = 0


class LoopbackProvider:
    """With a `certificate`, which is a PEM file that also has its key, it speaks TLS."""

    def __init__(self, certificate=None):
        self._certificate = certificate

    def __enter__(self):
        command = [sys.executable, "-m", "benchmarks.provider", *filter(None, [self._certificate])]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.port = int(self._process.stdout.readline())
        self.url = f"{'https' if self._certificate else 'http'}://127.0.0.1:{self.port}/v1"
        return self

    def __exit__(self, *error):
        self._process.communicate()

    def follow(self, **script) -> Invoice:
        """Gives the invoice since the last call."""
        print(json.dumps(script), file=self._process.stdin, flush=True)
        return Invoice(**json.loads(self._process.stdout.readline()))


def _chunk(data: bytes) -> bytes:
    return b"%x\r\ndata: %b\n\n\r\n" % (len(data) + 8, data)


def _event(model: bytes, **fields) -> bytes:
    common = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1750000000, "model": model.decode()}
    return _chunk(json.dumps(common | fields, separators=(",", ":")).encode())


@cache
def _content(model: bytes, turn: int, stop: str | None) -> list[bytes]:
    def delta(finish_reason=None, **delta):
        return _event(model, choices=[{"index": 0, "delta": delta, "finish_reason": finish_reason}])

    text = [_HEAD + delta(role="assistant", content=WORD), *[delta(content=WORD)] * (WORDS - 1)]
    if stop:
        return [*text, delta(content=""), delta(stop)]
    function = {"name": "find_order", "arguments": json.dumps({"number": turn})}
    call = {"index": 0, "id": f"call_{turn}", "type": "function", "function": function}
    return [*text, delta(tool_calls=[call]), delta("tool_calls")]


class _Server:
    def __init__(self):
        self.script, self.invoice = Script(), Invoice()
        self._gathered = []
        self._open = 0

    def take(self, transport, body):
        script, invoice = self.script, self.invoice
        model, turn, tokens = _MODEL.search(body)[1], body.count(b'"tool_call_id"') + 1, len(body) // 4
        output_tokens = min([script.output_tokens, *map(int, _CAP.findall(body))])
        stop = "length" if output_tokens < script.output_tokens else "stop" if turn >= script.turns else None
        self._open += 1
        invoice.requests += 1
        invoice.microusd += tokens * INPUT_USD + output_tokens * script.output_usd
        invoice.most_at_once = max(invoice.most_at_once, self._open)
        usage = {"prompt_tokens": tokens, "completion_tokens": output_tokens}
        usage["total_tokens"] = tokens + output_tokens
        end = b"" if script.omits_usage else _event(model, choices=[], usage=usage)
        content = _content(model, turn, stop)
        is_cut = script.cut_every and invoice.requests % script.cut_every == 0
        chunks = content[:WORDS] if is_cut else [*content, end + _chunk(b"[DONE]") + b"0\r\n\r\n"]
        self._gathered.append((transport, chunks, is_cut))
        if len(self._gathered) >= script.gather:
            for transport, chunks, is_cut in self._gathered:
                self._write(transport, chunks if script.pace_seconds else [b"".join(chunks)], 0, is_cut)
            self._gathered.clear()

    def _write(self, transport, chunks, index, is_cut):
        if not transport.is_closing():
            transport.write(chunks[index])
        if index + 1 < len(chunks):
            later = asyncio.get_running_loop().call_later
            later(self.script.pace_seconds, self._write, transport, chunks, index + 1, is_cut)
            return
        self._open -= 1
        if is_cut:
            transport.close()


class _Connection(asyncio.Protocol):
    def __init__(self, server):
        self._server = server
        self._unread = b""

    def connection_made(self, transport):
        self._transport = transport

    def data_received(self, data):
        self._unread += data
        head, found, body = self._unread.partition(b"\r\n\r\n")
        if found and head.startswith(b"GET "):  # LiteLLM asks for the list of models.
            self._unread = b""
            self._transport.write(b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n")
        elif found and len(body) >= int(_LENGTH.search(head)[1]):
            self._unread = b""
            self._server.take(self._transport, body)


async def _serve(certificate=None):
    server, loop, tls = _Server(), asyncio.get_running_loop(), None
    if certificate:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(certificate)
    listener = await loop.create_server(lambda: _Connection(server), "127.0.0.1", 0, backlog=4096, ssl=tls)
    print(listener.sockets[0].getsockname()[1], flush=True)
    while line := await asyncio.to_thread(sys.stdin.readline):
        invoice, server.invoice, server.script = server.invoice, Invoice(), Script(**json.loads(line))
        print(json.dumps(asdict(invoice)), flush=True)


if __name__ == "__main__":
    gc.set_threshold(50_000, 20, 100)
    asyncio.run(_serve(*sys.argv[1:]))
