"""The words by which notes and source files are matched to a prompt."""

import re
import unicodedata
from collections.abc import Iterator

_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"  # Thai, kana, Han and Hangul.
_MARKS = "\u0300-\u036f\u0900-\u0963\u0970-\u0dff"  # Accents and Indic vowels, which \w leaves out.
_WORD = re.compile(f"([{_UNSPACED}]+)|(?:[^\\W_{_UNSPACED}]|[{_MARKS}])+")
_HUMP = re.compile("(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_ENDING = re.compile("(?<=...)(ing|ies|es|ed|e|y|(?<!s)s)$")
_COMMON = """
    about after all also am an and any are as at be been before but by can could did do does don for from had has have
    he her here him his how if in into is it its just let ll me more my no not now of on or our please re she should so
    some than that the their them then there these they this those to too up us ve was we were what when where which
    who why will with would you your
"""
_STOP_WORDS = frozenset(_COMMON.split())
_MAX_WORD_CHARACTERS = 64
_PROMPT_END_CHARACTERS = 8192
_PROMPT_END_WORDS = 128


def words(text: str) -> Iterator[str]:
    """Lower-case words and the parts of names. Scripts that have no spaces give overlapping pairs."""
    for match in _WORD.finditer(unicodedata.normalize("NFKC", text)):
        word = match[0]
        if match[1]:
            yield from (word[start : start + 2] for start in range(max(1, len(word) - 1)))
        elif len(word) <= _MAX_WORD_CHARACTERS:
            parts = _HUMP.split(word)
            for part in [word, *parts] if len(parts) > 1 else parts:
                if (len(part) > 1 or part.isdigit()) and part.lower() not in _STOP_WORDS:
                    yield part.lower()


def stem(word: str) -> str:
    """Drop a word's ending, so that "parsing", "parses" and "parse" match."""
    return _ENDING.sub("", word)


def search_words(prompt: str) -> list[str]:
    """A bounded number of distinct words, from both ends: the question comes before a pasted text or after it."""
    first = list(dict.fromkeys(words(prompt[:_PROMPT_END_CHARACTERS])))
    last = list(dict.fromkeys(reversed(list(words(prompt[-_PROMPT_END_CHARACTERS:])))))
    return list(dict.fromkeys(first[:_PROMPT_END_WORDS] + last[:_PROMPT_END_WORDS]))
