"""Has usage priced by the injected strategy, and checks what comes back before the ledger sees it."""

from collections.abc import Sequence
from dataclasses import dataclass

from actors.errors import UnpricedUsage
from actors.messages import clean_text
from actors.metering.projection import Projection, Sample, content_digest
from actors.money import format_usd
from actors.ports import Pricing, Trust
from actors.runtime import Responder


@dataclass(frozen=True, slots=True)
class NoPrice:
    """Why a sample could not be priced."""

    why: str


MeteringActor = Responder[Sequence[Sample], list[Projection | NoPrice]]


def metering_actor(pricing: Pricing, trust: Trust) -> MeteringActor:
    return Responder("Metering", lambda samples: [meter(sample, pricing, trust) for sample in samples])


def meter(sample: Sample, pricing: Pricing, trust: Trust) -> Projection | NoPrice:
    try:
        projection = pricing.project(sample)
        if not _is_sound(projection, sample, trust):
            return NoPrice("The pricing strategy's projection doesn't match its usage or its seal.")
        if sample.usage.web_searches and not projection.prices_searches:
            return NoPrice(
                "The request made web searches, and the pricing strategy doesn't say that it priced them. "
                "Have it add the fee for usage.web_searches, and set prices_searches on its projection."
            )
        return projection
    except UnpricedUsage as error:
        return NoPrice(clean_text(str(error)))
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        return NoPrice(f"The pricing strategy failed with {type(error).__name__}.")


def checked_against(reported_microusd: int | None, price: Projection | NoPrice) -> Projection | NoPrice:
    """The price, or `NoPrice` if the provider itself says that it charged more."""
    if reported_microusd is None or isinstance(price, NoPrice):
        return price
    # The slack is for rounding: of the provider's figure, and of the rates in a price list.
    if reported_microusd <= price.microusd + price.microusd // 100 + 2:
        return price
    return NoPrice(
        f"The provider says that it charged {format_usd(reported_microusd)} for a request, "
        f"but the rate card makes that usage {format_usd(price.microusd)}."
    )


def _is_sound(projection: Projection, sample: Sample, trust: Trust) -> bool:
    numbers = (projection.microusd, projection.uncached_microusd, projection.at_ms)
    digest = content_digest(sample.request_id, sample.card_digest, projection.at_ms, sample.usage, *numbers[:2])
    return (
        isinstance(projection, Projection)
        and all(type(number) is int and 0 <= number < 2**60 for number in numbers)
        and type(projection.prices_searches) is bool
        and (projection.card_digest, projection.usage) == (sample.card_digest, sample.usage)
        and projection.content_digest == digest
        and trust.verify(digest.encode(), projection.hmac)
    )
