"""A number with its noun, as messages say it."""


def plural(number: int, noun: str, nouns: str | None = None) -> str:
    """Format a count, as in "1 item" or "1,200 items". `nouns` is for a plural that is not made by adding s."""
    return f"{number:,} {noun if number == 1 else nouns or noun + 's'}"
