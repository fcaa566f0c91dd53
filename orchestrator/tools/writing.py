"""The workspace's write and edit tools. A file keeps its line endings, byte order mark and mode."""

import contextlib
import os
import secrets
import stat
import threading
from codecs import BOM_UTF8
from pathlib import PurePath
from typing import Any

from actors.messages import Tier
from orchestrator.tools.boundary import Boundary, regular_file, reporting
from orchestrator.tools.function import tool
from orchestrator.tools.tool import Tool, ToolContext, ToolError

# Sessions run in parallel, and two edits of one file must both land.
_changing = threading.Lock()


def after_untrusted_text(ctx: ToolContext) -> bool:
    return ctx.tier == "untrusted"


def write_tool(boundary: Boundary, trust: Tier) -> Tool[Any]:
    @tool(approval=after_untrusted_text, trust=trust)
    def write(path: str, content: str) -> str:
        """Create a text file in the workspace, with its folders, or replace all of one."""
        place = boundary.resolve(path, writing=True)
        if path.endswith("/"):
            raise ToolError(f"{path} names a folder. Give a file's path.")
        with _changing, reporting(path):
            try:
                before = boundary.read(place)
            except FileNotFoundError:
                before = b""
            after = content.encode()
            if _uses_crlf(before):
                after = _to_lf(after).replace(b"\n", b"\r\n")
            if before.startswith(BOM_UTF8):
                after = BOM_UTF8 + after.removeprefix(BOM_UTF8)
            _replace(boundary, place, after)
        return f"Wrote {len(after):,} bytes to {path}."

    return write


def edit_tool(boundary: Boundary, trust: Tier) -> Tool[Any]:
    @tool(approval=after_untrusted_text, trust=trust)
    def edit(path: str, old: str, new: str, replace_all: bool = False) -> str:
        """Replace the exact text `old`, which must occur once unless `replace_all` is set, with `new` in a file."""
        place = boundary.resolve(path, writing=True)
        if not old:
            raise ToolError("old is empty. Give the text to replace, with enough around it to be unique.")
        with _changing, reporting(path):
            before = boundary.read(place)
            spans = _find(_to_lf(old.encode()), before, path, replace_all)
            replacement = _to_lf(new.encode())
            if _uses_crlf(before):
                replacement = replacement.replace(b"\n", b"\r\n")
            _check_size(boundary, len(spans) * len(replacement))
            edges = [0, *(edge for span in spans for edge in span), len(before)]
            kept = (before[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
            _replace(boundary, place, replacement.join(kept))
        return f"Made {len(spans)} replacement{'s' * (len(spans) > 1)} in {path}."

    return edit


def _find(old: bytes, content: bytes, path: str, replace_all: bool) -> list[tuple[int, int]]:
    """Where `old` lies in the content, whichever way each of its lines ends there."""
    plain = _to_lf(content)
    first = plain.find(old)
    if first < 0:
        raise ToolError(f"old is not in {path}. Read the file and copy the text exactly, without line numbers.")
    if not replace_all and plain.find(old, first + 1) >= 0:
        raise ToolError(f"old occurs more than once in {path}. Add the lines around it, or set replace_all.")
    plain_at = real_at = 0

    def advance(to: int) -> int:
        nonlocal plain_at, real_at
        while (newline := plain.find(b"\n", plain_at, to)) >= 0:
            plain_at, real_at = newline + 1, content.index(b"\n", real_at) + 1
        plain_at, real_at = to, real_at + to - plain_at
        return real_at

    spans = []
    while (start := plain.find(old, plain_at)) >= 0:
        spans.append((advance(start), advance(start + len(old))))
    return spans


def _to_lf(content: bytes) -> bytes:
    return content.replace(b"\r\n", b"\n")


def _uses_crlf(content: bytes) -> bool:
    return content.count(b"\r\n") * 2 > content.count(b"\n")


def _check_size(boundary: Boundary, size: int) -> None:
    if size > boundary.max_file_bytes:
        raise ToolError(f"The file would pass the limit of {boundary.max_file_bytes:,} bytes.")


def _replace(boundary: Boundary, place: PurePath, content: bytes) -> None:
    """Swap in a whole new file, so that a crash or a full disk leaves the old one."""
    _check_size(boundary, len(content))
    with boundary.folder(place.parent, create=True) as folder:
        try:
            status = regular_file(place, folder)
        except FileNotFoundError:
            status = None
        if status and not status.st_mode & 0o222:
            raise ToolError(f"{place} is read-only.")
        draft = f".{secrets.token_hex(8)}.tmp"
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if status else 0o666, dir_fd=folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(content)
                file.flush()
                if status:
                    with contextlib.suppress(PermissionError):
                        os.fchown(descriptor, status.st_uid, status.st_gid)
                    os.fchmod(descriptor, stat.S_IMODE(status.st_mode))
                os.fsync(descriptor)
            os.replace(draft, place.name, src_dir_fd=folder, dst_dir_fd=folder)
        except BaseException:
            os.unlink(draft, dir_fd=folder)
            raise
