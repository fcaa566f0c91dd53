"""The providers that a model's name can start with. A preset changes the request, never how a reply is read."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Preset:
    """What is known of one provider's API.

    A request goes to the base URL + `prefix` + the protocol's own path. Variables are in order of precedence.
    """

    protocol: str
    default_url: str
    url_variables: tuple[str, ...]
    key_variables: tuple[str, ...]
    prefix: str = ""
    local: bool = False


PRESETS = {
    "anthropic": Preset("anthropic", "https://api.anthropic.com", ("ANTHROPIC_BASE_URL",), ("ANTHROPIC_API_KEY",)),
    "openai": Preset("openai-responses", "https://api.openai.com/v1", ("OPENAI_BASE_URL",), ("OPENAI_API_KEY",)),
    "openai-chat": Preset("openai-chat", "https://api.openai.com/v1", ("OPENAI_BASE_URL",), ("OPENAI_API_KEY",)),
    "gemini": Preset(
        "gemini",
        "https://generativelanguage.googleapis.com",
        ("GOOGLE_GEMINI_BASE_URL",),
        ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
    ),
    "openrouter": Preset(
        "openai-chat", "https://openrouter.ai/api/v1", ("OPENROUTER_BASE_URL",), ("OPENROUTER_API_KEY",)
    ),
    "groq": Preset("openai-chat", "https://api.groq.com", ("GROQ_BASE_URL",), ("GROQ_API_KEY",), "/openai/v1"),
    "deepseek": Preset("openai-chat", "https://api.deepseek.com", ("DEEPSEEK_BASE_URL",), ("DEEPSEEK_API_KEY",)),
    "mistral": Preset("openai-chat", "https://api.mistral.ai", ("MISTRAL_BASE_URL",), ("MISTRAL_API_KEY",), "/v1"),
    "ollama": Preset(
        "openai-chat", "http://127.0.0.1:11434", ("OLLAMA_BASE_URL", "OLLAMA_HOST"), ("OLLAMA_API_KEY",), "/v1", True
    ),
    "llamacpp": Preset("openai-chat", "http://127.0.0.1:8080", ("LLAMACPP_BASE_URL",), ("LLAMA_API_KEY",), "/v1", True),
}

# What providers call the tier that their list prices are for. "auto" lets the account choose, and the reply tells.
STANDARD_TIERS = frozenset({"default", "standard", "standard_only", "auto", "on_demand", "unspecified"})
