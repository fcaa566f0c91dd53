"""Which values are secrets, and taking them out of text: whole, as it streams, and in other libraries' logs."""

import base64
import json
import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from secrets import token_hex
from urllib.parse import unquote
from weakref import WeakValueDictionary

REMOVED = "[key removed]"

# A shorter key is a stand-in, such as "not-needed", which a reply may well say.
MIN_REAL_KEY_CHARACTERS = 20

_GATEWAY_PREFIX = "gateway1-"
GATEWAY_KEY = re.compile(_GATEWAY_PREFIX + "[0-9a-f]{64}")
MIN_KEY_CHARACTERS = 8
OWN_SECRET_VARIABLES = ("ORCHESTRATOR_HMAC_KEY", "ORCHESTRATOR_SERVER_TOKEN")

_OWN_KEY = re.compile(f"(?:hmac1-|signing1-|{_GATEWAY_PREFIX})[0-9a-f]{{64}}")
_IN_URL = re.compile(r"://[^:/@]*:([^/]+)@|[?&]password=([^&]+)")
_PROXY_LOGIN = re.compile(r"(?:\w+://)?([^:/@]*:[^/]+)@")
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY")
_TELEMETRY_VARIABLES = ("OTEL_EXPORTER_OTLP_HEADERS", "OTEL_EXPORTER_OTLP_TRACES_HEADERS")
_LIBRARIES = ("mcp.client.", "mcp.shared.", "mcp.os.", "httpx2.", "httpcore2.")
_MCP_FOLDER = os.path.join(os.sep, "mcp", "client", "")

SECRET_NAME = re.compile("key|token|secret|pass|auth|credential|cookie", re.IGNORECASE)


class Secrets:
    """The values to remove from text, as they are written and as JSON escapes them."""

    def __init__(self, values: Iterable[str], mark: str = REMOVED) -> None:
        spellings = {spelling for value in set(values) if value for spelling in (value, json.dumps(value)[1:-1])}
        self._longest_first = sorted(spellings, key=len, reverse=True)
        self._mark = mark

    def remove(self, text: str) -> str:
        for secret in self._longest_first:
            text = text.replace(secret, self._mark)
        return text


class StreamWithout:
    """A filter that takes keys out of text that comes in pieces.

    An ending that may begin a key is `held` until the next piece settles it.
    """

    __slots__ = ("_keys", "held")

    def __init__(self, *keys: str) -> None:
        self._keys = keys
        self.held = ""

    def feed(self, piece: str) -> str:
        text = self.held + piece
        for key in self._keys:
            if key[0] in text:
                return self._filtered(text)
        self.held = ""
        return text

    def _filtered(self, text: str) -> str:
        for key in self._keys:
            text = text.replace(key, REMOVED)
        end = len(text)
        for key in self._keys:
            start = text.find(key[0], max(0, len(text) - len(key)))
            while start >= 0 and not key.startswith(text[start:]):
                start = text.find(key[0], start + 1)
            end = end if start < 0 else min(end, start)
        self.held = text[end:]
        return text[:end]


def new_gateway_key() -> str:
    return _GATEWAY_PREFIX + token_hex(32)


def without_own_keys(text: str) -> str:
    """Remove the signing key and our API keys from a text. They are known by their form, so they need not be read."""
    return _OWN_KEY.sub(REMOVED, text) if "1-" in text else text


def environment_secrets(key_variables: Iterable[str]) -> Iterator[str]:
    """Yield the secrets in the environment. `key_variables` name the providers' keys."""
    for name in (*key_variables, *OWN_SECRET_VARIABLES):
        if value := os.environ.get(name, "").lstrip("\ufeff").strip():
            yield from (key for key in (value, *re.split(r"[,\s]+", value)) if len(key) >= MIN_KEY_CHARACTERS)
    for name in _TELEMETRY_VARIABLES:
        for header, _, value in (pair.partition("=") for pair in os.environ.get(name, "").split(",")):
            if SECRET_NAME.search(header) and len(value) >= MIN_KEY_CHARACTERS:
                yield value.strip()
    yield from password_spellings(os.environ.get("PGPASSWORD", ""))
    yield from proxy_secrets()


def proxy_secrets() -> Iterator[str]:
    """Each proxy's password, and the header that carries it."""
    for name in _PROXY_VARIABLES:
        if login := _PROXY_LOGIN.match(os.environ.get(name, "").strip()):
            yield from password_spellings(login[1].partition(":")[2])
            yield base64.b64encode(unquote(login[1]).encode(errors="replace")).decode()


def url_secrets(url: str) -> list[str]:
    return [spelling for found in _IN_URL.finditer(url) for spelling in password_spellings(found[1] or found[2])]


def may_be_a_word(secret: str) -> bool:
    return len(secret) < (16 if secret.isalpha() else MIN_KEY_CHARACTERS)


def password_spellings(written: str) -> Iterator[str]:
    """The forms of a password to redact. If it could be an ordinary word, it is redacted only beside its label."""
    for password in filter(None, dict.fromkeys((written, unquote(written)))):
        if not may_be_a_word(password):
            yield password
        else:
            yield from (f":{password}@", f"password={password}", f"PGPASSWORD={password}")


_kept_from_logs: WeakValueDictionary[int, Secrets] = WeakValueDictionary()


def keep_from_logs(secrets: Secrets, *, finds_loggers: bool = True) -> None:
    """Redact `secrets` from logs while it lives. The HTTP and MCP libraries log URLs, headers and servers' replies.

    Finding their loggers is too slow to do for each request.
    """
    _kept_from_logs[id(secrets)] = secrets
    if not finds_loggers:
        return
    # Found through the libraries' modules, since a logger's name doesn't say whose it is.
    for name, module in sys.modules.copy().items():
        if name.startswith(_LIBRARIES) and isinstance(logger := getattr(module, "logger", None), logging.Logger):
            logger.addFilter(_redact)


_is_silenced = ContextVar("is_silenced", default=False)


@contextmanager
def silencing(*loggers: str) -> Iterator[None]:
    """Silence loggers that write secrets before we know them. Other threads and tasks can still log there."""
    for name in loggers:
        logging.getLogger(name).addFilter(_may_log)
    token = _is_silenced.set(True)
    try:
        yield
    finally:
        _is_silenced.reset(token)


def _may_log(_: logging.LogRecord) -> bool:
    return not _is_silenced.get()


def _redact(record: logging.LogRecord) -> bool:
    # The MCP library logs as plain "client", a name that the host may use too.
    if record.name == "client" and record.lineno and _MCP_FOLDER not in record.pathname:
        return True
    try:
        written = text = logging.Formatter().format(copy(record))
    except Exception:  # A filter's error would reach whoever logged. A handler's is only reported.
        written = text = f"{record.msg!r} {record.args!r}"
    for reference in _kept_from_logs.valuerefs():  # A list that is made in one step, since any thread may log.
        text = secrets.remove(text) if (secrets := reference()) else text
    text = without_own_keys(text)
    if text != written:
        record.msg = text
        record.args, record.exc_info, record.exc_text, record.stack_info = (), None, None, None
    return True
