"""`orchestrator rates`: sign, list, revoke and export rate cards, and rotate keys."""

import argparse
import os
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import orjson

from actors.errors import UsageError
from actors.ports import Route
from orchestrator.cli.confirming import add_yes, chosen, confirmed, has_person
from orchestrator.cli.output import add_output_format, note, say, say_json
from orchestrator.cli.rates_views import card_json, card_text, differences_text
from orchestrator.clock import Clock
from orchestrator.home import find_home
from orchestrator.pricing import keys
from orchestrator.pricing.card import RATE_CLASSES, Card
from orchestrator.pricing.drafting import Draft, draft_cards
from orchestrator.pricing.expiry import NOTICE_MS, covered_until_ms, ending_warning
from orchestrator.pricing.given import Given, read_card_file, read_flags
from orchestrator.pricing.rates_file import (
    RATES_FILE,
    RATES_VARIABLE,
    RatesSource,
    SignedCard,
    Verify,
    encode_rates,
    find_rates,
    governing,
)
from orchestrator.pricing.renewing import card_in_use, renew
from orchestrator.pricing.signing import find_route, revoke_cards, rotate_signing_key, sign_cards
from orchestrator.providers.models import EXAMPLE
from orchestrator.providers.routes import resolve_route, split_model

_ON_LOSS = """A request is lost when it may have been billed and no usage came, as when a stream is cut.
  close      Each max_usd above it closes until you reconcile. This is the strict form.
  write off  It counts at its worst case, the cost stays unknown, and the work goes on."""


def configure_rates(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)

    def add(name: str, handler: Callable[[argparse.Namespace], int], summary: str) -> argparse.ArgumentParser:
        action = actions.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        action.set_defaults(handler=handler)
        add_output_format(action)
        return action

    _configure_sign(add("sign", _sign, "draft models' rate cards, show them, and sign them"))
    add("list", _list, "show the cards in use").add_argument("--all", action="store_true", help="superseded ones too")
    revoke = add("revoke", _revoke, "stop cards from admitting requests; past costs stand")
    revoke.add_argument("card", metavar="MODEL|DIGEST", help="all of a model's cards, or one card by its digest")
    revoke.add_argument("--base-url", metavar="URL", help="only the model's cards for this endpoint")
    what = add("export", _export, "print the cards and catalog; never a secret").add_mutually_exclusive_group()
    what.add_argument("--public-key", action="store_true", help=f"print the value for {keys.PUBLIC_VARIABLE} instead")
    what.add_argument("--env", action="store_true", help="print both as shell variables")
    rotate = add("rotate", _rotate, "replace a key; past costs stand")
    rotate.add_argument("key", choices=["hmac", "signing"], type=str.lower)
    add_yes(rotate)


