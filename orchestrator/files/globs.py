"""Patterns in the syntax of .gitignore, matched in linear time whoever wrote them."""

import os
from collections.abc import Iterable

import re2  # type: ignore[import-untyped]
from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern


class Globs:
    """A set of patterns.

    As in git, a pattern is matched against one entry, not its parents, and a malformed one matches nothing.
    """

    def __init__(self, lines: Iterable[str]) -> None:
        options = re2.Options()
        options.log_errors = False
        options.dot_nl = True
        options.max_mem = 64 << 20
        options.encoding = re2.Options.Encoding.LATIN1  # Names are bytes, as they are to git.
        self._set = re2.Set.FullMatchSet(options)
        self._verdicts: list[bool] = []
        for line in lines:
            pattern = line.rstrip(" ")
            if pattern.endswith("\\") and pattern != line:
                pattern += " "
            if not pattern.strip("!/") or pattern.startswith("#"):
                continue
            try:
                self._set.Add(_regex(pattern.removeprefix("!")))
            except (ValueError, re2.error):
                continue
            self._verdicts.append(not pattern.startswith("!"))
        self._set.Compile()

    def verdict(self, path: str, is_folder: bool = False) -> bool | None:
        """Whether the path matches: False if the last pattern that matches is negated, and None if none matches."""
        matches = self._set.Match(os.fsencode(path) + (b"/d" if is_folder else b"/f"))
        return self._verdicts[max(matches)] if matches else None


def _regex(pattern: str) -> bytes:
    # A last segment, d or f, stands for the entry's kind. It also keeps a pattern from matching below its entry.
    kind = "/d" if pattern.endswith("/") else "/[df]"
    pattern = pattern.removesuffix("/")
    if "/" not in pattern:
        pattern = "**/" + pattern
    if pattern.endswith("/**"):
        pattern += "/*"
    regex, _ = GitIgnoreSpecPattern.pattern_to_regex(pattern + kind)
    if not isinstance(regex, str):
        raise ValueError(pattern)
    return os.fsencode(regex)
