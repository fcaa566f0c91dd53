"""What only the operator does: sign cards, revoke them, and replace the signing key."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from pathlib import Path

from actors.budget.stored_ledger import DAY_MS
from actors.errors import UsageError
from actors.money import Dollars, optional_usd, parse_usd
from actors.ports import Route
from orchestrator.clock import Clock
from orchestrator.home import PathArg, find_home
from orchestrator.pricing.card import RATE_CLASSES, Card, Rates, per_million, usual_unbilled_statuses, with_cache_read
from orchestrator.pricing.files import changing, replace_file
from orchestrator.pricing.given import moment_ms
from orchestrator.pricing.keys import (
    SigningKey,
    ensure_hmac_key,
    install_signing_key,
    open_signing_key,
    read_public_keys,
    refuse_newer_signing_key,
    signed_by,
)
from orchestrator.pricing.rates_file import RATES_FILE, RatesSource, SignedCard, Status, encode_rates
from orchestrator.providers.models import image_token_bound
from orchestrator.providers.price_options import STANDARD_OPTIONS, price_option
from orchestrator.providers.routes import resolve_route
from orchestrator.settings import ModelSettings

VALID_DAYS = 90
# A card begins this much early, so that a machine whose clock is behind can use it at once.
CLOCK_SKEW_MS = 300_000


@dataclass(frozen=True, slots=True)
class PriceTier:
    """A long-context tier of a card.

    Dollars per million tokens, for every token of a request whose input passes `above_input_tokens`. Providers cache
    unasked, so with no `cache_read` a read is priced as input.
    """

    above_input_tokens: int
    input: Dollars
    output: Dollars
    cache_read: Dollars | None = None
    cache_write: Dollars | None = None
    cache_write_1h: Dollars | None = None

    def to_rates(self) -> Rates:
        input, output = parse_usd(self.input, "The input rate"), parse_usd(self.output, "The output rate")
        cache = [
            None if (rate := getattr(self, name)) is None else parse_usd(rate, f"The {name} rate")
            for name in RATE_CLASSES[2:]
        ]
        return per_million(with_cache_read(Rates(self.above_input_tokens, input, output, *cache)))


def tiered_rates(tiers: Iterable[PriceTier]) -> tuple[Rates, ...]:
    return tuple(sorted((tier.to_rates() for tier in tiers), key=lambda rates: rates.above_input_tokens))


def find_route(model: str, base_url: str | None, options: Iterable[str]) -> Route:
    """The route that requests with these options take."""
    values: dict[str, str] = {}
    for option in options:
        name, _, value = (part.strip().lower() for part in option.partition("="))
        name = name.replace("-", "_")
        if name not in STANDARD_OPTIONS or not value or values.setdefault(name, value) != value:
            raise UsageError(
                "A card's options are its service tier, speed and region, each once, as in service_tier=flex, "
                f"speed=fast or inference_geo=us. Got {option[:80]!r}."
            )
    route = resolve_route(model, base_url, ModelSettings(service_tier=values.pop("service_tier", None)))
    others = list(filter(None, map(price_option, values, values.values())))
    if others and route.protocol != "anthropic":
        raise UsageError(
            f"Only anthropic: models take {others[0][:80]}. For a faster tier, give service_tier=priority."
        )
    return replace(route, options=tuple(sorted((*route.options, *others))))


def sign_card(
    home: PathArg,
    model: str | Route,
    *,
    base_url: str | None = None,
    input: Dollars,
    output: Dollars,
    cache_read: Dollars | None = None,
    cache_write: Dollars | None = None,
    cache_write_1h: Dollars | None = None,
    context_window: int,
    input_limit: int | None = None,
    output_limit: int | None = None,
    image_tokens: int | None = None,
    search_fee: Dollars | None = None,
    search_tokens: int | None = None,
    tiers: Iterable[PriceTier] = (),
    options: Iterable[str] = (),
    aliases: Iterable[str] = (),
    covers: Iterable[str] = (),
    valid_from: date | None = None,
    valid_until: date | None = None,
    write_off_lost: bool = False,
    unbilled_statuses: Iterable[int] | None = None,
) -> Card:
    """Sign a card into `home`, in place of the route's earlier ones. Rates are dollars per million tokens.

    `options` are the route's, such as "service_tier=flex". The card lasts 90 days unless `valid_until` is given. A
    date, or a time with no zone, is in UTC. `search_fee` is dollars per 1,000 web searches, and `search_tokens` the
    most that one of them adds to the input.
    """
    route = model if isinstance(model, Route) else find_route(model, base_url, _listed(options))
    base = PriceTier(0, input, output, cache_read, cache_write, cache_write_1h)
    from_ms = Clock().now_ms() - CLOCK_SKEW_MS if valid_from is None else moment_ms(valid_from, "valid_from")
    unbilled = usual_unbilled_statuses(route) if unbilled_statuses is None else unbilled_statuses
    card = Card(
        route=route,
        version=1,
        valid_from_ms=from_ms,
        valid_until_ms=from_ms + VALID_DAYS * DAY_MS if valid_until is None else moment_ms(valid_until, "valid_until"),
        rates=tiered_rates([base, *tiers]),
        context_window=context_window,
        input_limit=input_limit,
        output_limit=context_window if output_limit is None else output_limit,
        image_tokens=image_token_bound(route.model) if image_tokens is None else image_tokens,
        search_fee=optional_usd(search_fee, "search_fee"),
        search_tokens=search_tokens,
        aliases=_listed(aliases),
        covers=_listed(covers),
        unbilled_statuses=tuple(sorted(set(unbilled))),
        write_off_lost=write_off_lost,
    )
    return sign_cards(find_home(home), [card])[0]


def _listed(names: Iterable[str]) -> tuple[str, ...]:
    """The names as a tuple. A single string is one name, not a list of its letters."""
    return (names,) if isinstance(names, str) else tuple(names)


def sign_cards(home: Path, drafts: Sequence[Card]) -> list[Card]:
    """Sign all or none, each as its route's next version. It supersedes the cards that it leaves no time to."""
    with changing(home):
        cards = RatesSource(home / RATES_FILE).read()
        key = open_signing_key(home)
        ensure_hmac_key(home)
        verify, at_ms = partial(signed_by, (key.public_key,)), Clock().now_ms()
        for draft in drafts:
            earlier = [index for index, signed in enumerate(cards) if signed.card.route == draft.route]
            for index in earlier:
                old = cards[index]
                is_covered = max(old.card.valid_from_ms, at_ms) >= draft.valid_from_ms
                if old.status == "active" and is_covered and old.verifies(verify):
                    cards[index] = _sign(key, old.card, "superseded")
            cards.append(_sign(key, replace(draft, version=len(earlier) + 1), "active"))
        replace_file(home / RATES_FILE, encode_rates(cards))
    return [signed.card for signed in cards[len(cards) - len(drafts) :]]


