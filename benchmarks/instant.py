"""A provider with no network, for measuring the kernel and the record alone."""

from actors.dispatch.endings import Metered
from actors.messages import Reply, ToolCall
from actors.usage import Usage
from benchmarks.work import MODEL, WORD, WORDS
from orchestrator.providers.pool import Providers

URL = "http://127.0.0.1:9/v1"  # Names the card's route. Nothing connects to it.
USAGE = Usage(input_tokens=10, output_tokens=5)


class InstantProviders(Providers):
    """`await goes_on(turn)` says whether the reply calls the tool. The real encoders still write each request."""

    def __init__(self, goes_on):
        super().__init__()
        self._goes_on = goes_on

    def connect(self, model, base_url, settings):
        provider = super().connect(model, base_url, settings)
        provider.send = self._send
        return provider

    async def _send(self, request, progress):
        progress.sending()
        turn = len(request.messages) // 2 + 1
        call = ToolCall(f"call_{turn}", "find_order", f'{{"number": {turn}}}')
        return Metered(USAGE, Reply(WORD * WORDS, (call,) if await self._goes_on(turn) else ()), MODEL)
