"""Azure OpenAI and Microsoft Foundry: a resource's endpoints, and tokens from azure-identity."""

import re
from collections.abc import Mapping

from actors.errors import UsageError
from actors.ports import Route
from orchestrator.providers import models
from orchestrator.providers.clouds.cloud import Fetch, Login
from orchestrator.providers.credentials import Credential, key_in
from orchestrator.providers.urls import first_set, given_url, host_of, normalised

_HOST = re.compile(r"\.(?:openai|cognitiveservices|services\.ai|api\.cognitive)\.(?:azure|microsoft)\.(?:com|us)$")
# The portal shows a deployment's whole URL, and each SDK takes another part of it.
_ENDPOINT = re.compile(r"(?P<root>\w+://[^/]+.*?)(?:/(?P<api>anthropic|openai)(?:/v1.*|/deployments/.*|/responses)?)?")
_CLAUDES = r"claude|opus|sonnet|haiku|fable"
_FOUNDRY_VARIABLES = ("ANTHROPIC_FOUNDRY_BASE_URL", "ANTHROPIC_FOUNDRY_RESOURCE")


def locate(model: str, base_url: str | None, environ: Mapping[str, str]) -> tuple[str, str]:
    """Find a deployment's protocol and endpoint. If its name doesn't tell whose model it is, the URL or the variables
    do."""
    given = _ENDPOINT.fullmatch(normalised(*given_url(base_url, (), environ)))
    if models.is_of(_CLAUDES, model) or models.is_of(models.OPENAIS_OWN, model):
        is_claude = models.is_of(_CLAUDES, model)
    elif given:
        is_claude = given["api"] == "anthropic"
    else:
        is_claude = first_set(("AZURE_OPENAI_ENDPOINT", *_FOUNDRY_VARIABLES), environ)[0] in _FOUNDRY_VARIABLES
    parts = given or _ENDPOINT.fullmatch(_foundry_url(model, environ) if is_claude else _openai_url(model, environ))
    assert parts
    root = parts["root"]
    return ("anthropic", f"{root}/anthropic") if is_claude else ("openai-responses", f"{root}/openai/v1")


def is_own_host(route: Route) -> bool:
    return _HOST.search(host_of(route.endpoint)) is not None


def is_for_government(route: Route) -> bool:
    return host_of(route.endpoint).endswith(".us")


def key(route: Route, environ: Mapping[str, str]) -> Credential | None:
    if route.protocol == "anthropic":
        return key_in(["ANTHROPIC_FOUNDRY_API_KEY"], environ)
    token = key_in(["AZURE_OPENAI_AD_TOKEN"], environ)
    return Credential.bearer(token.key) if token else key_in(["AZURE_OPENAI_API_KEY"], environ)


def login(route: Route, environ: Mapping[str, str]) -> Login:
    is_claude = route.protocol == "anthropic"
    audience = f"{'ai' if is_claude else 'cognitiveservices'}.azure.{'us' if is_for_government(route) else 'com'}"
    return Login(
        "azure.identity",
        _open,
        (f"https://{audience}/.default",),
        ("AZURE_CLIENT_ID", "IDENTITY_ENDPOINT"),
        f"set {'ANTHROPIC_FOUNDRY_API_KEY' if is_claude else 'AZURE_OPENAI_API_KEY'}",
        "Run `az login`, or set AZURE_TENANT_ID, AZURE_CLIENT_ID and AZURE_CLIENT_SECRET",
    )


def _openai_url(model: str, environ: Mapping[str, str]) -> str:
    if url := normalised(*first_set(["AZURE_OPENAI_ENDPOINT"], environ)):
        return url
    raise UsageError(
        f"azure:{model} needs its resource. Set AZURE_OPENAI_ENDPOINT, such as https://NAME.openai.azure.com. "
        "For a deployment of Claude, set ANTHROPIC_FOUNDRY_RESOURCE instead."
    )


def _foundry_url(model: str, environ: Mapping[str, str]) -> str:
    source, value = first_set(_FOUNDRY_VARIABLES, environ)
    if source == "ANTHROPIC_FOUNDRY_BASE_URL":
        return normalised(source, value)
    if not re.fullmatch(r"[a-z0-9][a-z0-9-]{0,63}", value.lower()):
        raise UsageError(
            f"azure:{model} needs its resource. Set ANTHROPIC_FOUNDRY_RESOURCE to the NAME in "
            "https://NAME.services.ai.azure.com, or ANTHROPIC_FOUNDRY_BASE_URL to that URL."
        )
    return f"https://{value.lower()}.services.ai.azure.com"


def _open(scope: str) -> Fetch:
    from azure.identity import DefaultAzureCredential

    identity = DefaultAzureCredential()

    def fetch() -> tuple[Credential, float]:
        token = identity.get_token(scope)
        return Credential.bearer(token.token), token.expires_on

    return fetch
