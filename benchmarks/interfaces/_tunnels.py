"""An HTTP proxy on loopback, in a process of its own. Whatever host is asked for, each tunnel leads to one port."""

import asyncio
import subprocess
import sys
from contextlib import contextmanager, suppress


@contextmanager
def proxy_to(port):
    """Gives its URL."""
    command = [sys.executable, "-m", "benchmarks.interfaces._tunnels", str(port)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield f"http://user:password@127.0.0.1:{int(process.stdout.readline())}"


async def _copy(reader, writer):
    with suppress(OSError):
        while data := await reader.read(65536):
            writer.write(data)
    writer.close()


async def _serve(port):
    async def tunnel(from_client, to_client):
        assert (await from_client.readuntil(b"\r\n\r\n")).startswith(b"CONNECT ")
        from_server, to_server = await asyncio.open_connection("127.0.0.1", port)
        to_client.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
        await asyncio.gather(_copy(from_client, to_server), _copy(from_server, to_client))

    listener = await asyncio.start_server(tunnel, "127.0.0.1", 0, backlog=4096)
    print(listener.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(_serve(int(sys.argv[1])))
