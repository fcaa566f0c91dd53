"""Ranking source files by a prompt, in three passes that each look harder at fewer files."""

import heapq
import math
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass

from orchestrator.sources.definitions import Definition, find_definitions, grammar_for
from orchestrator.sources.repository import Unreadable
from orchestrator.sources.source_files import MAX_FILE_CHARACTERS, SourceFile, SourceFiles
from orchestrator.sources.words import search_words, stem

_MAX_TERMS = 32
_MAX_READ_FILES = 2_000
_MAX_READ_CHARACTERS = 16 * 1024 * 1024
_MAX_PARSED_CHARACTERS = 2 * 1024 * 1024
_PARSING_SECONDS = 5
_PERIPHERAL = re.compile(r"(^|[/_.])(tests?|spec|testdata|fixtures|examples?|vendor|third_party|generated|dist)[/_.]")
_NAME = re.compile(r"[\w./-]{3,200}")


@dataclass(frozen=True, slots=True)
class Interest:
    """What a prompt is about: its stemmed words, and the names and paths that it spells out."""

    terms: tuple[str, ...]
    names: frozenset[str]

    @classmethod
    def of(cls, prompt: str) -> "Interest":
        stems = [stem(word) for word in search_words(prompt) if not word.isdigit()]
        spelt = [name.lower().strip("./") for name in _NAME.findall(f"{prompt[:8192]} {prompt[-8192:]}")]
        names = {part for name in spelt for part in (name, *name.split("."))}
        return cls(tuple(dict.fromkeys(stems))[:_MAX_TERMS], frozenset(names))

    def in_name(self, definition: Definition) -> float:
        """The parts of a definition's name that the prompt uses. A whole name counts most, if it is no plain word."""
        shared = sum(map(self.terms.__contains__, definition.stems))
        return shared * (3 if shared and len(definition.stems) > 1 and definition.name.lower() in self.names else 1)


@dataclass(frozen=True, slots=True)
class RankedFile:
    """A source file, with the definitions that were chosen from it."""

    path: str
    definitions: list[Definition]
    whole: bool


def rank(known: SourceFiles, interest: Interest, wanted: int, left_out: list[str]) -> list[RankedFile]:
    """The files that have definitions, best first. Ties keep the order of the paths."""
    scores = _score_paths(known.paths, interest)
    read = _read(known, heapq.nlargest(_MAX_READ_FILES, scores, key=scores.__getitem__), left_out)
    spelt_out = sorted(name for name in interest.names if "_" in name)[:_MAX_TERMS]
    for terms, weight in ((interest.terms, 1), (spelt_out, 2)):
        for term in terms:
            _credit(scores, [path for path, file in read.items() if file.has(term)], len(read), weight)
    files: list[RankedFile] = []
    parsed = 0
    deadline = time.monotonic() + _PARSING_SECONDS
    for path in sorted(read, key=scores.__getitem__, reverse=True):
        if len(files) >= 2 * wanted + 16 or parsed > _MAX_PARSED_CHARACTERS:
            break
        file = read[path]
        parsed += len(file.text)
        try:
            if file.definitions is None and (grammar := grammar_for(path)):
                file.definitions = find_definitions(file.text.encode(), grammar, deadline)
        except Unreadable as reason:
            left_out.append(f"{path}: {reason}")
        if file.definitions:
            scores[path] += 2 * max(map(interest.in_name, file.definitions))
            files.append(RankedFile(path, file.definitions, len(file.text) < MAX_FILE_CHARACTERS))
    return sorted(files, key=lambda file: scores[file.path] * centrality(file.path), reverse=True)


def _score_paths(paths: Mapping[str, tuple[str, float]], interest: Interest) -> dict[str, float]:
    scores = {path: start for path, (_, start) in paths.items()}
    for term in interest.terms:
        # A word must begin there: "fix" is not in "prefix.py".
        word = re.compile(f"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))(?i:{re.escape(term)})")
        matching = [path for path, (lower, _) in paths.items() if term in lower and word.search(path)]
        _credit(scores, matching, len(paths), 2)
    if file_names := {name for name in interest.names if "." in name}:
        for path, (lower, _) in paths.items():
            scores[path] += 1000 * (lower in file_names) + 100 * (lower.rpartition("/")[2] in file_names)
    return scores


def centrality(path: str) -> float:
    return 0.6 if _PERIPHERAL.search(path) else 1


def _credit(scores: dict[str, float], matching: list[str], total: int, weight: int) -> None:
    """The rarer a word, the more it says."""
    credit = weight * math.log((total + 1) / (len(matching) + 0.5))
    for path in matching:
        scores[path] += credit


def _read(known: SourceFiles, paths: list[str], left_out: list[str]) -> dict[str, SourceFile]:
    files = {}
    read = 0
    for path in paths:
        if read > _MAX_READ_CHARACTERS:
            break
        try:
            file = known.read(path)
        except Unreadable as reason:
            left_out.append(f"{path}: {reason}")
            continue
        read += len(file.text)
        if file.is_minified:
            left_out.append(f"{path}: looks minified")
        else:
            files[path] = file
    return files
