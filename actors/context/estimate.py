"""Local guesses at token counts. They serve display and compaction, and are never priced."""

import string
from collections.abc import Sequence
from dataclasses import dataclass

from actors.messages import Document, File, Message, Part, Prompt, Reply

IMAGE_GUESS_TOKENS = 1_600
# Providers bill from about 250 to over 3,000 for a page.
PAGE_GUESS_TOKENS = 1_600
_MESSAGE_GUESS_TOKENS = 5
_CALL_GUESS_TOKENS = 10
_SEARCH_BYTES_PER_TOKEN = 3  # A search's results are sent back sealed, and are input again.
# Each byte becomes its kind: a small letter, a capital, a digit, a space, a part of a wider character, or a mark.
_KINDS = bytes(
    ord(
        "a" if character in string.ascii_lowercase
        else "A" if character in string.ascii_uppercase
        else "0" if character in string.digits
        else " " if character == " "
        else "." if character.isascii()
        else "u"
    )
    for character in map(chr, range(256))
)  # fmt: skip
_WORD_OR_GAP = bytes.maketrans(b"A0u.", b"aaa ")


@dataclass(frozen=True, slots=True)
class Estimate:
    """A local guess at a request's tokens, and never a provider's count.

    `calibrated` says that it was scaled by the last one.
    """

    tokens: int
    calibrated: bool


def guess_text(text: str) -> int:
    """Guess a text's tokens. The weights are hundredths of a token for each byte, fitted to real tokenizers.

    A space joins its word or its indent, so it is nearly free. A digit beside a capital means a key or base64, which
    hardly pack.
    """
    count = (kinds := text.encode().translate(_KINDS)).count
    spaces, digits, marks, wide = count(b" "), count(b"0"), count(b"."), count(b"u")
    letters, seams = len(kinds) - spaces - digits - marks - wide, count(b"0A") + count(b"A0")
    return (letters * 22 + spaces * 8 + digits * 95 + marks * 48 + wide * 33 + seams * 300 + 99) // 100


def count_words(text: str) -> int:
    """About the fewest tokens that any tokenizer makes of the text. The guess can be far too high, as for a ruled line.

    In a script that has no spaces, four characters count as a word.
    """
    kinds = (b" " + text.encode()).translate(_KINDS)
    return max(kinds.translate(_WORD_OR_GAP).count(b" a"), kinds.count(b"u") // 12)


def guess_files(files: Sequence[File]) -> int:
    if not files:  # Most messages have none, and this is on their path.
        return 0
    return sum(PAGE_GUESS_TOKENS * file.pages if isinstance(file, Document) else IMAGE_GUESS_TOKENS for file in files)


def guess_message(message: Message) -> int:
    if isinstance(message, Prompt):
        return _MESSAGE_GUESS_TOKENS + guess_text(message.text) + guess_files(message.files)
    if isinstance(message, Reply):
        calls = sum(_CALL_GUESS_TOKENS + guess_text(call.name + call.arguments) for call in message.calls)
        has_searched = message.searches or (message.usage and message.usage.web_searches)
        results = len(message.native) // _SEARCH_BYTES_PER_TOKEN if has_searched else 0
        return _MESSAGE_GUESS_TOKENS + guess_text(message.text) + calls + results
    return sum(_MESSAGE_GUESS_TOKENS + guess_text(each.text) + guess_files(each.files) for each in message.results)


def calibrate(guess: int, last_metered: Reply | None) -> Estimate:
    """Start from what the provider last counted, and guess only at the difference."""
    if last_metered is None or last_metered.usage is None or not last_metered.request_guess:
        return Estimate(guess, calibrated=False)
    counted, guessed = last_metered.usage.all_input_tokens, last_metered.request_guess
    if guess < guessed:
        return Estimate(guess * counted // guessed, calibrated=True)
    return Estimate(counted + (guess - guessed) * scale_percent(last_metered) // 100, calibrated=True)


def scale_percent(last_metered: Reply | None) -> int:
    """How many tokens this provider counts in more text, for each hundred that are guessed."""
    if last_metered is None or last_metered.usage is None or not last_metered.request_guess:
        return 100
    # A short request is mostly the provider's own preamble, and images have sizes of their own. Neither says much
    # about text, so the ratio is damped, and kept within what tokenizers differ by.
    ratio = 100 * (last_metered.usage.all_input_tokens + 1_000) // (last_metered.request_guess + 1_000)
    return max(60, min(200, ratio))


def clip(text: str, max_tokens: int) -> str:
    """The text's beginning and end, with a notice between them, if it is guessed at more than `max_tokens`."""
    if len(text) <= max_tokens // 4:  # No character is guessed at more than four.
        return text
    clipped, kept = text, len(text)
    while kept and (guess := guess_text(clipped)) > max_tokens:
        kept = kept * max(0, max_tokens) * 19 // (guess * 20)
        notice = f"\n[... {len(text) - kept:,} characters left out to fit the context window ...]\n"
        clipped = text[: kept - kept // 4] + notice + text[len(text) - kept // 4 :]
    return clipped


def clip_parts(parts: Sequence[Part], max_tokens: int) -> list[Part]:
    """Clip the texts to `max_tokens` in all. A short one stays whole, and leaves its spare share to longer ones."""
    clipped = list(parts)
    texts = sorted((len(part), index, part) for index, part in enumerate(parts) if isinstance(part, str))
    for done, (_, index, text) in enumerate(texts):
        clipped[index] = text = clip(text, max_tokens // (len(texts) - done))
        if done + 1 < len(texts):
            max_tokens -= guess_text(text)
    return clipped
