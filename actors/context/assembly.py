"""From a history to a request's bytes, with a bound on the input tokens that they can be billed as."""

import unicodedata
from dataclasses import dataclass
from hashlib import blake2b
from weakref import WeakKeyDictionary

import orjson

from actors.context.estimate import guess_text
from actors.context.history import History
from actors.messages import Prompt, Reply, ToolSpec
from actors.ports import Provider

# A token is at least a byte. These margins cover the preambles that providers add.
FRESH_MARGIN_TOKENS = 1_024
EXTENDED_MARGIN_TOKENS = 64
# The bytes after the messages: the output cap and the closing brackets.
_TAIL_BYTES = 128
# Normalising takes quadratic time over a run of combining marks, so it is done in pieces.
_PIECE_CHARACTERS = 256


class Preamble:
    """What comes before the conversation. `opening` is untrusted material, sent as a first prompt."""

    __slots__ = ("__weakref__", "guess", "opening", "system", "tools", "tools_guess")

    def __init__(self, system: str, opening: str = "", tools: tuple[ToolSpec, ...] = ()) -> None:
        self.system = system
        self.opening = opening
        self.tools = tools
        self.tools_guess = guess_text(orjson.dumps(tools).decode()) if tools else 0
        self.guess = guess_text(system) + guess_text(opening) + self.tools_guess


@dataclass(frozen=True, slots=True)
class _EncodedHead:
    """The bytes that come before a conversation's messages."""

    body: bytes
    opening: bytes
    text_bytes: int
    digest: bytes


@dataclass(frozen=True, slots=True)
class _Anchor:
    """The newest metered reply, and the messages of the request that it answered."""

    reply: Reply
    asked: "_Encoded"


@dataclass(slots=True, eq=False, repr=False)
class _Encoded:
    """One message's bytes. The other fields cover the conversation up to it.

    `text_bytes` is the most bytes that a tokenizer can make of it, images left out.
    """

    before: "_Encoded | None"
    chunk: bytes
    text_bytes: int
    images: int
    digest: bytes
    anchor: _Anchor | None


_NOTHING = _Encoded(None, b"", 0, 0, b"", None)


@dataclass(frozen=True, slots=True)
class Assembled:
    """A request but for its output cap. Its bytes are shared with other turns and forks until it is sent."""

    head: bytes
    digest: str
    guess: int
    _opening: bytes
    _head_bytes: int
    _last: _Encoded
    _with_breakpoints: dict[_Encoded, bytes]

    def messages(self) -> list[bytes]:
        chunks = []
        marked = self._with_breakpoints
        node: _Encoded | None = self._last
        while node:
            if node.chunk:
                chunks.append(marked.get(node, node.chunk))
            node = node.before
        if self._opening:
            chunks.append(self._opening)
        chunks.reverse()
        return chunks

    def input_bound_tokens(self, image_tokens: int | None) -> int | None:
        """None if the request has images and nothing bounds an image."""
        last = self._last
        if last.images and image_tokens is None:
            return None
        marks = sum(len(chunk) - len(node.chunk) for node, chunk in self._with_breakpoints.items())
        fresh_bytes = self._head_bytes + last.text_bytes + marks + _TAIL_BYTES
        bound = fresh_bytes + last.images * (image_tokens or 0) + FRESH_MARGIN_TOKENS
        if (anchor := last.anchor) and anchor.reply.usage and self._extends(anchor):
            added = (
                last.text_bytes - anchor.asked.text_bytes + (last.images - anchor.asked.images) * (image_tokens or 0)
            )
            # Not the smaller of the two: a provider that once counted more than the bytes will do so again.
            extended = anchor.reply.usage.total_tokens + added + EXTENDED_MARGIN_TOKENS
            return extended if anchor.reply.usage.all_input_tokens > bound - added else min(bound, extended)
        return bound

    def _extends(self, anchor: _Anchor) -> bool:
        return anchor.reply.request_digest == self.digest[:32] + anchor.asked.digest.hex()


class Assembler:
    """The encoder of histories for one provider, which encodes each message once.

    What it keeps goes when the history goes.
    """

    def __init__(self, provider: Provider) -> None:
        self._provider = provider
        self._heads: WeakKeyDictionary[Preamble, dict[bool, _EncodedHead]] = WeakKeyDictionary()
        self._encoded: WeakKeyDictionary[History, _Encoded] = WeakKeyDictionary()

    def assemble(self, preamble: Preamble, history: History, shared: History | None, *, cache: bool) -> Assembled:
        """`shared` is where the history was forked; a breakpoint there lets siblings read each other's cache."""
        head = self._head(preamble, cache)
        last = self._encode(history)
        with_breakpoints = {}
        # Two back is where the last request ended, which many tool calls would put beyond the provider's lookback.
        for node in (shared, history.before and history.before.before, history) if cache else ():
            if node and (encoded := self._encoded.get(node)):
                with_breakpoints[encoded] = self._provider.encode_message(node.message, breakpoint=True)
        digest = (head.digest + last.digest).hex()
        guess = preamble.guess + history.guess
        return Assembled(head.body, digest, guess, head.opening, head.text_bytes, last, with_breakpoints)

    def _head(self, preamble: Preamble, cache: bool) -> _EncodedHead:
        heads = self._heads.setdefault(preamble, {})
        if cache not in heads:
            provider = self._provider
            body = provider.encode_head(preamble.system, preamble.tools, cache=cache)
            opening = provider.encode_message(Prompt(preamble.opening, tier="untrusted")) if preamble.opening else b""
            whole = body + opening
            heads[cache] = _EncodedHead(body, opening, most_bytes(whole), _digest(orjson.dumps(provider.route) + whole))
        return heads[cache]

    def _encode(self, history: History) -> _Encoded:
        new = []
        node: History | None = history
        while node and node not in self._encoded:
            new.append(node)
            node = node.before
        last = self._encoded[node] if node else _NOTHING
        for node in reversed(new):
            message = node.message
            chunk = self._provider.encode_message(message)
            images = message.images if isinstance(message, Prompt) else ()
            last = self._encoded[node] = _Encoded(
                last,
                chunk,
                last.text_bytes + most_bytes(chunk) + 1 - sum(len(image.base64) for image in images),
                last.images + len(images),
                _digest(last.digest + chunk),
                _Anchor(message, last) if isinstance(message, Reply) and message.usage else last.anchor,
            )
        return last


def counted_bound_tokens(count: int) -> int:
    """The bound that a provider's own count gives. Anthropic calls its count an estimate, so there is a margin."""
    return count + count // 20 + 256


def most_bytes(chunk: bytes) -> int:
    """The chunk's length, or that of its NFKC form if more: some tokenizers normalise, and U+FDFA then has 33 bytes."""
    if chunk.isascii():
        return len(chunk)
    text, grown = chunk.decode(errors="replace"), 0
    for start in range(0, len(text), _PIECE_CHARACTERS):
        piece = text[start : start + _PIECE_CHARACTERS]
        if (normal := unicodedata.normalize("NFKC", piece)) != piece:
            grown += max(0, len(normal.encode()) - len(piece.encode()))
    return len(chunk) + grown


def _digest(content: bytes) -> bytes:
    return blake2b(content, digest_size=16).digest()
