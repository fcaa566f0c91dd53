from hypothesis import given, settings
from hypothesis import strategies as st

from actors.metering.projection import DearestRates, Terms


def terms(*rates):
    return Terms("card", 0, 1_000_000, 64_000, None, rates, True, frozenset(), False)


TIERED = terms(DearestRates(0, 3_000_000, 15_000_000), DearestRates(200_000, 6_000_000, 30_000_000))


def test_a_tier_applies_only_to_a_request_that_may_pass_its_threshold():
    assert TIERED.worst_case_microusd(200_000, 1_000) == 615_000
    assert TIERED.worst_case_microusd(200_001, 1_000) == 1_230_006


def test_a_cheaper_tier_lowers_no_worst_case_since_the_request_may_stay_below_it():
    discounted = terms(DearestRates(0, 2_000_000, 2_000_000), DearestRates(100, 1_000_000, 1_000_000))
    assert discounted.worst_case_microusd(500, 500) == 2_000


def test_a_worst_case_is_rounded_up_once():
    assert terms(DearestRates(0, 1, 1)).worst_case_microusd(1, 1) == 1


def test_zero_rates_fit_any_ceiling_that_is_not_overspent():
    free = terms(DearestRates(0, 0, 0))
    assert free.worst_case_microusd(10**6, 8_192) == 0
    assert free.affordable_output_tokens(10**6, 8_192, 0) == 8_192
    assert free.affordable_output_tokens(10**6, 8_192, -1) < 0


rates = st.integers(0, 50_000_000)
tokens = st.integers(0, 2_000)


@settings(derandomize=True, database=None, deadline=None)
@given(st.tuples(rates, rates), st.tuples(tokens, rates, rates), tokens, tokens, st.integers(-5, 100_000))
def test_a_lowered_cap_is_the_largest_that_fits(base, tier, input_tokens, cap, microusd):
    card = terms(DearestRates(0, *base), DearestRates(*tier))
    lowered = card.affordable_output_tokens(input_tokens, cap, microusd)
    assert lowered <= cap
    assert lowered < 0 or card.worst_case_microusd(input_tokens, lowered) <= microusd
    assert lowered == cap or card.worst_case_microusd(input_tokens, max(0, lowered + 1)) > microusd
