"""Fields with which a request lets its provider pick another model or add tools, as OpenRouter and LiteLLM do."""

from orchestrator.gateway.bodies.fields import Fields, is_set, text
from orchestrator.gateway.bodies.refusals import quoted, unbounded
from orchestrator.providers.wire_json import Json

ROUTER_FIELDS = "models fallbacks preset plugins id enabled pdf engine"

_FREE_PLUGINS = ("response-healing", "context-compression", "moderation")
_FREE_PDF_ENGINES = ("native", "pdf-text", "cloudflare-ai")


def refuse_routing(names: Fields, fields: Json, model: str) -> None:
    for name in ("models", "fallbacks"):
        if is_set(others := fields.get(name)) and others != [model]:
            raise unbounded(f"other models to fall back on ({name})", "Leave them out, and fall back in your program.")
    if is_set(fields.get("preset")):
        raise unbounded("settings that are stored at the provider (preset)", "Put them in the request.")
    for plugin in names.each(fields.get("plugins")):
        kind, engine = text(plugin, "id"), names.of(plugin.get("pdf"), "pdf").get("engine")
        is_free = kind in _FREE_PLUGINS or (kind == "file-parser" and engine in _FREE_PDF_ENGINES)
        if not is_free and plugin.get("enabled") is not False:
            raise unbounded(f"the plugin {quoted(kind)}")
