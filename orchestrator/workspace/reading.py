"""The workspace's read, list and search tools."""

import codecs
import io
import itertools
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Annotated, Any

import re2  # type: ignore[import-untyped]
from pydantic import Field

from actors.errors import UsageError
from actors.messages import File, Tier
from orchestrator.files.globs import Globs
from orchestrator.files.walk import Walk
from orchestrator.sources.room import beginning
from orchestrator.tools.function import tool
from orchestrator.tools.media import media_type_of, read_file
from orchestrator.tools.tool import Tool, ToolContext, ToolError
from orchestrator.workspace.boundary import Boundary, NotText, reporting

_NOTICE_BYTES = 200
_MATCH_BYTES = 300
_STRETCH_BYTES = 64 * 1024
_MEDIA_SUFFIXES = (".pdf", ".png", ".jpg", ".jpeg", ".gif", ".webp")
_Position = Annotated[int, Field(ge=1, le=2**31)]
_Offset = Annotated[int, Field(ge=0, le=2**31)]


def reading_tools(boundary: Boundary, trust: Tier, max_files: int, max_seconds: float) -> list[Tool[Any]]:
    @tool(idempotent=True, trust=trust)
    def read(
        ctx: ToolContext, path: str, line: _Position = 1, limit: _Position = 2000, column: _Position = 1
    ) -> str | File:
        """Read up to `limit` lines of a text file in the workspace, from `line`. Each is shown after its number.

        An image or a PDF is shown whole.
        """
        with reporting(path):
            content = boundary.read(boundary.resolve(path), or_media=True)
        if _is_media(path, content):
            return _as_file(path, content)
        content = _plain(content)
        text = content.decode(errors="replace")
        page = _page_of_file(text, line, limit, column, ctx.max_result_bytes)
        is_misread = "\ufffd" in page and text.encode() != content
        return page + "\n[The file is not UTF-8. Each \ufffd stands for bytes that can't be shown.]" * is_misread

    @tool(name="list", idempotent=True, trust=trust)
    def list_files(ctx: ToolContext, path: str = ".", glob: str = "", offset: _Offset = 0) -> str:
        """List the files under a folder, shallowest first, without those git ignores. `glob` is like `*.py`."""
        files = _Files(boundary, path, glob, max_files, max_seconds)
        return (_page(map(_shown, files), offset, ctx.max_result_bytes) or "No files.") + files.notice()

    @tool(idempotent=True, trust=trust)
    def search(
        ctx: ToolContext, pattern: str, path: str = ".", glob: str = "", ignore_case: bool = False, offset: _Offset = 0
    ) -> str:
        """Find the lines that match a regular expression (RE2) in a file, or in the files that list would show."""
        regex = _compile(pattern, ignore_case)
        files = _Files(boundary, path, glob, max_files, max_seconds)
        return (_page(_matches(regex, files), offset, ctx.max_result_bytes) or "No matches.") + files.notice()

    return [read, list_files, search]


class _Files:
    """The files that one call covers, and what it had to leave out."""

    def __init__(self, boundary: Boundary, path: str, glob: str, max_files: int, max_seconds: float) -> None:
        self._boundary = boundary
        self._start = boundary.resolve(path)
        folder = boundary.root / self._start
        with reporting(path):
            folder.stat()
        self._single = not folder.is_dir()
        self._globs = Globs(_alternatives(glob)) if glob else None
        prefix = os.path.join(folder, "")
        self._walk = Walk(
            folder,
            max_files=max_files,
            max_seconds=max_seconds,
            skip=lambda each: boundary.is_private(prefix + each),
        )
        self._deadline = time.monotonic() + max_seconds
        self._late = False
        self._unread = 0

    def __iter__(self) -> Iterator[str]:
        if self._single:
            yield str(self._start)
            return
        linked, prefix = self._boundary.linked_secrets(), "".join(f"{part}/" for part in self._start.parts)
        for each in self._walk:
            path = prefix + each
            wanted = not self._globs or self._globs.verdict(each) or self._globs.verdict(path)
            if wanted and not self._boundary.is_hidden(path) and not linked.covers(self._boundary.root, path):
                yield path

    def contents(self) -> Iterator[tuple[str, bytes]]:
        """Each file that can be read. A folder is opened once for all its files."""
        if self._single:
            with reporting(str(self._start)):
                content = self._boundary.read(self._start)
            yield str(self._start), _plain(content)
            return
        for parent, paths in itertools.groupby(self, lambda path: path.rpartition("/")[0]):
            try:
                with self._boundary.folder(PurePath(parent)) as folder:
                    for path in paths:
                        try:
                            yield path, _plain(self._boundary.read_in(folder, path))
                        except (ToolError, OSError) as error:
                            self._unread += not isinstance(error, NotText)
            except OSError:
                self._unread += sum(1 for _ in paths)  # noqa: B031 - the folder did not open, so none was used.

    def out_of_time(self) -> bool:
        self._late = time.monotonic() > self._deadline
        return self._late

    def notice(self) -> str:
        notice = f"\n[Too large or unreadable: {self._unread} files.]" if self._unread else ""
        if self._late or self._walk.stopped:
            notice += "\n[Stopped early, so there may be more. Give a narrower path.]"
        return notice


