"""Local guesses at token counts. They serve display and compaction, and are never priced."""

import string
from dataclasses import dataclass

from actors.messages import Message, Prompt, Reply

IMAGE_GUESS_TOKENS = 1_600
_MESSAGE_GUESS_TOKENS = 5
_CALL_GUESS_TOKENS = 10
_WORDS = (string.ascii_letters + " ").encode()
_NOT_ASCII = bytes(range(128, 256))


@dataclass(frozen=True, slots=True)
class Estimate:
    """Never a provider's count. `calibrated` says that it was scaled by the last one."""

    tokens: int
    calibrated: bool


def guess_text(text: str) -> int:
    """Words pack several bytes to a token; digits, punctuation and line breaks hardly pack at all."""
    data = text.encode()
    rest = data.translate(None, _WORDS)
    marks = len(rest.translate(None, _NOT_ASCII))
    return ((len(data) - len(rest)) * 20 + marks * 75 + (len(rest) - marks) * 40 + 99) // 100


def guess_message(message: Message) -> int:
    if isinstance(message, Prompt):
        return _MESSAGE_GUESS_TOKENS + guess_text(message.text) + IMAGE_GUESS_TOKENS * len(message.images)
    if isinstance(message, Reply):
        calls = sum(_CALL_GUESS_TOKENS + guess_text(call.name + call.arguments) for call in message.calls)
        return _MESSAGE_GUESS_TOKENS + guess_text(message.text) + calls
    return sum(_MESSAGE_GUESS_TOKENS + guess_text(result.text) for result in message.results)


def calibrate(guess: int, last_metered: Reply | None) -> Estimate:
    """Start from what the provider last counted, and guess only at the difference."""
    if last_metered is None or last_metered.usage is None or not last_metered.request_guess:
        return Estimate(guess, calibrated=False)
    counted, guessed = last_metered.usage.all_input_tokens, last_metered.request_guess
    if guess < guessed:
        return Estimate(guess * counted // guessed, calibrated=True)
    # A short request is mostly the provider's own preamble, so its ratio says little about more text.
    return Estimate(counted + (guess - guessed) * (counted + 1_000) // (guessed + 1_000), calibrated=True)


def clip(text: str, max_tokens: int) -> str:
    """The text's beginning and end, with a notice between them, if it is guessed at more than `max_tokens`."""
    if len(text) <= max_tokens // 2:
        return text
    clipped, kept = text, len(text)
    while kept and (guess := guess_text(clipped)) > max_tokens:
        kept = kept * max_tokens * 9 // (guess * 10)
        notice = f"\n[... {len(text) - kept:,} characters left out to fit the context window ...]\n"
        clipped = text[: kept - kept // 4] + notice + text[len(text) - kept // 4 :]
    return clipped
