"""A tree of transcripts as lines for people.

Whatever a user, a model or a tool wrote stands behind a bar, so that none of it can pass for a line of our own.
"""

from collections.abc import Iterable, Iterator, Mapping

from actors.budget.accounts import Statement
from orchestrator.cli.output import Style, one_line, printable
from orchestrator.cli.running import cost_of, source_lines
from orchestrator.cli.transcripts import Entry, Shown, ShownCall, ShownFile, ShownResult
from orchestrator.cli.watching import describe_search
from orchestrator.plurals import plural

# A line and its style, or the id of the session whose lines go there.
_Piece = tuple[str, Style] | str

_MAX_LINES = 12
_MAX_DIFF_LINES = 200
_MAX_WIDTH = 400
_MAX_INDENTS = 8
_DIFF_STYLES: dict[str, Style] = {"+": "green", "-": "red", "@": "dim"}
_CALL_STATES = {
    "returned": "",
    "failed": " (failed)",
    "awaiting_approval": " (needs approval)",
    "suspended": " (waits)",
    "open": " (no result yet)",
}
_STOPS = {"length": " (cut short)", "refusal": " (refused)", "paused": " (paused)", "error": " (ended early)"}


class TreeText:
    """The maker of `show`'s lines. Unless `is_full`, it shortens what tools were given and gave."""

    def __init__(self, tree: Mapping[str, Shown], statements: Mapping[str, Statement], *, is_full: bool) -> None:
        self._tree = tree
        self._statements = statements
        self._is_full = is_full

    def lines(self, top: str) -> Iterator[tuple[str, Style]]:
        unfinished = [self._session(top)]  # A stack, since a chain of forks may be too long for recursion.
        while unfinished:
            piece = next(unfinished[-1], None)
            if piece is None:
                unfinished.pop()
            elif isinstance(piece, str):
                unfinished.append(self._session(piece))
            else:
                yield "    " * min(len(unfinished) - 1, _MAX_INDENTS) * bool(piece[0]) + piece[0], piece[1]

    def _session(self, session_id: str) -> Iterator[_Piece]:
        shown = self._tree[session_id]
        listed, row = shown.listed, shown.listed.row
        state = listed.state if listed.reason in (None, listed.state) else f"{listed.state} ({listed.reason})"
        facts = (one_line(row.agent, 64), one_line(state, 100), f"cost {cost_of(self._statements[session_id].cost)}")
        yield " · ".join((f"session {session_id}", *facts)), "heading"
        if remark := _remark(shown):
            yield remark, "dim"
        for entry in shown.entries:
            if not shown.depth:
                yield "", "plain"
            yield from self._entry(entry)
        placed = {each for entry in shown.entries for call in entry.calls for each in call.sub_agents}
        if others := [each for each in shown.children if each not in placed]:
            if not shown.depth:
                yield "", "plain"
            yield f"{'other sessions' if placed else 'sessions'} below this one:", "bold"
            yield from others

    def _entry(self, entry: Entry) -> Iterator[_Piece]:
        if entry.role == "compaction":
            yield "compacted, with loss: from here on, the model saw this summary in place of older messages", "yellow"
            yield from self._shortened(entry.text)
            return
        role = "tool results" if entry.role == "tool" else entry.role
        detail = " (automatic)" if entry.automatic else _STOPS.get(entry.stop or "", "")
        yield f"#{entry.number} {role}{detail}" if entry.number else f"{role} so far", "bold"
        yield from _files(entry.files)
        for search in entry.searches:
            yield f"  {describe_search(search.query, search.urls)}", "cyan"
        yield from ((f"  │ {line}", "plain") for line in _lines(entry.text))
        yield from ((f"  {line}", "dim") for line in source_lines(entry.citations))
        for call in entry.calls:
            yield from self._call(call)
        for result in entry.results:
            yield from self._result(result)

    def _call(self, call: ShownCall) -> Iterator[_Piece]:
        name = f"  → {one_line(call.name, 64)}{_CALL_STATES[call.state]}"
        about, _, diff = (call.diff or " ".join(_lines(call.arguments))).partition("\n")
        yield f"{name} {self._narrowed(about)}", "cyan"
        yield from self._shortened(diff, is_diff=True)
        yield from call.sub_agents

    def _result(self, result: ShownResult) -> Iterator[_Piece]:
        name = one_line(result.name, 64)
        yield (f"  ✗ {name}", "red") if result.is_error else (f"  ← {name}", "cyan")
        yield from _files(result.files)
        yield from self._shortened(result.text)

    def _shortened(self, text: str, *, is_diff: bool = False) -> Iterator[_Piece]:
        lines = _lines(text)
        kept = lines if self._is_full else lines[: _MAX_DIFF_LINES if is_diff else _MAX_LINES]
        for line in kept:
            yield f"  │ {self._narrowed(line)}", _DIFF_STYLES.get(line[:1], "plain") if is_diff else "plain"
        if more := len(lines) - len(kept):
            yield f"  … {plural(more, 'more line')}; --full prints all", "dim"

    def _narrowed(self, line: str) -> str:
        if self._is_full or len(line) <= _MAX_WIDTH:
            return line
        return f"{line[:_MAX_WIDTH]}… {len(line) - _MAX_WIDTH:,} more characters; --full prints all"


def _remark(shown: Shown) -> str | None:
    row = shown.listed.row
    if shown.problem:
        return f"Its transcript can't be read to the end: {shown.problem}."
    if shown.listed.state == "erased":
        return "Its transcript has been erased."
    if row.is_gateway:
        return f"A gateway stores no conversation. For what it spent, run: orchestrator report {row.id}"
    if shown.inherited:
        which = "Message 1 is" if shown.inherited == 1 else f"Messages 1 to {shown.inherited:,} are"
        return f"{which} from session {row.base}."
    return None if shown.entries or shown.children or shown.is_cut else "It has no messages."


def _lines(text: str) -> list[str]:
    return printable(text).removesuffix("\n").split("\n") if text else []


def _files(files: Iterable[ShownFile]) -> Iterator[_Piece]:
    for file in files:
        what = "image" if file.name is None else f"document {one_line(file.name, 200)}"
        yield f"  [{what}, {one_line(file.media_type, 40)}, {file.bytes:,} bytes]", "yellow"
