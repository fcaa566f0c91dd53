"""Keeping the usage chunk of a Chat Completions stream from a client that didn't ask for it."""

from orchestrator.providers.wire_json import load

_MARK = b'_tokens"'


class WithoutUsageChunk:
    """A filter of server-sent events. One that isn't whole yet is `held`."""

    __slots__ = ("held",)

    def __init__(self) -> None:
        self.held = bytearray()

    def feed(self, piece: bytes) -> bytes:
        held = self.held
        if not held and piece.endswith(b"\n\n") and _MARK not in piece:
            return piece
        start = max(0, len(held) - 2)
        held += piece
        end = max(_after(held, b"\n\n", start), _after(held, b"\n\r\n", start))
        whole = bytes(held[:end])
        del held[:end]
        if _MARK not in whole:
            return whole
        gap = b"\r\n\r\n" if whole.endswith(b"\r\n") else b"\n\n"
        return gap.join([event for event in whole.split(gap) if not (_MARK in event and _is_only_usage(event))])


def _after(data: bytearray, gap: bytes, start: int) -> int:
    found = data.rfind(gap, start)
    return 0 if found < 0 else found + len(gap)


def _is_only_usage(event: bytes) -> bool:
    """Whether an event has only usage. Some servers put it on a chunk that has a choice, asked or not."""
    try:
        chunk = load(b"\n".join(line[5:] for line in event.splitlines() if line.startswith(b"data:")))
        return bool(chunk.get("usage")) and not (chunk.get("choices") or chunk.get("error"))
    except (ValueError, AttributeError, RecursionError):
        return False
