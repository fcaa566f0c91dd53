"""The connection to one MCP server. One task owns it, and opens it again when a call finds it broken."""

import contextlib
import logging
import os
import re
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import IO, Any, TextIO, cast

import anyio
import httpx2
from anyio.abc import TaskGroup
from anyio.streams.memory import MemoryObjectReceiveStream
from mcp import Client, MCPError, StdioServerParameters, stdio_client, types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from orchestrator import log
from orchestrator.mcp.description import McpUnavailable, ServerDescription
from orchestrator.mcp.scripts import check_scripts
from orchestrator.redaction import Secrets, keep_from_logs
from orchestrator.task_groups import first_cause
from orchestrator.threads import in_tool_thread
from orchestrator.tools.tool import ToolError

_MAX_TOOLS = 1000
_MAX_LOG_BYTES = 1024 * 1024
_LISTEN_AGAIN_SECONDS = 30
_QUIET_SECONDS = 30 * 24 * 3600  # The library would drop an SSE stream that is idle for five minutes.
_RUNS_FROM_FOLDER = re.compile(r"(?:python[\d.]*(?: -\w+)* -[A-Za-z]*[mc]|\brun -m) ")

# With no handler, Python prints the library's tracebacks, and a server's raw text in them, on the terminal.
logging.getLogger("mcp").addHandler(logging.NullHandler())


@dataclass(slots=True)
class _Link:
    """One attempt to connect, and the life of that connection."""

    settled: anyio.Event = field(default_factory=anyio.Event)
    broken: anyio.Event = field(default_factory=anyio.Event)
    stale: anyio.Event = field(default_factory=anyio.Event)
    client: Client | None = None
    failure: str = "it is closed"
    status: int | None = None


