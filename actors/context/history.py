"""A conversation as an immutable linked list, so a fork shares its parent's messages and copies nothing."""

from collections.abc import Iterable, Iterator
from typing import Any

from actors.context.estimate import guess_message
from actors.messages import Message, file_bytes, files_in


class History:
    """The conversation up to and including `message`. `guess` and `file_bytes` cover all of it.

    `encoded` is where assemblers keep the message's bytes, so that those go when the history goes.
    """

    __slots__ = ("__weakref__", "before", "encoded", "file_bytes", "guess", "message")

    def __init__(self, before: "History | None", message: Message) -> None:
        self.before = before
        self.message = message
        self.encoded: Any = None
        self.guess: int = guess_message(message) + (before.guess if before else 0)
        self.file_bytes: int = history_file_bytes(before) + (file_bytes(files) if (files := files_in(message)) else 0)


def extend(history: History | None, messages: Iterable[Message]) -> History | None:
    for message in messages:
        history = History(history, message)
    return history


def newest_first(history: History | None) -> Iterator[History]:
    while history:
        yield history
        history = history.before


def history_file_bytes(history: History | None) -> int:
    return history.file_bytes if history else 0


def messages_of(history: History | None) -> list[Message]:
    return [node.message for node in newest_first(history)][::-1]
