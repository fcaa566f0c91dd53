"""What a request's input can be billed as, added up as its parts are read."""

import re

from actors.context.assembly import FRESH_MARGIN_TOKENS, most_bytes
from actors.context.estimate import IMAGE_GUESS_TOKENS, guess_text
from actors.metering.projection import Terms
from orchestrator.providers.wire_json import Json, dump_large

# Other kinds, such as SVG, may be read as text or as a document.
_PICTURE = re.compile(r"image/(?:png|jpe?g|webp|gif|hei[cf])(?![\w+.-])", re.IGNORECASE)
# A call's arguments are JSON inside a string, which a server may parse. These escapes then outgrow their 7 bytes.
_GROWING_ESCAPE = re.compile(rb"\\\\u(?i:3[23]..|fdf.|0f7[79]|203[47]|2057|22[23]0|222d|2a0c)")
_MOST_GROWTH_BYTES = 26
_BASE64 = re.compile(rb'[",][\w+/-]{256,}')


class Tally:
    """The input of one request. It starts as the body's bytes, since a token is at least a byte.

    `is_countable` says that the provider's count of the request would be of all that it then bills.
    """

    __slots__ = ("_hidden_tokens", "_images", "_may_fill_window", "_text_bytes", "is_countable")

    def __init__(self, data: bytes, compact: bytes) -> None:
        """`compact` is the body with its escapes undone."""
        growth_bytes = _MOST_GROWTH_BYTES * _GROWING_ESCAPE.subn(b"", compact)[1]
        self.is_countable = True
        self._text_bytes = max(len(data), most_bytes(compact)) + growth_bytes
        self._hidden_tokens = FRESH_MARGIN_TOKENS
        self._images = 0
        self._may_fill_window = False

    def add_hidden(self, tokens: int) -> None:
        """Count input that the provider writes itself, such as the definition of a tool that it knows by name."""
        self._hidden_tokens += tokens

    def add_image(self, media_type: str, base64: str) -> None:
        """An image whose bytes are in the body. They are no text, so they leave the count."""
        if _PICTURE.match(media_type) and base64.isascii():
            self._images += 1
            self._text_bytes -= len(base64)
        else:
            self.add_unseen()

    def add_image_url(self, url: str) -> None:
        """Count an image given by URL. Anything may be behind an address or a file's id, and an image can cost more
        than its share of the window."""
        if url.startswith("data:") and (start := url.find(";base64,", 0, 64)) > 0:
            self.add_image(url[5:start], url)
        else:
            self._images += 1
            self.add_unseen()

    def add_document(self) -> None:
        """A document whose bytes are in the body. They don't bound it: it is compressed, and its pages are images."""
        self._may_fill_window = True

    def add_unseen(self) -> None:
        """Note input that can't be measured, since it lies elsewhere or is of an unknown kind."""
        self._may_fill_window, self.is_countable = True, False

    def bound_tokens(self, terms: Terms) -> int:
        tokens = self._text_bytes + self._hidden_tokens + self._images * (terms.image_tokens or 0)
        if self._may_fill_window or (self._images and terms.image_tokens is None):
            return max(tokens, terms.window_tokens)
        return tokens

    def room_tokens(self, document: Json, terms: Terms, wanted: int) -> int:
        """How much of `wanted` the text is likely to leave of the window. It is a guess, and bounds nothing."""
        if self._text_bytes + wanted <= terms.window_tokens:
            return wanted
        # Images and sealed thinking would pass for the densest of text.
        guess = guess_text(_BASE64.sub(b"", dump_large(document)).decode()) + self._images * IMAGE_GUESS_TOKENS
        return min(wanted, terms.window_tokens - guess * 11 // 10)
