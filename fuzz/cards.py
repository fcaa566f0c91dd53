"""Cards and dollars: only `UsageError` is raised, a changed card never verifies, and an amount is read exactly."""

import re
import tempfile
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from functools import cache, partial
from pathlib import Path

from actors.errors import UsageError
from actors.money import format_usd, parse_usd
from actors.ports import Route
from orchestrator.pricing.card import Card, Rates
from orchestrator.pricing.given import read_card_file
from orchestrator.pricing.keys import SigningKey, signed_by
from orchestrator.pricing.rates_file import RatesSource, SignedCard, encode_rates, governing

_KEY = SigningKey(bytes(32))
_ROUTE = Route("openai", "openai-responses", "http://127.0.0.1:1/v1", "gpt-5", ("service_tier=flex",))
_RATES = (Rates(0, 1, 10, 1, None, None), Rates(200_000, 2, 15, 1, 2, 4))
_CARD = Card(_ROUTE, 1, 0, 9_000, _RATES, 400_000, 8_192, 3_000, ("gpt",), ("audio_tokens",), (400, 429), False)
_verify = partial(signed_by, (_KEY.public_key,))
_scratch = cache(tempfile.TemporaryDirectory)


def rates_seeds():
    for status in ("active", "revoked"):
        signed = SignedCard(replace(_CARD, version=len(status)), status, (), {})
        signatures = (_KEY.sign(signed.statement),)
        yield encode_rates([replace(signed, signatures=signatures, stored=signed.card.stored)], indent=False)


def check_rates(data):
    try:
        cards = RatesSource(None, data.decode(errors="surrogateescape"), from_environment=True).read()
    except UsageError:
        return
    for signed in cards:
        hash(signed.card.route)
        if signed.verifies(_verify):
            assert signed.card == replace(_CARD, version=len(signed.status))
            assert signed.card.terms.rates
    if cards:
        governing(cards, 1)
        encode_rates(cards)


def card_file_seeds():
    yield b'input = 3\noutput = "$15"\nvalid_until = 2027-03-31\naliases = ["a"]\nunbilled_statuses = "400, 429"\n'
    yield b'context_window = "200,000"\n[[tiers]]\nabove_input_tokens = 200_000\ninput = 6.0\noutput = 22.5\n'
    yield b'{"input": 0.25, "cacheWrite1h": 6, "valid_from": "31 March 2027", "write_off_lost": true, "covers": "x"}'


def check_card_file(data):
    (path := Path(_scratch().name, "card.toml")).write_bytes(data)
    with suppress(UsageError):
        assert read_card_file(path)


def dollar_seeds():
    return [b"1.50", b"$1,234.50", b"USD 0.000001", b" 2 usd", b"1,000,000", b".5"]


def check_dollars(data):
    text = data.decode(errors="surrogateescape")
    try:
        microusd = parse_usd(text)
    except UsageError:
        return
    assert Fraction(microusd, 10**6) == Fraction(re.sub(r"[^0-9.]", "", text))
    assert "-" not in text and parse_usd(format_usd(microusd)) == microusd