def revoke_cards(home: Path, matches: Callable[[Card], bool]) -> list[Card]:
    """Revoke the active cards that match, and return them. They still price the requests that they admitted."""
    revoked = []
    with changing(home):
        cards = RatesSource(home / RATES_FILE).read()
        for index, signed in enumerate(cards):
            if signed.status == "active" and matches(signed.card):
                key = open_signing_key(home)
                # A card that doesn't verify gets no signature of ours, or it could price attested usage.
                is_ours = signed.verifies(partial(signed_by, (key.public_key,)))
                cards[index] = _sign(key, signed.card, "revoked") if is_ours else replace(signed, status="revoked")
                revoked.append(signed.card)
        if revoked:
            replace_file(home / RATES_FILE, encode_rates(cards))
    return revoked


def rotate_signing_key(home: Path) -> str:
    """Make a new signing key, sign every card that verifies with it too, and return its public key.

    The old signing key is not needed. The old signatures stay, so an interruption leaves every card usable.
    """
    with changing(home):
        if not (public_keys := read_public_keys(home, {})):
            raise UsageError(f"{home} has no key to replace. The first is made by: orchestrator rates sign MODEL")
        refuse_newer_signing_key(home)
        key = SigningKey()
        cards = [
            replace(signed, signatures=(key.sign(signed.statement), *signed.signatures))
            if signed.verifies(partial(signed_by, public_keys))
            else signed
            for signed in RatesSource(home / RATES_FILE).read()
        ]
        replace_file(home / RATES_FILE, encode_rates(cards))
        install_signing_key(home, key)
    return key.public_key


def _sign(key: SigningKey, card: Card, status: Status) -> SignedCard:
    unsigned = SignedCard(card, status, (), card.stored)
    return replace(unsigned, signatures=(key.sign(unsigned.statement),))
