"""Instruction files below the working folder. Each comes with the first tool result from its folder."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from actors.context.estimate import clip
from actors.context.history import History, newest_first
from actors.context.transcript import Transcript
from actors.messages import ToolResult, ToolResults, clean_text
from orchestrator.sources.instructions import FILE_NAMES, REPLACED, Instructions
from orchestrator.sources.repository import named, real_path
from orchestrator.sources.room import Room
from orchestrator.threads import in_tool_thread
from orchestrator.tools.tool import Tool, ToolContext, ToolOutput

_END = "\n</instructions>"
_BLOCK = re.compile(r'\n\n<instructions folder="(.*)">\n((?s:.*?))\n</instructions>')
_MATCHED_FILE = re.compile(r"^(.+?):\d+:", re.MULTILINE)
_WORD = re.compile(r"""[^\s;&|<>()'"`=]+""")
_MAX_PATHS = 200
_MAX_NOTICES = 3
_MARKUP_BYTES = 200
_OF_OTHERS = frozenset({"node_modules", "site-packages"})


def with_nested_instructions(tools: Sequence[Tool[Any]], source: Instructions) -> list[Tool[Any]]:
    """Wrap tools to add subfolders' instructions, which together have ceilings of the same size as the source's own."""
    if not source.max_bytes or not source.max_entries:
        return list(tools)
    nested = _Nested(source)
    return [replace(each, run=partial(nested.run, each)) for each in tools]


class _Nested:
    """The adder of nested instructions to tools' results.

    The history is the record of what a session has had, so forks inherit it, and compaction undoes it.
    """

    def __init__(self, source: Instructions) -> None:
        self._source = source
        # One reply's calls run together, before any of their results is in the history.
        self._in_this_turn: WeakKeyDictionary[History, dict[str, str]] = WeakKeyDictionary()

    async def run(self, tool: Tool[Any], ctx: ToolContext[Any], arguments: dict[str, Any]) -> ToolOutput:
        output = await tool.run(ctx, arguments)
        paths = _paths(tool.spec.name, arguments, output.text)
        if not paths or not (folders := await in_tool_thread(self._folders, paths)):
            return output
        transcript = ctx.transcript
        assert transcript.history
        claimed = self._in_this_turn.setdefault(transcript.history, {})
        had = dict(_delivered(transcript))
        blocks = await in_tool_thread(self._read, folders, had | claimed, ctx.max_result_bytes // 2)
        blocks = {folder: text for folder, text in blocks.items() if folder not in claimed}
        claimed |= blocks
        added = "".join(f'\n\n<instructions folder="{folder}">\n{blocks[folder]}{_END}' for folder in sorted(blocks))
        room = ctx.max_result_bytes - len(added.encode())
        text = output.text
        if added and len(text.encode()) > room:
            if tool.idempotent:  # A shorter page still says where to go on.
                text = (await tool.run(replace(ctx, max_result_bytes=room), arguments)).text
            else:
                text = clip(text, room // 2)
        return replace(output, text=text + added)

    def _folders(self, paths: Iterable[str]) -> list[Path]:
        """The folders with instructions at or above these paths, each path's nearest first."""
        root = self._source.folder
        reals = [real_path(root / path) for path in paths]
        folders = dict.fromkeys(each for real in reals for each in (real, *real.parents) if root in each.parents)
        own = (folder for folder in folders if _OF_OTHERS.isdisjoint(folder.relative_to(root).parts))
        return [folder for folder in own if os.path.isdir(folder) and named(folder, *FILE_NAMES)]

    def _read(self, folders: list[Path], had: dict[str, str], max_bytes: int) -> dict[str, str]:
        source = self._source
        left_bytes = source.max_bytes - sum(len(text.encode()) for text in had.values())
        room = Room(min(left_bytes, max_bytes), source.max_entries - len(had))
        blocks: dict[str, str] = {}
        for folder in folders:
            if (label := clean_text(folder.relative_to(source.folder).as_posix())) in had or not label.isprintable():
                continue
            room.left_out.clear()
            passages = source.of_folder(folder, room)
            lost = [f"[{line}]" for line in room.left_out if not line.endswith(REPLACED)]
            if lost and blocks:
                break  # It may fit the next result.
            parts = [*(f"## {passage.origin}\n{passage.text}" for passage in passages), *lost[:_MAX_NOTICES]]
            if parts:
                blocks[label] = "\n\n".join(parts)
                room.bytes -= _MARKUP_BYTES
        return blocks


def _paths(tool_name: str, arguments: dict[str, Any], text: str) -> list[str]:
    if tool_name == "shell":
        found = _WORD.findall(arguments["command"])
    else:
        found = [arguments.get("path", "."), *(_MATCHED_FILE.findall(text) if tool_name == "search" else ())]
    return list(islice((path for path in dict.fromkeys(found) if path != "." and "\0" not in path), _MAX_PATHS))


def _delivered(transcript: Transcript) -> Iterator[tuple[str, str]]:
    """Each folder whose instructions the model can still see, with their text."""
    results = [state for state in transcript.call_states.values() if isinstance(state, ToolResult)]
    for node in newest_first(transcript.history):
        results += node.message.results if isinstance(node.message, ToolResults) else ()
    for result in results:
        if result.text.endswith(_END):
            yield from _BLOCK.findall(result.text)
