"""One request to the simulated provider, through the real adapter."""

from actors.messages import Prompt
from actors.ports import Request
from orchestrator.providers.pool import Providers
from orchestrator.settings import ModelSettings
from tests.providers.wire import Watcher


async def ending_from(simulated, model, prompt="Hi", **settings):
    providers = Providers(simulated.environment())
    try:
        provider = providers.connect(model, None, ModelSettings(**settings))
        head, messages = provider.encode_head("", (), cache=True), [provider.encode_message(Prompt(prompt))]
        return await provider.send(Request("1", head, messages, 100), Watcher())
    finally:
        await providers.aclose()
