"""When a route's cards run out, and the warning that comes before."""

from collections.abc import Sequence

from actors.budget.stored_ledger import DAY_MS
from actors.ports import Route
from orchestrator.pricing.card import format_moment
from orchestrator.pricing.rates_file import RATES_VARIABLE, RatesSource, SignedCard, Verify, governing
from orchestrator.pricing.refusals import sign_command

NOTICE_MS = 14 * DAY_MS


def covered_until_ms(cards: Sequence[SignedCard], verify: Verify, at_ms: int) -> int:
    """The first time, from `at_ms` on, at which none of one route's cards admits a request."""
    while True:
        signed = governing(cards, at_ms)
        card = signed.card
        if not (signed.status == "active" and card.valid_from_ms <= at_ms < card.valid_until_ms):
            return at_ms
        if not signed.verifies(verify):
            return at_ms
        at_ms = min([card.valid_until_ms, *(start for each in cards if (start := each.card.valid_from_ms) > at_ms)])


def renewal(route: Route, source: RatesSource) -> str:
    export = f", then update {RATES_VARIABLE} with: orchestrator rates export" if source.from_environment else ""
    return f"{sign_command(route)} --renew{export}"


def ending_warning(route: Route, until_ms: int, source: RatesSource) -> str:
    return (
        f"The rate card for {route.name} ends on {format_moment(until_ms)}, and then nothing is sent to it under a "
        f"ceiling. To renew it, run: {renewal(route, source)}"
    )