def _alternatives(glob: str) -> list[str]:
    """Expand a glob's braces. Models often write `*.{js,ts}`, which .gitignore syntax lacks."""
    before, _, rest = glob.removeprefix("./").partition("{")
    choices, closed, after = rest.partition("}")
    globs = [before + choice + after for choice in choices.split(",")] if closed else [glob.removeprefix("./")]
    globs = [each + "**" if each.endswith("/") else each for each in globs[:64]]
    return ["*", *globs] if glob.startswith("!") else globs


def _is_media(path: str, content: bytes) -> bool:
    """Whether a file is an image or a PDF. A text may begin as a GIF or a PDF does, and a PDF may be all text."""
    return bool(media_type_of(content)) and (b"\0" in content or PurePath(path).suffix.lower() in _MEDIA_SUFFIXES)


def _as_file(path: str, content: bytes) -> File:
    try:
        return read_file(content, name=PurePath(path).name)
    except UsageError as error:
        raise ToolError(f"{path}: {error}") from None


def _plain(content: bytes) -> bytes:
    return content.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")


def _shown(path: str) -> str:
    return os.fsencode(path).decode(errors="replace").replace("\n", "\\n")


def _room(max_bytes: int) -> int:
    return max(max_bytes - _NOTICE_BYTES, max_bytes // 4, 32)


def _page(entries: Iterable[str], offset: int, max_bytes: int) -> str:
    room = _room(max_bytes)
    shown: list[str] = []
    for entry in itertools.islice(entries, offset, None):
        size = len(entry.encode()) + 1
        if size > room and shown:
            return "\n".join([*shown, f"[There is more. Go on with offset={offset + len(shown)}.]"])
        shown.append(beginning(entry, room))
        room -= size
    return "\n".join(shown)


def _page_of_file(text: str, first: int, limit: int, column: int, max_bytes: int) -> str:
    total = text.count("\n") + (not text.endswith("\n"))
    if not text:
        return "[The file is empty.]"
    if first > total:
        raise ToolError(f"The file ends at line {total}.")
    room = _room(max_bytes)
    shown: list[str] = []
    for line in itertools.islice(io.StringIO(text), first - 1, first - 1 + limit):
        label = f"{first + len(shown)}\t"
        line = line.removesuffix("\n")[0 if shown else column - 1 :]
        size = len(label) + len(line.encode()) + 1
        if size > room:
            if shown:
                break
            part = beginning(line, room - len(label) - 1)
            return f"{label}{part}\n[This line is longer. Go on with line={first}, column={column + len(part)}.]"
        shown.append(label + line)
        room -= size
    if (following := first + len(shown)) <= total:
        shown.append(f"[The file has {total} lines. Go on with line={following}.]")
    return "\n".join(shown)


def _compile(pattern: str, ignore_case: bool) -> Any:
    """Compile a pattern with RE2, which never backtracks, so no pattern can take exponential time."""
    options = re2.Options()
    options.log_errors = False
    options.never_nl = True
    options.never_capture = True
    options.case_sensitive = not ignore_case
    options.max_mem = 1 << 20
    try:
        return re2.compile(b"(?m)" + pattern.encode(), options)
    except re2.error as error:
        reason = os.fsdecode(error.args[0]).replace("(?m)", "")
        raise ToolError(
            f"Invalid pattern: {reason}. Escape punctuation to match it. There is no lookaround or backreference."
        ) from None


def _matches(regex: Any, files: _Files) -> Iterator[str]:
    for path, content in files.contents():
        position, counted, number = 0, 0, 1
        while position < len(content):
            if files.out_of_time():
                return
            stretch_end = _line_end(content, min(position + _STRETCH_BYTES, len(content) - 1))
            match = regex.search(content, position, stretch_end)
            if not match:
                position = stretch_end + 1
                continue
            start, end = content.rfind(b"\n", 0, match.start()) + 1, _line_end(content, match.start())
            number += content.count(b"\n", counted, start)
            counted, position = start, end + 1
            left = max(start, min(match.start() - _MATCH_BYTES // 3, end - _MATCH_BYTES))
            right = min(end, left + _MATCH_BYTES)
            excerpt = content[left:right].decode(errors="replace")
            yield f"{_shown(path)}:{number}:{'...' * (left > start)}{excerpt}{'...' * (right < end)}"


def _line_end(content: bytes, position: int) -> int:
    end = content.find(b"\n", position)
    return len(content) if end < 0 else end
