"""Amazon Bedrock: its two hosts, its regions, and requests signed by botocore."""

import configparser
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from actors.errors import UsageError
from actors.ports import Route
from orchestrator.providers.clouds.cloud import Fetch, Login
from orchestrator.providers.credentials import Credential, key_in
from orchestrator.providers.post import Post
from orchestrator.providers.urls import first_set, given_url, host_of, normalised
from orchestrator.redaction import silencing

_REGION = r"[a-z]{2,8}(?:-[a-z0-9]+)+-\d+"
# A VPC endpoint's name has more labels, before and after.
_HOST = re.compile(
    rf"(?:^|\.)bedrock-(?P<kind>mantle|runtime)(?:-fips)?\.(?P<region>{_REGION})(?:\.vpce)?\.(?:amazonaws\.com|api\.aws)$"
)
_PROFILE = r"(?:global|us|us-gov|eu|apac|amer|jp|au|ca|in|[a-z]{2})\.[a-z0-9-]+\.[a-z]"
# Mantle knows only bare ids. Inference profiles, ARNs and ids with a revision are the runtime's.
_OF_THE_RUNTIME = re.compile(rf"^(?:arn:|{_PROFILE})|-v?\d+:\d+$", re.IGNORECASE)
_ARN_REGION = re.compile(rf"arn:[a-z-]+:bedrock:({_REGION}):")
_SDK_SUFFIX = re.compile(r"(?:/anthropic|/openai)?(?:/v1)?$")
_ACCOUNT_VARIABLES = (
    *("AWS_ACCESS_KEY_ID", "AWS_PROFILE", "AWS_WEB_IDENTITY_TOKEN_FILE"),
    *("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"),
)


def locate(model: str, base_url: str | None, environ: Mapping[str, str]) -> tuple[str, str]:
    protocol, is_runtime = _protocol(model.lower()), bool(_OF_THE_RUNTIME.search(model))
    of_claude = "ANTHROPIC_BEDROCK_BASE_URL" if is_runtime else "ANTHROPIC_BEDROCK_MANTLE_BASE_URL"
    variables = [of_claude if protocol == "anthropic" else "AWS_BEDROCK_BASE_URL"]
    variables += ["AWS_ENDPOINT_URL_BEDROCK_RUNTIME"] if is_runtime else []
    if url := normalised(*given_url(base_url, variables, environ)):
        return protocol, _SDK_SUFFIX.sub("", url, count=1)
    region = arn[1] if (arn := _ARN_REGION.match(model)) else _configured_region(environ)
    host = f"bedrock-runtime.{region}.amazonaws.com" if is_runtime else f"bedrock-mantle.{region}.api.aws"
    return protocol, f"https://{host}"


def is_own_host(route: Route) -> bool:
    return region_of(route) is not None


def region_of(route: Route) -> str | None:
    """The AWS region in the route's host, or None unless the host is Bedrock's own."""
    return host["region"] if (host := _HOST.search(host_of(route.endpoint))) else None


def is_on_runtime(route: Route) -> bool:
    """Whether the route is bedrock-runtime's, and not bedrock-mantle's. Behind a proxy, the model's id tells."""
    host = _HOST.search(host_of(route.endpoint))
    return host["kind"] == "runtime" if host else bool(_OF_THE_RUNTIME.search(route.model))


def key(route: Route, environ: Mapping[str, str]) -> Credential | None:
    return key_in(["AWS_BEARER_TOKEN_BEDROCK"], environ)


def login(route: Route, environ: Mapping[str, str]) -> Login:
    service = "bedrock" if is_on_runtime(route) else "bedrock-mantle"
    return Login(
        "botocore",
        _open,
        (service, region_of(route) or _configured_region(environ, is_needed=False)),
        _ACCOUNT_VARIABLES,
        "set AWS_BEARER_TOKEN_BEDROCK",
        "Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or run `aws sso login`",
    )


def _protocol(model: str) -> str:
    # The ARN of an application's profile or of provisioned throughput doesn't name its model.
    if "claude" in model or (model.startswith("arn:") and "." not in model.rpartition("/")[2]):
        return "anthropic"
    is_responses = re.search(r"openai\.gpt-(?:\d|oss-\d+b$)", model)
    return "openai-responses" if is_responses else "openai-chat"


def _configured_region(environ: Mapping[str, str], *, is_needed: bool = True) -> str:
    source, region = first_set(("AWS_REGION", "AWS_DEFAULT_REGION"), environ)
    if not (region := (region or _profile_region(environ)).lower()) and not is_needed:
        return ""
    if not region:
        raise UsageError("Bedrock needs a region. Set AWS_REGION, such as us-east-1, or give your AWS profile one.")
    if not re.fullmatch(_REGION, region):
        raise UsageError(f"{source or 'The AWS profile'} names no AWS region. Write one like us-east-1.")
    return region


def _profile_region(environ: Mapping[str, str]) -> str:
    """Read here, since a route is found without botocore, which a user of a key doesn't have."""
    home = environ.get("HOME") or environ.get("USERPROFILE")
    path = environ.get("AWS_CONFIG_FILE") or (os.path.join(home, ".aws", "config") if home else "")
    profile = first_set(("AWS_PROFILE", "AWS_DEFAULT_PROFILE"), environ)[1] or "default"
    config = configparser.RawConfigParser(strict=False)
    with suppress(configparser.Error, UnicodeError):
        config.read(os.path.expanduser(path), "utf-8-sig")
    sections = (f"profile {profile}", *(["default"] if profile == "default" else []))
    return next(filter(None, (config.get(section, "region", fallback="") for section in sections)), "")


def _open(service: str, region: str) -> Fetch:
    import botocore.auth  # type: ignore[import-untyped]
    import botocore.session  # type: ignore[import-untyped]

    if not region:
        raise LookupError("a signature needs a region, so set AWS_REGION")
    session = botocore.session.Session()
    session.set_config_variable("region", region)  # For STS, and botocore itself doesn't read AWS_REGION.
    if (credentials := session.get_credentials()) is None:
        raise LookupError("botocore found none")

    def fetch() -> tuple[Credential, None]:
        frozen = credentials.get_frozen_credentials()
        sign = partial(_signed, botocore.auth.SigV4Auth(frozen, service, region))
        # A server sees the session's token and never the secret key, so the token is what it could repeat.
        credential = Credential(frozen.token or frozen.secret_key, sign=sign, other_secrets=(frozen.secret_key,))
        return credential, None

    return fetch


def _signed(signer: Any, post: Post, body: bytes) -> Post:
    from botocore.awsrequest import AWSRequest  # type: ignore[import-untyped]

    headers = {name: value for name, value in post.headers if name != "host"}
    # A proxy may change that of the connection.
    request = AWSRequest(post.method, post.url, {n: v for n, v in headers.items() if n != "connection"}, body)
    with silencing("botocore.auth"):  # It logs each header that it signs.
        signer.add_auth(request)
    return Post.to(post.url, headers | {name.lower(): value for name, value in request.headers.items()}, post.method)
