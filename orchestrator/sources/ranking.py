"""Ranking source files by a prompt, in three passes that each look harder at fewer files."""

import heapq
import math
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from orchestrator.sources.definitions import Definition, find_definitions, grammar_for
from orchestrator.sources.repository import Unreadable, read_text
from orchestrator.sources.words import search_words, words

_MAX_TERMS = 32
_MAX_FILE_CHARACTERS = 512 * 1024
_MAX_READ_FILES = 2_000
_MAX_READ_CHARACTERS = 16 * 1024 * 1024
_MAX_PARSED_CHARACTERS = 2 * 1024 * 1024
_PARSING_SECONDS = 5
_MINIFIED_LINE_CHARACTERS = 500
_PERIPHERAL = re.compile(r"(^|[/_.])(tests?|spec|testdata|fixtures|examples?|vendor|third_party|generated|dist)[/_.]")
_NAME = re.compile(r"[\w./-]{3,200}")


@dataclass(frozen=True, slots=True)
class Interest:
    """What a prompt is about: its stemmed words, and the names and paths that it spells out."""

    terms: tuple[str, ...]
    names: frozenset[str]

    @classmethod
    def of(cls, prompt: str) -> "Interest":
        stems = [_stem(word) for word in search_words(prompt) if not word.isdigit()]
        spelt = [name.lower().strip("./") for name in _NAME.findall(f"{prompt[:8192]} {prompt[-8192:]}")]
        names = {part for name in spelt for part in (name, *name.split("."))}
        return cls(tuple(dict.fromkeys(stems))[:_MAX_TERMS], frozenset(names))

    def in_name(self, name: str) -> float:
        """The parts of a definition's name that the prompt uses. A whole name counts most, if it is no plain word."""
        parts = [_stem(word) for word in words(name)]
        shared = sum(part in self.terms for part in parts)
        return shared * (3 if len(parts) > 1 and name.lower() in self.names else 1)


@dataclass(frozen=True, slots=True)
class RankedFile:
    """A source file, with the definitions that were chosen from it."""

    path: str
    definitions: list[Definition]
    whole: bool


def rank(folder: Path, paths: Sequence[str], interest: Interest, wanted: int, left_out: list[str]) -> list[RankedFile]:
    """The files that have definitions, best first. Ties keep the order of `paths`."""
    scores = _score_paths(paths, interest)
    texts = _read(folder, heapq.nlargest(_MAX_READ_FILES, paths, key=scores.__getitem__), left_out)
    lowered = {path: text.lower() for path, text in texts.items()}
    for term in interest.terms:
        _credit(scores, [path for path, text in lowered.items() if term in text], len(texts), 1)
    for name in sorted(name for name in interest.names if "_" in name)[:_MAX_TERMS]:
        _credit(scores, [path for path, text in lowered.items() if name in text], len(texts), 2)
    files: list[RankedFile] = []
    parsed = 0
    deadline = time.monotonic() + _PARSING_SECONDS
    for path in sorted(texts, key=scores.__getitem__, reverse=True):
        if len(files) >= 2 * wanted + 16 or parsed > _MAX_PARSED_CHARACTERS:
            break
        parsed += len(texts[path])
        grammar = grammar_for(path)
        try:
            definitions = find_definitions(texts[path].encode(), grammar, deadline) if grammar else []
        except Unreadable as reason:
            left_out.append(f"{path}: {reason}")
            continue
        if definitions:
            scores[path] += 2 * max(interest.in_name(definition.name) for definition in definitions)
            files.append(RankedFile(path, definitions, len(texts[path]) < _MAX_FILE_CHARACTERS))
    return sorted(files, key=lambda file: scores[file.path] * _centrality(file.path), reverse=True)


def _score_paths(paths: Sequence[str], interest: Interest) -> dict[str, float]:
    lowered = [(path, path.lower()) for path in paths]
    scores = {path: _centrality(lower) for path, lower in lowered}
    for term in interest.terms:
        # A word must begin there: "fix" is not in "prefix.py".
        word = re.compile(f"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))(?i:{re.escape(term)})")
        _credit(scores, [path for path, lower in lowered if term in lower and word.search(path)], len(paths), 2)
    for path, lower in lowered:
        scores[path] += 1000 * (lower in interest.names) + 100 * (lower.rpartition("/")[2] in interest.names)
    return scores


def _centrality(path: str) -> float:
    return 0.6 if _PERIPHERAL.search(path) else 1


def _credit(scores: dict[str, float], matching: list[str], total: int, weight: int) -> None:
    """The rarer a word, the more it says."""
    credit = weight * math.log((total + 1) / (len(matching) + 0.5))
    for path in matching:
        scores[path] += credit


def _read(folder: Path, paths: list[str], left_out: list[str]) -> dict[str, str]:
    texts = {}
    read = 0
    for path in paths:
        if read > _MAX_READ_CHARACTERS:
            break
        try:
            text = read_text(folder / path, _MAX_FILE_CHARACTERS)
        except Unreadable as reason:
            left_out.append(f"{path}: {reason}")
            continue
        read += len(text)
        if len(text) > _MINIFIED_LINE_CHARACTERS * (text.count("\n") + 10):
            left_out.append(f"{path}: looks minified")
            continue
        texts[path] = text
    return texts


def _stem(word: str) -> str:
    """Enough for "parsing", "parses" and "parse" to meet."""
    return re.sub(r"(?<=...)(ing|ies|es|ed|e|y|(?<!s)s)$", "", word)
