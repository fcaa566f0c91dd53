"""A server that may be llama.cpp is asked about images only for a request that has one."""

import pytest

from actors.dispatch.endings import Metered, NeverSent
from actors.messages import Image, Prompt
from actors.ports import Request
from orchestrator.settings import ModelSettings
from tests.providers.loopback import response
from tests.providers.wire import Watcher

pytestmark = pytest.mark.anyio


async def test_an_image_anywhere_in_a_history_is_seen_each_time_and_in_no_other_history(server, providers):
    provider, reply = providers.connect("openai-chat:m", server.url, ModelSettings()), server.scripts[0]
    blind = response(b'{"modalities": {"vision": false}}', server="llama.cpp")
    server.scripts = [reply, blind, blind, reply]

    async def send(*messages):
        return type(await provider.send(Request("1", provider.encode_head("", (), cache=True), messages, 9), Watcher()))

    text = provider.encode_message(Prompt("Hi"))
    assert await send(text) is Metered
    image = provider.encode_message(Prompt([Image("image/png", "AAAA")]))
    assert [await send(image), await send(image, text), await send(text)] == [NeverSent, NeverSent, Metered]