def _configure_sign(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", metavar="MODEL", help=f"such as {EXAMPLE}; the flags apply to each")
    parser.add_argument("--base-url", metavar="URL", help="the endpoint, if not the provider's usual one")
    parser.add_argument(
        "--option", action="append", default=[], metavar="NAME=VALUE", help="service_tier, speed or inference_geo"
    )
    parser.add_argument("--from", dest="file", type=Path, metavar="FILE", help="TOML or JSON; flags win over it")
    parser.add_argument("--renew", action="store_true", help="keep the choices of the model's last card")
    add_yes(parser)
    add = parser.add_argument_group("rates, in dollars per million tokens (default: the list's)").add_argument
    for name in RATE_CLASSES:
        add("--" + name.replace("_", "-"), metavar="USD")
    add("--search-fee", metavar="USD", help="for 1,000 web searches by the provider")
    add("--prices-of", metavar="MODEL", help="take another model's list prices")
    add = parser.add_argument_group("terms").add_argument
    add("--context-window", metavar="TOKENS")
    add("--input-limit", metavar="TOKENS", help="default: the model's own where it is known, or else the window")
    add("--output-limit", metavar="TOKENS", help="default: the window")
    add("--image-tokens", metavar="TOKENS", help="the most that one image can count as")
    add("--search-tokens", metavar="TOKENS", help="the most that one web search adds; default: a whole window")
    add("--alias", dest="aliases", action="append", metavar="NAME", help="another name that replies may carry")
    add("--covers", action="append", metavar="MODIFIER", help="a reported price modifier that these rates allow for")
    add("--valid-from", metavar="DATE", help="default: now")
    add("--valid-until", metavar="DATE", help="default: 90 days on")
    add("--unbilled-statuses", metavar="LIST", help="HTTP errors that cost nothing, such as 400,429; or none")
    add("--write-off-lost", action=argparse.BooleanOptionalAction, help="count a lost request at its bound, and go on")


def _sign(arguments: argparse.Namespace) -> int:
    home = find_home()
    routes = dict.fromkeys(find_route(model, arguments.base_url, arguments.option) for model in arguments.models)
    given = (read_card_file(arguments.file) if arguments.file else {}) | read_flags(vars(arguments))
    drafts = _drafts(home, list(routes), given, renewing=arguments.renew)
    is_settled = arguments.yes or arguments.renew or "write_off_lost" in given
    choice: dict[str, Any] = {}
    if not is_settled and has_person() and keys.can_sign(home):
        note(_ON_LOSS)
        answers = {"close": False, "write off": True}
        choice["write_off_lost"] = chosen("What should a lost request do? [C]lose, or [w]rite off:", answers)
    cards: list[Card] = []
    for draft, in_use in drafts:
        own = [replace(card, **choice) for card in draft.cards]
        note("\n" * bool(cards) + "\n".join([*draft.notes, *(card_text(card, "draft") for card in own)]))
        if in_use:
            note(differences_text(in_use, own[0], renewing=arguments.renew))
        cards += own
    if not confirmed("Sign this?" if len(drafts) == 1 else f"Sign these {len(drafts)} models?", arguments.yes):
        return 1
    _report(arguments, sign_cards(home, cards), "signed")
    return 0


def _drafts(home: Path, routes: list[Route], given: Given, *, renewing: bool) -> list[tuple[Draft, Card | None]]:
    """Each route's draft, with its card in use. An error names every model that has none."""
    drafts, problems, at_ms = [], [], Clock().now_ms()
    for route in routes:
        in_use = card_in_use(home, route, at_ms)
        try:
            drafts.append((draft_cards(route, renew(home, route, given) if renewing else given, at_ms, in_use), in_use))
        except UsageError as error:
            if len(routes) == 1:
                raise
            problems.append(f"{route.name}: {error}")
    if problems:
        raise UsageError("\n".join(["No card was signed.", *problems]))
    return drafts


def _report(arguments: argparse.Namespace, cards: Sequence[Card], verb: str) -> None:
    if arguments.output_format == "json":
        say_json({"cards": [card_json(card, _timing(card) if verb == "signed" else verb) for card in cards]})
    else:
        for card in cards:
            say(f"{verb.capitalize()} {card.route.name} at {card.route.endpoint}: card {card.digest[:12]}.")
    if os.environ.get(RATES_VARIABLE):
        note(f"Runs here read {RATES_VARIABLE}, not the home folder. Update it with: orchestrator rates export")


def _timing(card: Card) -> str:
    at_ms = Clock().now_ms()
    return "not_yet_valid" if at_ms < card.valid_from_ms else "active" if at_ms < card.valid_until_ms else "expired"


def _list(arguments: argparse.Namespace) -> int:
    home = find_home()
    source = find_rates(home, os.environ)
    verify = partial(keys.signed_by, keys.read_public_keys(home, os.environ))
    cards, shown = source.read(), []
    warnings = _ending_warnings(cards, verify, source)
    for signed in cards:
        if signed.status == "superseded" and not arguments.all:
            continue
        state = _timing(signed.card) if signed.status == "active" else signed.status
        if not signed.verifies(verify):
            state = "unverified" if signed.is_intact else "tampered"
        shown.append((signed.card, state))
    if arguments.output_format == "json":
        say_json({"cards": [card_json(card, state, warnings.get(card.digest)) for card, state in shown]})
    elif shown:
        say("\n\n".join(card_text(card, state.replace("_", " ")) for card, state in shown))
    else:
        note(f"There are no rate cards in {source}. Run: orchestrator rates sign MODEL")
    for warning in warnings.values():
        note(f"warning: {warning}")
    return 0


def _ending_warnings(cards: Sequence[SignedCard], verify: Verify, source: RatesSource) -> dict[str, str]:
    """Warnings for routes whose cards soon run out, keyed by the digest of each route's last card."""
    warnings, at_ms = {}, Clock().now_ms()
    for route in dict.fromkeys(signed.card.route for signed in cards):
        own = [signed for signed in cards if signed.card.route == route]
        if at_ms < (ends_ms := covered_until_ms(own, verify, at_ms)) <= at_ms + NOTICE_MS:
            warnings[governing(own, ends_ms - 1).card.digest] = ending_warning(route, ends_ms, source)
    return warnings


def _revoke(arguments: argparse.Namespace) -> int:
    home, digest = find_home(), arguments.card.strip().lower()
    name = None if re.fullmatch("[0-9a-f]{8,64}", digest) else ":".join(split_model(arguments.card))
    # A name alone needs none of a cloud's variables.
    endpoint = resolve_route(name, arguments.base_url).endpoint if name and arguments.base_url else None

    def matches(card: Card) -> bool:
        if name is None:
            return card.digest.startswith(digest)
        return card.route.name == name and endpoint in (None, card.route.endpoint)

    if not (revoked := revoke_cards(home, matches)):
        raise UsageError(f"No active card in {home} matches {arguments.card}. See them with: orchestrator rates list")
    _report(arguments, revoked, "revoked")
    return 0


def _export(arguments: argparse.Namespace) -> int:
    # Always the home folder's: the variables are where an export goes.
    home = find_home()
    cards, public_key = RatesSource(home / RATES_FILE).read(), ",".join(keys.read_public_keys(home, {}))
    if not cards or not public_key:
        raise UsageError(f"{home} has no signed card to export. Run: orchestrator rates sign MODEL")
    as_json = arguments.output_format == "json"
    if arguments.env:
        variables = {RATES_VARIABLE: encode_rates(cards, indent=False).decode(), keys.PUBLIC_VARIABLE: public_key}
        if as_json:
            say_json(variables)
        else:
            say("\n".join(f"export {name}={shlex.quote(value)}" for name, value in variables.items()))
        note(f"With no home folder, also set ORCHESTRATOR_RECORD, and the secret {keys.HMAC_VARIABLE}.")
    elif not arguments.public_key:
        say_json(orjson.Fragment(encode_rates(cards, indent=not as_json).rstrip()))
    elif as_json:
        say_json({"public_key": public_key})
    else:
        say(public_key)
    return 0


def _rotate(arguments: argparse.Namespace) -> int:
    home, is_hmac = find_home(), arguments.key == "hmac"
    variable = keys.HMAC_VARIABLE if is_hmac else keys.PUBLIC_VARIABLE
    if os.environ.get(variable):
        raise UsageError(
            f"{variable} is set, so runs here would not use a new key in the home folder. Unset it to rotate that key."
        )
    question = "Replace the HMAC key?" if is_hmac else "Replace the signing key, and sign every verified card again?"
    if not confirmed(question, arguments.yes):
        return 1
    if is_hmac:
        keys.rotate_hmac_key(home)
        next_step = f"Wherever {variable} holds the old one, set it to the whole of {home / keys.HMAC_FILE}."
    else:
        rotate_signing_key(home)
        next_step = f"Wherever {RATES_VARIABLE} and {variable} are set, update them: orchestrator rates export --env"
    if arguments.output_format == "json":
        say_json({"rotated": arguments.key})
    else:
        say(f"Replaced the {'HMAC' if is_hmac else 'signing'} key. {next_step}")
    return 0
