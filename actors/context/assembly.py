"""Turns a history into a request's bytes, with a bound on the input tokens that they can be billed as."""

import unicodedata
from collections import Counter
from dataclasses import dataclass
from hashlib import blake2b
from weakref import WeakKeyDictionary, ref

import orjson

from actors.context.estimate import guess_files, guess_text
from actors.context.history import History
from actors.messages import Document, File, Prompt, Reply, ToolSpec, files_in
from actors.ports import Provider

# A token is at least a byte. These margins cover the preambles that providers add.
FRESH_MARGIN_TOKENS = 1_024
EXTENDED_MARGIN_TOKENS = 64
# The bytes after the messages: the output cap and the closing brackets.
_TAIL_BYTES = 128
# Normalising takes quadratic time over a run of combining marks, so it is done in pieces.
_PIECE_CHARACTERS = 256
# A request's digest is that of its head, then that of its messages, then that of each document.
_DIGEST_CHARACTERS = 32
_SOUGHT_CHARACTERS = 256
# Each combination of a model's settings encodes a message anew, and a chat may have another for each turn.
_MAX_FORMS = 4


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
class _Documents:
    """The PDFs of a conversation.

    `digests` tell them and the route apart. `covered_tokens` is the least input that a metered request with all of
    them had, which bounds them wherever they stand. It is None until there has been one.
    """

    digests: str
    guess: int
    covered_tokens: int | None = None

    def after(self, reply: Reply) -> "_Documents":
        """Update `covered_tokens` from a reply. Its digest names what was really sent, which a hook or a compaction may
        have changed."""
        sent = reply.request_digest[2 * _DIGEST_CHARACTERS :]
        if not reply.usage or (sent != self.digests and _each_digest(self.digests) - _each_digest(sent)):
            return self
        tokens = reply.usage.all_input_tokens
        return self if self.covered_tokens and self.covered_tokens <= tokens else _Documents(self.digests, 0, tokens)


@dataclass(slots=True, weakref_slot=True, eq=False, repr=False)
class _Encoded:
    """One message's bytes, as the assembler with this `token` wrote them. `other` is another assembler's.

    `marked` is the `chunk` with a cache breakpoint, for as long as a later request will want that. The other fields
    cover the conversation up to it. `text_bytes` is the most bytes that a tokenizer can make of it, files left out.
    `metered` is its newest metered reply, and `asked` the messages of the request which that answered.
    """

    before: "_Encoded | None"
    chunk: bytes
    text_bytes: int
    images: int
    digest: bytes
    metered: Reply | None
    asked: "_Encoded | None"
    documents: _Documents | None
    token: object = None
    other: "_Encoded | None" = None
    marked: bytes | None = None


_NOTHING = _Encoded(None, b"", 0, 0, b"", None, None, None)


@dataclass(frozen=True, slots=True)
class Assembled:
    """An encoded request, without its output cap. It shares its bytes with other turns and forks until it is sent."""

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

    @property
    def has_new_documents(self) -> bool:
        """Whether it has a PDF that no usage has covered yet."""
        return self._last.documents is not None and self._last.documents.covered_tokens is None

    @property
    def new_documents_guess(self) -> int:
        return self._last.documents.guess if self._last.documents else 0

    def input_bound_tokens(self, image_tokens: int | None, window_tokens: int | None = None) -> int | None:
        """The most input tokens that the request can be billed, or None if a file has no bound. A new PDF is bounded by
        the window, since its size says nothing."""
        last = self._last
        if last.images and image_tokens is None:
            return None
        marks = sum([len(chunk) - len(node.chunk) for node, chunk in self._with_breakpoints.items()])
        fresh_bytes = self._head_bytes + last.text_bytes + marks + _TAIL_BYTES
        bound = fresh_bytes + last.images * (image_tokens or 0) + FRESH_MARGIN_TOKENS
        if last.documents:
            if last.documents.covered_tokens is None:
                return window_tokens
            bound += last.documents.covered_tokens
        if (reply := last.metered) and (asked := last.asked) and reply.usage and self._extends(reply, asked):
            added = last.text_bytes - asked.text_bytes + (last.images - asked.images) * (image_tokens or 0)
            # Not the smaller of the two: a provider that once counted more than the bytes will do so again.
            extended = reply.usage.total_tokens + added + EXTENDED_MARGIN_TOKENS
            return extended if reply.usage.all_input_tokens > bound - added else min(bound, extended)
        return bound

    def has_head_of(self, reply: Reply) -> bool:
        """Whether it begins as the request that the reply answered did, and so can read that one's cache."""
        return reply.request_digest.startswith(self.digest[:_DIGEST_CHARACTERS])

    def _extends(self, reply: Reply, asked: _Encoded) -> bool:
        head, documents = self.digest[:_DIGEST_CHARACTERS], self.digest[2 * _DIGEST_CHARACTERS :]
        return reply.request_digest == head + asked.digest.hex() + documents


