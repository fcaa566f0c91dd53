"""What an assembled request could cost at worst."""

from actors.budget.admission import MIN_OUTPUT_TOKENS, Quote
from actors.context.actor import Ready
from actors.context.assembly import counted_bound_tokens
from orchestrator.pricing.searching import searching_quote, why_no_search
from orchestrator.running.target import Target


def quote_for(ready: Ready, target: Target, quota: str, patience_seconds: float, *, may_go_on: bool) -> Quote:
    # Providers refuse a cap that, with the input, passes the window.
    # The guess at a new PDF can be several times too high, so it doesn't lower the cap.
    likely_tokens = max(0, ready.estimate.tokens - ready.request.new_documents_guess)
    room = max(MIN_OUTPUT_TOKENS, target.window_tokens - likely_tokens * 11 // 10)
    quote = Quote(
        target.provider.route,
        target.terms,
        input_bound_tokens(ready, target),
        min(target.max_output_tokens, room) if target.terms else target.max_output_tokens,
        int(patience_seconds * 1000),
        may_go_on=may_go_on,
        quota=quota,
    )
    search = target.model.settings.web_search
    return searching_quote(quote, search.max_uses) if search else quote


def input_bound_tokens(ready: Ready, target: Target) -> int | None:
    terms = target.terms
    if terms is None or target.provider.unbounded:
        return None
    return ready.request.input_bound_tokens(terms.image_tokens, terms.window_tokens)


def may_count(ready: Ready, target: Target, bound_tokens: int) -> bool:
    """Whether a token count could tighten the bound. Most of a long conversation is bounded by its last usage, which a
    count and its margin can't improve on."""
    counts_tokens = getattr(target.provider, "counts_tokens", False)  # A provider need not be a `CountingProvider`.
    return counts_tokens and (
        ready.request.has_new_documents or counted_bound_tokens(ready.estimate.tokens) < bound_tokens
    )


def why_whole_window(target: Target) -> str:
    """What to tell the user of a request with a PDF that has no count."""
    window_tokens = target.terms.window_tokens if target.terms else target.window_tokens
    return (
        f"With no count of a PDF's tokens from {target.provider.route.name}, the ceiling must have room for its whole "
        f"window of {window_tokens:,}, though only what is used is spent"
    )


def why_unbounded(target: Target) -> str:
    """What to tell the user of a request that has no worst case."""
    if target.model.settings.web_search and target.terms and target.terms.search_fee is None:
        return why_no_search(target.provider.route)
    name, part = target.provider.route.name, target.provider.unbounded
    advice = (
        "Remove that, or the ceiling." if part else f"To sign one, run: orchestrator rates sign {name} --image-tokens N"
    )
    part = part or "an image, for which its card has no bound"
    message = f"A request to {name} has no worst case ({part}). {advice}"
    return target.why_no_card or message
