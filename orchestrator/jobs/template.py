"""A prompt with `{field}` in it, to be filled from each line of a file."""

import re
from collections.abc import Callable
from operator import add

_BRACES = re.compile(r"\{\{([^{}]*)\}\}|\{([^{}]*)\}")
# Any text may name a field, except what is plainly something else.
_NO_NAME = re.compile(
    r"""
    \s* (?:\.\.\.|…)? \s* \Z            # Nothing, or dots.
    | \s* \\? ["'] .*? ["'] \s* :       # An object, as in an example of JSON.
    | [ \t]* \r? \n                     # A block of code.
    """,
    re.VERBOSE,
)


class Template:
    """A prompt with fields to fill. `{{field}}` stands for `{field}` itself."""

    def __init__(self, text: str) -> None:
        self._texts = [""]
        self.fields: list[str] = []
        end = 0
        for found in _BRACES.finditer(text):
            self._texts[-1] += text[end : found.start()]
            end, escaped, name = found.end(), found[1], found[2]
            if _NO_NAME.match(name if escaped is None else escaped):
                self._texts[-1] += found[0]
            elif escaped is not None:
                self._texts[-1] += f"{{{escaped}}}"
            else:
                self.fields.append(name)
                self._texts.append("")
        self._texts[-1] += text[end:]

    def fill(self, value_of: Callable[[str], str]) -> str:
        return self._texts[0] + "".join(map(add, map(value_of, self.fields), self._texts[1:]))
