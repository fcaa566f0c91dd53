"""Why a route has no verified card, and the command that gives it one."""

import re
import shlex
from collections.abc import Collection
from contextlib import suppress

from actors.errors import UsageError
from actors.ports import Route, Trust
from orchestrator.pricing.card import format_moment
from orchestrator.pricing.keys import PUBLIC_VARIABLE, Keyring
from orchestrator.pricing.rates_file import RATES_VARIABLE, RatesSource, SignedCard
from orchestrator.providers.presets import PRESETS
from orchestrator.providers.routes import resolve_route


def sign_command(route: Route) -> str:
    words = ["orchestrator", "rates", "sign", route.name]
    usual_endpoint = None
    with suppress(UsageError):
        usual_endpoint = resolve_route(route.name).endpoint
    if route.endpoint != usual_endpoint:
        words += ["--base-url", route.endpoint]
    for option in route.options:
        words += ["--option", option]
    return shlex.join(words)


def explain_absence(route: Route, signed_routes: Collection[Route], source: RatesSource) -> str:
    namesakes = [other for other in signed_routes if other.name == route.name]
    here = [other for other in namesakes if (other.endpoint, other.protocol) == (route.endpoint, route.protocol)]
    if here:
        cause = f"its card was signed for other options ({_options(here[-1])}, not {_options(route)})"
    elif namesakes:
        cause = f"its card was signed for another endpoint ({namesakes[-1].endpoint}, not {route.endpoint})"
        if re.fullmatch(rf"http://127\.0\.0\.1:\d+/{route.provider.removesuffix('-chat')}(/v1)?", route.endpoint):
            cause += (
                ". That looks like a gateway. Under `orchestrator exec` its port changes each run, so no card will do: "
                "leave out that exec, and set the ceiling here. For a gateway that keeps its address, sign one"
            )
    elif alike := [other.name for other in signed_routes if other.name.lower() == route.name.lower()]:
        cause = f"its card was signed as {alike[-1]}, and letter case counts in a model's name"
    else:
        cause = f"none has been signed in {source}"
        if not signed_routes and not source.from_environment:
            cause += f", and {RATES_VARIABLE} is not set"
    return _with_command(route, cause, source, own_rates_hint(route))


def own_rates_hint(route: Route) -> str:
    """The flags that a local model needs, as no price list has it."""
    is_local = route.provider in PRESETS and PRESETS[route.provider].local
    return " --input 0 --output 0 --context-window TOKENS" if is_local else ""


def explain_refusal(signed: SignedCard, trust: Trust, at_ms: int, source: RatesSource) -> str | None:
    """Why the card can't admit a request, or None if it can."""
    card = signed.card
    try:
        has_public_key = not isinstance(trust, Keyring) or bool(trust.public_keys)
    except UsageError as error:
        return f"No verified rate card for {card.route.name}. {error}"
    if not has_public_key:
        return (
            f"No verified rate card for {card.route.name}: there is no public key to check its card with. "
            f"Set {PUBLIC_VARIABLE} to what this prints where it was signed: orchestrator rates export --public-key"
        )
    flags = own_rates_hint(card.route)
    if not signed.is_intact:
        cause = f"its card in {source} was tampered with after it was signed"
    elif not signed.verifies(trust.verify_operator):
        cause = (
            f"its card in {source} was tampered with, or signed by another key than the trusted one "
            f"(check {PUBLIC_VARIABLE}, if it is set)"
        )
    elif signed.status != "active":
        cause = f"its card was {signed.status}"
    elif at_ms < card.valid_from_ms:
        cause, flags = f"its card is not yet valid (it begins on {format_moment(card.valid_from_ms)})", " --renew"
    elif at_ms >= card.valid_until_ms:
        cause, flags = f"its card expired on {format_moment(card.valid_until_ms)}", " --renew"
    else:
        return None
    return _with_command(card.route, cause, source, flags)


def _with_command(route: Route, cause: str, source: RatesSource, flags: str) -> str:
    where = (
        f"Update {RATES_VARIABLE} with `orchestrator rates export` after you run" if source.from_environment else "Run"
    )
    return f"No verified rate card for {route.name}: {cause}. {where}: {sign_command(route)}{flags}"


def _options(route: Route) -> str:
    return ", ".join(route.options) or "none"
