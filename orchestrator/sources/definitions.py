"""The definitions in a source file, read with tree-sitter."""

import functools
import importlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from orchestrator.sources.repository import Unreadable
from orchestrator.sources.room import one_line
from orchestrator.sources.words import stem, words

if TYPE_CHECKING:
    from tree_sitter import Language, Node

_MAX_SIGNATURE_CHARACTERS = 140
_MAX_DEPTH = 6
_CHUNK_BYTES = 256
_MAX_PASSES = 8
_SPARE_READS = 16_384


@dataclass(frozen=True, slots=True)
class Grammar:
    """What counts as a definition in one language.

    Node types, separated by spaces. A scope is listed and entered, a leaf only listed, a wrapper only entered.
    """

    module: str
    scopes: str
    leaves: str
    wrappers: str
    entry: str = "language"


_PYTHON = Grammar(
    "tree_sitter_python",
    "class_definition",
    "function_definition",
    "block decorated_definition if_statement elif_clause else_clause try_statement except_clause",
)
_SCRIPT = (
    "class class_declaration abstract_class_declaration interface_declaration internal_module module",
    "function_declaration generator_function_declaration function_signature function_expression arrow_function "
    "method_definition method_signature abstract_method_signature type_alias_declaration enum_declaration",
    "export_statement ambient_declaration expression_statement statement_block class_body interface_body "
    "lexical_declaration variable_declaration variable_declarator assignment_expression field_definition "
    "public_field_definition object pair",
)
_GO = Grammar("tree_sitter_go", "", "function_declaration method_declaration type_spec type_alias", "type_declaration")
_RUST = Grammar(
    "tree_sitter_rust",
    "impl_item trait_item mod_item",
    "function_item function_signature_item struct_item enum_item union_item type_item macro_definition",
    "declaration_list foreign_mod_item",
)
_JAVA = Grammar(
    "tree_sitter_java",
    "class_declaration interface_declaration enum_declaration record_declaration annotation_type_declaration",
    "method_declaration constructor_declaration",
    "class_body interface_body enum_body enum_body_declarations",
)
GRAMMARS = {
    **dict.fromkeys(("py", "pyi"), _PYTHON),
    **dict.fromkeys(("js", "jsx", "mjs", "cjs"), Grammar("tree_sitter_javascript", *_SCRIPT)),
    **dict.fromkeys(("ts", "mts", "cts"), Grammar("tree_sitter_typescript", *_SCRIPT, "language_typescript")),
    "tsx": Grammar("tree_sitter_typescript", *_SCRIPT, "language_tsx"),
    "go": _GO,
    "rs": _RUST,
    "java": _JAVA,
}
# What these hold is known by their own text: `const total = () =>`.
_NAMERS = {"variable_declarator", "assignment_expression", "field_definition", "public_field_definition", "pair"}


@dataclass(frozen=True, slots=True)
class Definition:
    """One class, function or the like in a source file."""

    line: int
    depth: int
    name: str
    signature: str
    stems: tuple[str, ...] = field(init=False)  # The stems of the words in its name.

    def __post_init__(self) -> None:
        object.__setattr__(self, "stems", tuple(map(stem, words(self.name))))


def grammar_for(path: str) -> Grammar | None:
    _, dot, suffix = path.rpartition(".")
    return GRAMMARS.get(suffix.lower()) if dot else None


def find_definitions(source: bytes, grammar: Grammar, deadline: float) -> list[Definition]:
    """List a file's definitions in order, with no bodies. Raises `ImportError` without the `outlines` extra."""
    scopes, leaves = set(grammar.scopes.split()), set(grammar.leaves.split())
    wrappers = {*grammar.wrappers.split(), "ERROR"}  # A file in mid-edit still has an outline.
    root = _parse(source, grammar, deadline)
    found = []
    pending = [(child, root, 0) for child in reversed(root.named_children)]
    while pending:
        node, parent, depth = pending.pop()
        if node.type in scopes or node.type in leaves:
            found.append(_describe(source, node, parent if parent.type in _NAMERS else node, depth))
        elif parent.type == "export_statement":
            found += _exported_values(source, node, scopes | leaves, depth)
        if node.type in wrappers or (node.type in scopes and depth < _MAX_DEPTH):
            pending += [(child, node, depth + (node.type in scopes)) for child in reversed(node.named_children)]
    return found


def _parse(source: bytes, grammar: Grammar, deadline: float) -> "Node":
    """Parse with a limit on reads. Thousands of unclosed comments can make a grammar reread the file again and again.

    Feeding it in chunks lets us count that and stop, and lets other threads run meanwhile.
    """
    from tree_sitter import Parser

    reads_left = _MAX_PASSES * len(source) // _CHUNK_BYTES + _SPARE_READS

    def read(offset: int, _point: object) -> bytes:
        nonlocal reads_left
        reads_left = reads_left - 1 if time.monotonic() < deadline else 0
        return source[offset : offset + _CHUNK_BYTES] if reads_left > 0 else b""

    tree = Parser(_language(grammar)).parse(read)
    if reads_left <= 0:
        raise Unreadable("takes too long to parse")
    return tree.root_node


def _exported_values(source: bytes, declaration: "Node", listed: set[str], depth: int) -> Iterator[Definition]:
    """Yield JavaScript's `export const thing = make(...)` definitions, by name only, since a value may be a secret."""
    for child in declaration.named_children:
        name, value = child.child_by_field_name("name"), child.child_by_field_name("value")
        if child.type == "variable_declarator" and name and not (value and value.type in listed):
            text = _text(source, name.start_byte, name.end_byte)[:_MAX_SIGNATURE_CHARACTERS]
            yield Definition(name.start_point[0] + 1, depth, text, text)


def _describe(source: bytes, node: "Node", head: "Node", depth: int) -> Definition:
    name = head.child_by_field_name("name") or head.child(0) or head
    body = node.child_by_field_name("body")
    start, end = head.start_byte, body.start_byte if body else node.end_byte
    first = node.child(0)
    if first and first.type == "modifiers":  # Annotations would crowd out a Java signature.
        keywords = [child for child in first.children if "annotation" not in child.type]
        start = keywords[0].start_byte if keywords else first.end_byte
    if body and (before := body.prev_sibling):
        while before.is_extra and before.prev_sibling:  # Comments between a signature and its body.
            before = before.prev_sibling
        end = before.end_byte
    signature = _text(source, start, end)
    if not body:
        signature = signature.partition("{")[0]
    signature = signature.rstrip(" :;=")
    if len(signature) > _MAX_SIGNATURE_CHARACTERS:
        signature = signature[:_MAX_SIGNATURE_CHARACTERS] + "..."
    keyword = "type " if node.type in ("type_spec", "type_alias") else ""
    return Definition(
        name.start_point[0] + 1, depth, _text(source, name.start_byte, name.end_byte), keyword + signature
    )


def _text(source: bytes, start: int, end: int) -> str:
    text = one_line(source[start : min(end, start + 1024)].decode(errors="replace"))
    return text.replace("( ", "(").replace(", )", ")").replace(" )", ")")


@functools.cache
def _language(grammar: Grammar) -> "Language":
    from tree_sitter import Language

    return Language(getattr(importlib.import_module(grammar.module), grammar.entry)())
