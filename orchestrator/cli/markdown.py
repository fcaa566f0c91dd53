"""A model's Markdown as styled lines, block by block as it streams. Nothing in the text can steer the terminal."""

from collections.abc import Iterator
from typing import Any, ClassVar

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions
from rich.markdown import CodeBlock, Heading, Markdown, TableElement
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

from orchestrator.cli.output import printable

_MAX_NESTING = 50
_CELLS_PER_LEVEL = 4
# HTML, images and link definitions stay as they were written, since rich would show nothing of them.
_PARSER = (
    MarkdownIt("commonmark", {"html": False, "maxNesting": _MAX_NESTING})
    .enable(["strikethrough", "table"])
    .disable(["image", "reference"])
)


class _Code(CodeBlock):
    """A block of code, unindented so that it can be copied."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Any]:
        yield Syntax(str(self.text).rstrip(), self.lexer_name, theme=self.theme, word_wrap=True)


class _Heading(Heading):
    """A heading."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Any]:
        self.text.justify = "left"
        yield self.text


class _Table(TableElement):
    """A table, in which a word too long for its column is folded and not cut."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Any]:
        for table in super().__rich_console__(console, options):
            for column in table.columns if isinstance(table, Table) else ():
                column.overflow = "fold"
            yield table


class _Reply(Markdown):
    """A reply's Markdown, drawn with the elements above."""

    elements: ClassVar[dict[str, Any]] = Markdown.elements | {
        "fence": _Code,
        "code_block": _Code,
        "heading_open": _Heading,
        "table_open": _Table,
    }

    def __init__(self, text: str) -> None:
        # Without hyperlinks, a link's address is shown beside its text, and can't hide behind it.
        super().__init__("", code_theme="ansi_dark", hyperlinks=False)
        self.parsed = _PARSER.parse(text)
        for token in self.parsed:
            for child in token.children or ():
                child.content = printable(child.content)  # An entity such as &#13; has become a character by now.
                if child.type == "softbreak":
                    child.type = "hardbreak"

    def fits(self, width: int) -> bool:
        """Whether this can be drawn in `width`. If nesting or columns use that up, rich shows none of the text."""
        columns = sum(token.type == "th_open" for token in self.parsed)
        depth = max((token.level for token in self.parsed), default=0)
        return _CELLS_PER_LEVEL * max(columns, depth) < min(width, _CELLS_PER_LEVEL * (_MAX_NESTING - 2))


def render(console: Console, text: str) -> list[Text]:
    lines, reply = [], _Reply(text := printable(text))
    for segments in console.render_lines(reply if reply.fits(console.width) else Text(text), pad=False):
        line = Text.assemble(*((printable(segment.text), segment.style or "") for segment in segments))
        line.rstrip()
        lines.append(line)
    while lines and not lines[-1]:
        lines.pop()
    return lines[next((index for index, line in enumerate(lines) if line), 0) :]


def split_finished(text: str) -> tuple[str, str]:
    """The blocks that no more text can change, and the rest."""
    lines = text.split("\n")
    starts = [token.map[0] for token in _PARSER.parse("\n".join(lines[:-1])) if token.level == 0 and token.map]
    cut = starts[-1] if len(starts) > 1 else 0
    return "\n".join(lines[:cut]), "\n".join(lines[cut:])
