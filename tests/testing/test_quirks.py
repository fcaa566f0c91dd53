import http.client
import unicodedata

import pytest

from actors.errors import UsageError
from orchestrator.testing import Quirks, SimulatedProvider
from tests.providers.simulated import ending_from
from tests.providers.wire import MODELS

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("model", MODELS.values())
async def test_input_is_counted_by_the_given_tokenizer(model):
    quirks = Quirks(tokenizer=lambda text: len(unicodedata.normalize("NFKC", text)))
    with SimulatedProvider("ok", quirks=quirks) as simulated:
        assert (await ending_from(simulated, model, "\ufdfa" * 10)).usage.all_input_tokens == 180


@pytest.mark.parametrize("model", MODELS.values())
async def test_a_server_that_cuts_the_input_counts_only_what_it_kept(model):
    with SimulatedProvider("ok", window_tokens=8192, quirks=Quirks(kept_input_tokens=4096)) as simulated:
        endings = [await ending_from(simulated, model, "word" * count) for count in (20_000, 7)]
    assert [ending.usage.all_input_tokens for ending in endings] == [4096, 7]


def test_an_idle_connection_is_dropped_once_it_has_been_answered():
    with SimulatedProvider([], quirks=Quirks(idle_seconds=0.01)) as simulated:
        connection = http.client.HTTPConnection(simulated.url.removeprefix("http://"), timeout=60)
        connection.request("GET", "/")
        assert connection.getresponse().read()
        with connection.sock:
            assert connection.sock.recv(1) == b""


@pytest.mark.parametrize(
    "mistake",
    [
        {"tokenizer": "nfkc"},
        {"kept_input_tokens": 0},
        {"thinking_in_text": True},
        {"counts": "no"},
        {"idle_seconds": -1},
    ],
)
def test_a_wrong_quirk_is_refused_where_it_is_written(mistake):
    with pytest.raises(UsageError, match=next(iter(mistake))):
        Quirks(**mistake)
