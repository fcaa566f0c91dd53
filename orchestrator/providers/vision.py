"""Asking a llama.cpp server whether its model takes images.

One that takes none answers an image with HTTP 500, which would pass for an outage, and would close a ceiling.
"""

import re
from urllib.parse import quote

from actors.dispatch.endings import Failure
from actors.ports import Request, Route
from orchestrator.providers.routes import is_first_party, is_local
from orchestrator.providers.upstream import Upstream

TAKES_NO_IMAGES = Failure(
    "provider_error", "The server's model takes no images. Serve one that does, with llama-server's --mmproj."
)
_IMAGE = re.compile(rb'"(?:media_type":"|url":"data:|image_url":"data:)image/')


class Vision:
    """What one route's server says of images. Any server but a provider's own may be llama.cpp, until it shows not."""

    def __init__(self, route: Route) -> None:
        self._url = f"{route.endpoint.removesuffix('/v1')}/props?model={quote(route.model, errors='replace')}"
        self._may_be_llama_cpp = is_local(route) or not is_first_party(route)
        self._has_seen_image = False

    def note(self, message: bytes) -> None:
        """Takes each message as it is encoded, so that no history is searched until one has had an image."""
        self._has_seen_image = self._has_seen_image or (self._may_be_llama_cpp and _has_image(message))

    def has_doubt(self, request: Request) -> bool:
        return self._may_be_llama_cpp and self._has_seen_image and any(map(_has_image, request.messages))

    async def is_lacking(self, upstream: Upstream, headers: dict[str, str]) -> bool:
        """Whether the server says that its model can't see images. It is asked each time, as its model may have
        changed."""
        _, properties, answer_headers = await upstream.ask(self._url, headers)
        self._may_be_llama_cpp = answer_headers.get("server", "").startswith("llama.cpp")
        modalities = properties.get("modalities") if isinstance(properties, dict) else None
        return isinstance(modalities, dict) and modalities.get("vision") is False


def _has_image(message: bytes) -> bool:
    return b"image/" in message and _IMAGE.search(message) is not None
