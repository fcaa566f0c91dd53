"""Google's Vertex AI: its projects and locations, and tokens from google-auth."""

import json
import re
from collections.abc import Mapping
from datetime import UTC
from functools import partial
from pathlib import Path
from typing import Any

from actors.errors import UsageError
from actors.ports import Route
from orchestrator.providers import models
from orchestrator.providers.clouds.cloud import Fetch, Login
from orchestrator.providers.credentials import Credential, key_in
from orchestrator.providers.urls import first_set, given_url, host_of, is_loopback, normalised

_HOST = re.compile(r"(?:(?P<region>[a-z0-9-]+)-)?aiplatform(?:\.(?P<area>[a-z]+)\.rep)?\.googleapis\.com")
_ENDPOINT = re.compile(
    r"(?P<root>.*?)(?:/v1(?:beta1)?)?(?:/projects/(?P<project>[^/]+)/locations/(?P<location>[^/]+)(?:/.*)?)?"
)
_PROJECT_VARIABLES = ("GOOGLE_CLOUD_PROJECT", "GCLOUD_PROJECT", "CLOUDSDK_CORE_PROJECT")
_NEEDS_A_PROJECT = "Set GOOGLE_CLOUD_PROJECT to the id of your Google Cloud project."
_SCOPES = ("https://www.googleapis.com/auth/cloud-platform",)
_TOKEN_SECONDS = 20


def locate(model: str, base_url: str | None, environ: Mapping[str, str]) -> tuple[str, str]:
    protocol = _protocol(model.lower())
    variable = "ANTHROPIC_VERTEX_BASE_URL" if protocol == "anthropic" else "GOOGLE_VERTEX_BASE_URL"
    given = _ENDPOINT.fullmatch(normalised(*given_url(base_url, [variable], environ)))
    assert given
    location = given["location"] or _host_location(given["root"]) or _location(protocol, environ)
    project = given["project"] or _project(protocol, environ)
    root = f"{given['root'] or _usual_root(location)}/{'v1beta1' if protocol == 'gemini' else 'v1'}"
    if project:
        return protocol, f"{root}/projects/{project}/locations/{location}"
    if protocol != "gemini":
        raise UsageError(f"vertex:{model} needs a project. {_NEEDS_A_PROJECT}")
    return protocol, root  # Express mode, in which an API key names the project.


def is_own_host(route: Route) -> bool:
    return _host_location(route.endpoint) is not None


def is_global(route: Route) -> bool:
    """Whether both the host and the path leave Google free to serve the request anywhere."""
    locations = (_host_location(route.endpoint), _parts(route)["location"])
    return "global" in locations and set(locations) <= {"global", None}


def key(route: Route, environ: Mapping[str, str]) -> Credential | None:
    """The API key, unless a project is set. As in Google's SDK, the project wins: the key may be for the Gemini API."""
    return None if _parts(route)["project"] else key_in(["GOOGLE_API_KEY"], environ)


def login(route: Route, environ: Mapping[str, str]) -> Login:
    if not _parts(route)["project"] and not is_loopback(route.endpoint):
        raise UsageError(f"{route.name} needs a project. {_NEEDS_A_PROJECT} For express mode, set GOOGLE_API_KEY.")
    return Login(
        "google.auth",
        _open,
        (),
        ("GOOGLE_APPLICATION_CREDENTIALS",),
        "give an access token as api_key=",
        "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS",
    )


def _parts(route: Route) -> re.Match[str]:
    parts = _ENDPOINT.fullmatch(route.endpoint)
    assert parts
    return parts


def _protocol(model: str) -> str:
    if model.startswith("claude"):
        return "anthropic"
    if "/" in model:  # Open models are named with their publisher.
        return "openai-chat"
    return "openai-responses" if models.is_of(models.OPENAIS_OWN, model) else "gemini"


def _usual_root(location: str) -> str:
    if location in ("us", "eu"):
        return f"https://aiplatform.{location}.rep.googleapis.com"
    return f"https://{'' if location == 'global' else f'{location}-'}aiplatform.googleapis.com"


def _host_location(url: str) -> str | None:
    """The location in the URL's host, or None unless the host is Google's own."""
    host = _HOST.fullmatch(host_of(url))
    return (host["region"] or host["area"] or "global") if host else None


def _location(protocol: str, environ: Mapping[str, str]) -> str:
    variables = ("GOOGLE_CLOUD_LOCATION", "CLOUD_ML_REGION")
    source, location = first_set(reversed(variables) if protocol == "anthropic" else variables, environ)
    if not re.fullmatch(r"[a-z0-9-]{0,40}", location := location.lower()):
        raise UsageError(f"{source} names no location. Write one like global, eu or us-east5.")
    return location or "global"


def _project(protocol: str, environ: Mapping[str, str]) -> str:
    variables = ("ANTHROPIC_VERTEX_PROJECT_ID",) if protocol == "anthropic" else ()
    source, project = first_set((*variables, *_PROJECT_VARIABLES), environ)
    project = project or _project_of_service_account(environ)
    if project and not re.fullmatch(r"\w[\w.:-]{0,127}", project, re.ASCII):
        raise UsageError(f"{source or 'The credentials file'} names no project. Give its id, such as my-project-123.")
    return project


def _project_of_service_account(environ: Mapping[str, str]) -> str:
    try:
        return str(json.loads(Path(environ["GOOGLE_APPLICATION_CREDENTIALS"]).read_bytes())["project_id"] or "")
    except (OSError, ValueError, LookupError, TypeError):
        return ""


def _open() -> Fetch:
    import google.auth
    from google.auth.transport.requests import Request

    request = partial(Request(), timeout=_TOKEN_SECONDS)
    credentials: Any = google.auth.default(scopes=_SCOPES)[0]

    def fetch() -> tuple[Credential, float | None]:
        credentials.refresh(request)
        billed = {"x-goog-user-project": credentials.quota_project_id} if credentials.quota_project_id else {}
        expiry = credentials.expiry.replace(tzinfo=UTC).timestamp() if credentials.expiry else None
        return Credential.bearer(credentials.token, billed), expiry

    return fetch
