"""Finding the `@file` imports in an instruction file."""

import re
from collections.abc import Iterator

_FENCE = re.compile(r"\s*(?:[-*+]\s+|\d+\.\s+)?(`{3,}(?!.*`)|~{3,})")
_CODE_SPAN = re.compile(r"``.*?``|`[^`]*`")
_IMPORT = re.compile(r"(?<![^\s(*])@((?:\\ |\S){1,1024})")


def find_imports(text: str) -> list[str]:
    """The paths, each once and in order. Code holds no imports, and neither does an email address."""
    paths = (
        match[1].replace("\\ ", " ").replace("\\", "/").partition("#")[0].rstrip(".,;:!?)*")
        for line in _prose(text)
        for match in _IMPORT.finditer(_CODE_SPAN.sub("`", line))
    )
    return list(dict.fromkeys(filter(None, paths)))


def surely_a_file(path: str) -> bool:
    """Whether a missing import is worth a report. Most other words after `@` are people, packages or decorators."""
    return path.lower().endswith(".md") or path.startswith(("./", "../", "~/"))


def _prose(text: str) -> Iterator[str]:
    fence = ""
    for line in text.split("\n"):
        if fence:
            if line.strip().startswith(fence) and not line.strip().strip(fence[0]):
                fence = ""
        elif match := _FENCE.match(line[:200]):
            fence = match[1]
        else:
            yield line
