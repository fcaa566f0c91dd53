"""The workspace's write and edit tools. A file keeps its encoding, line endings, byte order mark and mode."""

import contextlib
import os
import re
import secrets
import stat
import threading
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from pathlib import PurePath
from typing import Any

from actors.messages import Tier
from orchestrator.tools.function import tool
from orchestrator.tools.tool import Tool, ToolContext, ToolError
from orchestrator.workspace.boundary import Boundary, regular_file, reporting

# Sessions run in parallel, and two edits of one file must both land.
_changing = threading.Lock()
# How XML, HTML and CSS files name their encoding, and any file does for Emacs.
_DECLARED = re.compile(
    rb"""(?:\A<\?xml[^>]*encoding=|^\s*<meta[^>]*charset=|\A@charset|\A(?:.*\n)?#.*-\*-.*coding:)\s*["']?([\w-]+)""",
    re.IGNORECASE | re.MULTILINE,
)
# How Python and Ruby do. In any other file, such a line is a heading or a plain comment.
_CODING_COMMENT = re.compile(rb"""(?:.*\n)?#.*?coding[:=]\s*["']?([\w-]+)""", re.IGNORECASE)
_SCRIPT_ENDINGS = (".py", ".pyi", ".pyw", ".pyx", ".rb", ".rake")
_SHEBANG = re.compile(rb"#!.*(?:python|ruby)")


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
            if not _is_utf8(before):
                raise _other_encoding(path)
            if _uses_crlf(before):
                after = _to_lf(after).replace(b"\n", b"\r\n")
            if before.startswith(BOM_UTF8):
                after = BOM_UTF8 + after.removeprefix(BOM_UTF8)
            _check_declared(path, before, after)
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
            is_utf8 = _is_utf8(before)
            if not is_utf8 and not ((old + new).isascii() and _extends_ascii(before)):
                raise _other_encoding(path)
            spans = _find(_to_lf(old.encode()), before, path, replace_all)
            # In Shift JIS, GBK and Big5, the second byte of a character may look like ASCII, from "0" up.
            if not is_utf8 and any(start and before[start - 1] > 0x7F and before[start] >= 0x30 for start, _ in spans):
                raise _other_encoding(path)
            replacement = _to_lf(new.encode())
            if _uses_crlf(before):
                replacement = replacement.replace(b"\n", b"\r\n")
            _check_size(boundary, len(spans) * len(replacement))
            edges = [0, *(edge for span in spans for edge in span), len(before)]
            kept = (before[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
            after = replacement.join(kept)
            _check_declared(path, before, after)
            _replace(boundary, place, after)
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


def _is_utf8(content: bytes) -> bool:
    try:
        content.decode()
    except UnicodeDecodeError:
        return False
    return _extends_ascii(content)


def _extends_ascii(content: bytes) -> bool:
    """Whether the encoding extends ASCII. UTF-16 and ISO-2022 don't, as any byte may be half of a character."""
    return not (content.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) or b"\x1b$" in content)


def _other_encoding(path: str) -> ToolError:
    return ToolError(
        f"{path} is not UTF-8, so this change would damage it, and it was left as it was. "
        "edit can replace ASCII text with ASCII text in most such files. For more, it must first be converted to UTF-8."
    )


def _check_declared(path: str, before: bytes, after: bytes) -> None:
    """A file that is all ASCII so far can still be in another encoding, by its own word."""
    if not before or not before.isascii() or after.isascii():
        return
    start = after[:1024]
    is_script = path.lower().endswith(_SCRIPT_ENDINGS) or _SHEBANG.match(start)
    declared = _CODING_COMMENT.match(start) if is_script else _DECLARED.search(start)
    if declared and not re.match(rb"utf[-_]?8", declared[1], re.IGNORECASE):
        raise ToolError(
            f"{path} says that it is {declared[1].decode()}, and this tool writes UTF-8, so it was left as it was. "
            "Keep to ASCII, or change what it says to UTF-8."
        )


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