class Connection:
    """The connection to one server, which any task may call through."""

    def __init__(self, server: ServerDescription, tasks: TaskGroup, log: IO[bytes]) -> None:
        self.tools: list[types.Tool] = []
        self.on_change: Callable[[], None] = lambda: None
        self._server = server
        self._keys = Secrets(server.secrets(), "[hidden]")
        self._settings = Secrets(server.secrets(strict=True), "[hidden]")
        keep_from_logs(self._settings)
        self._log = log
        self._link: _Link | None = None
        self._requests, requests = anyio.create_memory_object_stream[_Link](1)
        tasks.start_soon(self._keep, requests)

    async def link(self) -> _Link:
        """The live link, or else the one attempt to make it that all callers share."""
        if self._link is None or self._link.broken.is_set():
            link = _Link()
            try:
                self._requests.send_nowait(link)
            except anyio.ClosedResourceError:
                return link
            self._link = link
        link = self._link
        await link.settled.wait()
        return link

    async def call(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        """Call a tool on the server. A call is never sent twice: one that was cut off may have run."""
        server, link = self._server, await self.link()
        if link.client is None:
            raise ToolError(f"The MCP server {server.name} is unavailable: {link.failure}")
        if os.fstat(self._log.fileno()).st_size > _MAX_LOG_BYTES:
            self._log.truncate(0)
        try:
            with anyio.fail_after(server.call_seconds):
                return await link.client.call_tool(name, arguments)
        except TimeoutError:
            raise ToolError(
                f"The MCP server {server.name} gave no answer in {server.call_seconds:g} seconds. It may still act."
            ) from None
        except Exception as error:
            forgotten = isinstance(error, MCPError) and link.status in (400, 404)
            if isinstance(error, ConnectionClosedError) or forgotten or link.broken.is_set():
                link.broken.set()
                raise ToolError(
                    f"The connection to the MCP server {server.name} was lost, and this call may have run. "
                    "The next call connects again."
                ) from None
            raise ToolError(f"The MCP server {server.name} failed: {self._explain(error, link)}") from None

    def redact(self, text: str) -> str:
        """Remove the server's keys from a text. Servers echo them, in errors above all."""
        return self._keys.remove(text)

    def close(self) -> None:
        self._requests.close()
        if self._link:
            self._link.client = None
            self._link.broken.set()
            self._link.settled.set()

    async def _keep(self, requests: MemoryObjectReceiveStream[_Link]) -> None:
        with requests:
            async for link in requests:
                try:
                    await self._hold(link)
                except Exception as error:
                    link.failure = self._explain(error, link) + self._last_words()
                finally:
                    link.client = None
                    link.broken.set()
                    link.settled.set()

    async def _hold(self, link: _Link) -> None:
        self._log.truncate(0)
        with anyio.move_on_after(self._server.connect_seconds) as connecting:
            try:
                await self._use(link, self._transport(link), connecting)
            except Exception as error:
                if link.settled.is_set() or link.status not in (400, 404, 405):
                    raise
                # The protocol has clients tell a server of the older SSE transport by that refusal.
                try:
                    await self._use(link, self._older_transport(), connecting)
                except Exception:
                    raise error from None
        if connecting.cancelled_caught:
            raise TimeoutError(f"it gave no answer in {self._server.connect_seconds:g} seconds")

    async def _use(self, link: _Link, opening: AbstractAsyncContextManager[Any], connecting: anyio.CancelScope) -> None:
        async def hear(message: object) -> None:
            if isinstance(message, types.ToolListChangedNotification):
                link.stale.set()

        # A call has taken effect by the time its result is found not to fit the server's own schema.
        async with (
            opening as transport,
            Client(transport, cache=None, message_handler=hear, validate_tool_results=False) as client,
            anyio.create_task_group() as tasks,
        ):
            self._take(await _list_tools(client))
            connecting.deadline = float("inf")
            link.client, link.status = client, None
            link.settled.set()
            tasks.start_soon(self._relist, link, client)
            tasks.start_soon(_listen, link, client)
            await link.broken.wait()
            tasks.cancel_scope.cancel()

    async def _relist(self, link: _Link, client: Client) -> None:
        while True:
            await link.stale.wait()
            link.stale = anyio.Event()
            try:
                with anyio.fail_after(self._server.connect_seconds):
                    self._take(await _list_tools(client))
            except Exception as error:
                log.warn("mcp_tools_not_updated", server=self._server.name, error=self._explain(error, link))

    def _take(self, tools: list[types.Tool]) -> None:
        if tools != self.tools:
            self.tools = tools
            self.on_change()

    def _older_transport(self) -> AbstractAsyncContextManager[Any]:
        url, headers = self._server.url or "", dict(self._server.headers)
        return contextlib.nullcontext(sse_client(url, headers, self._server.connect_seconds, _QUIET_SECONDS))

    @contextlib.asynccontextmanager
    async def _transport(self, link: _Link) -> AsyncIterator[Any]:
        server = self._server
        if server.command:
            await in_tool_thread(check_scripts, server)
            parameters = StdioServerParameters(
                command=os.path.expanduser(server.command),
                args=list(server.args),
                env=_environment(server),
                cwd=os.path.expanduser(server.cwd) if server.cwd else None,
            )
            yield stdio_client(parameters, errlog=cast(TextIO, self._log))
            return

        async def note_status(response: httpx2.Response) -> None:
            if response.request.method == "POST":
                # A server that has restarted no longer knows the session, and says 404 or 400.
                in_session = link.client is None or "mcp-session-id" in response.request.headers
                known = response.is_error and (in_session or response.status_code not in (400, 404))
                link.status = response.status_code if known else None

        async with httpx2.AsyncClient(
            headers=dict(server.headers),
            timeout=httpx2.Timeout(None, connect=server.connect_seconds),
            event_hooks={"response": [note_status]},
        ) as http:
            keep_from_logs(self._settings)  # Making a client imports the library's other loggers.
            yield streamable_http_client(server.url or "", http_client=http)

    def _explain(self, error: BaseException, link: _Link) -> str:
        error = first_cause(error)
        if isinstance(error, FileNotFoundError) and self._server.command:
            return "its command or cwd was not found. Give the program alone as command, and its arguments as args."
        if link.status:
            return f"it answered HTTP {link.status}. Check its url and headers."
        return self._printable(str(error) or type(error).__name__)[:1000].rstrip(".") + "."

    def _last_words(self) -> str:
        descriptor = self._log.fileno()
        tail = os.pread(descriptor, 65536, max(0, os.fstat(descriptor).st_size - 65536))
        lines = self._printable(tail.decode(errors="replace"))[-400:].strip()
        return f" Its last output: {lines}" if lines else ""

    def _printable(self, text: str) -> str:
        return "".join(each if each.isprintable() else " " for each in self._settings.remove(text))


@contextlib.asynccontextmanager
async def open_connection(server: ServerDescription) -> AsyncIterator[Connection]:
    failure: Exception | None = None
    with tempfile.TemporaryFile("a+b", buffering=0) as log:
        async with anyio.create_task_group() as tasks:
            connection = Connection(server, tasks, log)
            try:
                link = await connection.link()
                if link.client is None:
                    raise McpUnavailable(f"Can't connect to the MCP server {server.name}: {link.failure}")
                yield connection
            except Exception as error:
                failure = error  # Raised outside the group, which would wrap it.
            finally:
                connection.close()
                tasks.cancel_scope.cancel()
    if failure:
        raise failure


def _environment(server: ServerDescription) -> dict[str, str]:
    """A server's environment, set so that no code loads unasked from the current folder, which is often a workspace.
    The library adds HOME and a few like it."""
    own = {"PATH": os.pathsep.join(filter(os.path.isabs, os.get_exec_path())) or os.defpath}
    if not server.cwd and _RUNS_FROM_FOLDER.search(" ".join((server.command or "", *server.args))):
        own["PYTHONSAFEPATH"] = "1"
    return own | dict(server.env)


async def _listen(link: _Link, client: Client) -> None:
    """Listen for changes to the server's tools. Since the 2026 protocol, a client must ask to hear of them."""
    tools = client.server_capabilities.tools
    while client.protocol_version in MODERN_PROTOCOL_VERSIONS and tools and tools.list_changed:
        with contextlib.suppress(Exception):  # If the connection is at fault, the next call finds that.
            async with client.listen(tools_list_changed=True) as changes:
                link.stale.set()  # What changed before now was announced to no one.
                async for _ in changes:
                    link.stale.set()
        await anyio.sleep(_LISTEN_AGAIN_SECONDS)


async def _list_tools(client: Client) -> list[types.Tool]:
    tools: dict[str, types.Tool] = {}
    if client.server_capabilities.tools is None:
        return []
    cursor = None
    for _ in range(_MAX_TOOLS):
        page = await client.list_tools(cursor=cursor)
        tools |= {each.name: each for each in page.tools}
        if len(tools) > _MAX_TOOLS:
            break
        cursor = page.next_cursor
        # Since the 2026 protocol, an empty cursor leads on like any other. Older servers end the list with it.
        if cursor is None or (not cursor and client.protocol_version not in MODERN_PROTOCOL_VERSIONS):
            # A fixed order keeps the request's prefix, and so the cache, the same from run to run.
            return [tools[name] for name in sorted(tools)]
    raise McpUnavailable(f"its list of tools passes the limit of {_MAX_TOOLS:,} tools or pages. Have it list fewer")