class Assembler:
    """The encoder of histories for one provider, which encodes each message once.

    What it keeps goes when the history goes.
    """

    def __init__(self, provider: Provider) -> None:
        self._provider = provider
        self._heads: WeakKeyDictionary[Preamble, dict[bool, _EncodedHead]] = WeakKeyDictionary()
        self._token = object()  # A history that referred to the assembler would keep its provider alive.
        # A fork keeps its parent's bytes alive after the parent has dropped them. Its siblings must find them still.
        self._fork_points: WeakKeyDictionary[History, ref[_Encoded]] = WeakKeyDictionary()

    def assemble(self, preamble: Preamble, history: History, shared: History | None, *, cache: bool) -> Assembled:
        """Encode a request. `shared` is where the history was forked: a breakpoint there lets siblings share a
        cache."""
        head = self._head(preamble, cache)
        last = self._encode(history)
        if shared and (fork_point := self._form_of(shared)):
            self._fork_points[shared] = ref(fork_point)
        with_breakpoints = {}
        # Two back is where the last request ended, which many tool calls would put beyond the provider's lookback.
        for node in (shared, history.before and history.before.before, history) if cache else ():
            if node and (encoded := self._form_of(node)):
                marked = encoded.marked or self._provider.encode_message(node.message, breakpoint=True)
                if marked == encoded.chunk:  # As in every protocol that has no breakpoints.
                    encoded.marked = encoded.chunk
                else:
                    with_breakpoints[encoded] = marked
                    encoded.marked = marked if node is shared or node is history else None
        digest = (head.digest + last.digest).hex() + (last.documents.digests if last.documents else "")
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

    def _form_of(self, node: History) -> _Encoded | None:
        form: _Encoded | None = node.encoded
        while form and form.token is not self._token:
            form = form.other
        if form is None and node.encoded and (dropped := self._fork_points.get(node)):
            return dropped()
        return form

    def _encode(self, history: History) -> _Encoded:
        new, known = [], None
        node: History | None = history
        while node and not (known := self._form_of(node)):
            new.append(node)
            node = node.before
        last = known or _NOTHING
        for node in reversed(new):
            message = node.message
            chunk = self._provider.encode_message(message)
            files, documents = files_in(message), last.documents
            text_bytes, images = most_bytes(chunk) + 1, last.images
            for file in files:
                text_bytes -= _bytes_in(chunk, file)
                if isinstance(file, Document):
                    documents = self._with(documents, file)
                else:
                    images += 1
            if documents and isinstance(message, Reply):
                documents = documents.after(message)
            metered = message if isinstance(message, Reply) and message.request_digest else None
            last = node.encoded = _Encoded(
                last,
                chunk,
                last.text_bytes + text_bytes,
                images,
                _digest(last.digest + chunk),
                metered or last.metered,
                last if metered else last.asked,
                documents,
                self._token,
                _newest_forms(node.encoded),
            )
        return last

    def _with(self, before: _Documents | None, document: Document) -> _Documents:
        digest, guess = (
            _digest(orjson.dumps(self._provider.route) + document.base64.encode()).hex(),
            guess_files([document]),
        )
        return _Documents(before.digests + digest, before.guess + guess) if before else _Documents(digest, guess)


def _newest_forms(newest: _Encoded | None) -> _Encoded | None:
    """Drop a message's oldest encodings, to make room for one more."""
    form, kept = newest, 1
    while form and kept < _MAX_FORMS - 1:
        form, kept = form.other, kept + 1
    if form:
        form.other = None
    return newest


def _bytes_in(chunk: bytes, file: File) -> int:
    """How many of a chunk's bytes are the file's. An application's own provider may not have written it as base64."""
    return len(file.base64) if file.base64[:_SOUGHT_CHARACTERS].encode() in chunk else 0


def _each_digest(digests: str) -> Counter[str]:
    return Counter(digests[at : at + _DIGEST_CHARACTERS] for at in range(0, len(digests), _DIGEST_CHARACTERS))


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
