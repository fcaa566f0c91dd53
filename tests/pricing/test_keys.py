import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Barrier

import pytest

from actors.errors import NoVerifiedCard, UsageError
from actors.metering.projection import Sample
from actors.metering.reconciliation import Reconciliation
from actors.usage import Usage
from orchestrator.clock import Clock
from orchestrator.pricing.cards import load_pricing
from orchestrator.pricing.keys import load_trust, operator_key, rotate_hmac_key
from orchestrator.pricing.signing import rotate_signing_key, sign_card

WRITE_OFF = Reconciliation("tree", "request", None)


def sign_reconciliation(home, verdict, *environ):
    return replace(verdict, signature=operator_key(home, *environ).sign(verdict.statement()))


def sign(home, input=3):
    return sign_card(home, "openai:gpt-5", input=input, output=15, context_window=1_000)


def test_home_and_keys_are_private_and_the_signing_key_comes_with_the_first_card(home):
    load_trust(home)
    assert not (home / "signing.key").exists()
    sign(home)
    assert [(home / name).stat().st_mode & 0o777 for name in (".", "hmac.key", "signing.key")] == [0o700, 0o600, 0o600]


def test_starts_at_the_same_moment_agree_on_one_hmac_key(home):
    barrier = Barrier(16)

    def start(_):
        barrier.wait()
        return load_trust(home).seal(b"entry")

    with ThreadPoolExecutor(16) as pool:
        assert len(set(pool.map(start, range(16)))) == 1


def test_seal_verifies_only_for_its_content_and_key(home, tmp_path):
    trust = load_trust(home)
    seal = trust.seal(b"entry")
    assert load_trust(home).verify(b"entry", seal)
    assert not load_trust(tmp_path / "other").verify(b"entry", seal)
    assert not any([trust.verify(b"other", seal), trust.verify(b"entry", ""), trust.verify(b"entry", "é")])


def test_hmac_variable_needs_no_home_and_may_list_retired_keys(home, monkeypatch):
    monkeypatch.setenv("ORCHESTRATOR_HMAC_KEY", "a" * 32)
    old = load_trust(home).seal(b"entry")
    monkeypatch.setenv("ORCHESTRATOR_HMAC_KEY", f"{'b' * 32}, {'a' * 32}\r\n")
    trust = load_trust(home)
    assert trust.verify(b"entry", old)
    assert trust.seal(b"entry") != old
    assert not home.exists()


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("ORCHESTRATOR_HMAC_KEY", "hunter2"),
        ("ORCHESTRATOR_HMAC_KEY", "public1-" + "ab" * 32),
        ("ORCHESTRATOR_PUBLIC_KEY", "signing1-" + "ab" * 32),
    ],
)
def test_wrong_key_is_refused_without_being_shown(home, variable, value):
    with pytest.raises(UsageError, match=variable) as caught:
        load_trust(home, {variable: value})
    assert value[-7:] not in str(caught.value)


def test_no_key_shows_in_a_repr(home):
    trust = load_trust(home)
    assert (home / "hmac.key").read_text().strip() not in repr(trust) + repr(vars(trust))


def test_home_that_cannot_be_made_says_what_to_set(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="ORCHESTRATOR_HOME"):
        load_trust(tmp_path / "file/home")


def test_running_needs_no_signing_key_and_signing_does(home):
    card = sign(home)
    (home / "signing.key").unlink()
    assert load_pricing(home, load_trust(home)).terms(card.route, Clock().now_ms()) == card.terms
    with pytest.raises(UsageError, match="rates rotate signing"):
        sign(home)
    with pytest.raises(UsageError, match="Only the operator"):
        sign_reconciliation(home, WRITE_OFF)
    rotate_signing_key(home)
    assert sign(home).version == 2


def test_old_seals_verify_after_rotation_and_a_running_process_follows(home, pass_a_second):
    running, idle = load_trust(home), load_trust(home)
    old = running.seal(b"entry")
    rotate_hmac_key(home)
    new = load_trust(home).seal(b"entry")
    assert new != old
    assert load_trust(home).verify(b"entry", old)
    assert running.verify(b"entry", new)
    pass_a_second()
    assert idle.seal(b"entry") == new


def test_reconciliation_signature_covers_the_tree_request_and_usage(home):
    sign(home)
    signed, trust = sign_reconciliation(home, WRITE_OFF), load_trust(home)
    assert trust.verify_operator(signed.statement(), signed.signature)
    for change in ({"tree": "other"}, {"request_id": "other"}, {"usage": Usage(input_tokens=1)}):
        assert not trust.verify_operator(replace(signed, **change).statement(), signed.signature)
    assert not trust.verify_operator(signed.statement(), "not hex")


def test_reconciliation_is_not_signed_with_an_untrusted_key(home, tmp_path):
    sign(home)
    sign(tmp_path / "other")
    with pytest.raises(UsageError, match="Only the operator"):
        sign_reconciliation(home, WRITE_OFF, {"ORCHESTRATOR_PUBLIC_KEY": (tmp_path / "other/public.key").read_text()})


def test_replaced_signing_key_changes_no_past_cost(home):
    superseded, active = sign(home, input=2), sign(home)
    signed = sign_reconciliation(home, WRITE_OFF)
    rotate_signing_key(home)
    rotate_signing_key(home)
    trust = load_trust(home)
    pricing = load_pricing(home, trust)
    assert trust.verify_operator(signed.statement(), signed.signature)
    assert pricing.terms(active.route, Clock().now_ms()) == active.terms
    assert pricing.project(Sample("request", superseded.digest, 0, Usage(input_tokens=1))).microusd == 2


def test_retired_signing_key_signs_no_new_card(home, tmp_path):
    sign(home)
    copy = tmp_path / "copy"
    copy.mkdir()
    (copy / "signing.key").write_bytes((home / "signing.key").read_bytes())
    rotate_signing_key(home)
    cheap = sign(copy, input=0)
    pricing = load_pricing(home, load_trust(home), {"ORCHESTRATOR_RATES": str(copy / "rates.json")})
    with pytest.raises(NoVerifiedCard, match="another key"):
        pricing.terms(cheap.route, Clock().now_ms())


def test_loading_the_ports_imports_no_slow_library():
    program = (
        "import sys, orchestrator.cli.rates, orchestrator.pricing.cards\n"
        "print(sorted({'cryptography', 'genai_prices'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
