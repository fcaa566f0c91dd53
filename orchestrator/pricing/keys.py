"""The HMAC key, which seals the record, and the operator's Ed25519 pair, which signs cards and reconciliations.

A key file or variable holds the current key, then any retired ones.
"""

import hmac
import os
import re
import secrets
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from actors.errors import UsageError
from orchestrator.pricing.files import UnreadableNow, Watched, changing, read_text, replace_file

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.hmac import HMAC

HMAC_FILE, PUBLIC_FILE, SIGNING_FILE = "hmac.key", "public.key", "signing.key"
HMAC_VARIABLE, PUBLIC_VARIABLE = "ORCHESTRATOR_HMAC_KEY", "ORCHESTRATOR_PUBLIC_KEY"

_MAX_KEY_FILE_BYTES = 65_536
_MIN_HMAC_KEY_CHARACTERS = 32
_PUBLIC_PREFIX, _SIGNING_PREFIX, _HMAC_PREFIX = "public1-", "signing1-", "hmac1-"
_NEWER_KEY = re.compile(r"(public|signing|hmac)([2-9]|[1-9]\d)-")


class Keyring:
    """The `Trust` port. It never holds the signing key."""

    def __init__(self, hmac_keys: Watched[tuple[bytes, ...]], public_keys: Watched[tuple[str, ...]]) -> None:
        self._hmac_keys = hmac_keys
        self._public_keys = public_keys
        self._keyed = _KeyedHmacs()

    @property
    def public_keys(self) -> tuple[str, ...]:
        return self._public_keys.latest()

    @property
    def secrets(self) -> list[str]:
        return [key.decode() for key in self._hmac_keys.recent()]

    def seal(self, content: bytes) -> str:
        return self._seal_with(self._hmac_keys.recent()[0], content)

    def verify(self, content: bytes, seal: str) -> bool:
        # Another process may seal with a new key before this one is due to look at the file.
        return self._sealed(self._hmac_keys.recent(), content, seal) or self._sealed(
            self._hmac_keys.latest(), content, seal
        )

    def verify_operator(self, statement: bytes, signature: str) -> bool:
        return signed_by(self.public_keys, statement, signature)

    def _sealed(self, keys: tuple[bytes, ...], content: bytes, seal: str) -> bool:
        for key in keys if seal.isascii() else ():  # noqa: SIM110 - a generator would add half to the time.
            if hmac.compare_digest(self._seal_with(key, content), seal):
                return True
        return False

    def _seal_with(self, key: bytes, content: bytes) -> str:
        keyed = self._keyed[key].copy()
        keyed.update(content)
        return keyed.finalize().hex()


class _KeyedHmacs(dict[bytes, "HMAC"]):
    """An HMAC for each key, ready for content. Copying one takes less than half the time of making another."""

    def __missing__(self, key: bytes) -> "HMAC":
        from cryptography.hazmat.primitives.hashes import SHA256
        from cryptography.hazmat.primitives.hmac import HMAC

        return self.setdefault(key, HMAC(key, SHA256()))


def signed_by(public_keys: tuple[str, ...], statement: bytes, signature: str) -> bool:
    """Whether one of the keys signed a statement. Retired keys count only for reconciliations, which unlike cards can't
    be signed again."""
    from cryptography.exceptions import InvalidSignature
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

    for key in public_keys if statement.startswith(b'["reconciliation",') else public_keys[:1]:
        with suppress(InvalidSignature, ValueError):
            verifier = Ed25519PublicKey.from_public_bytes(bytes.fromhex(key.removeprefix(_PUBLIC_PREFIX)))
            verifier.verify(bytes.fromhex(signature), statement)
            return True
    return False


def load_trust(home: Path, environ: Mapping[str, str] = os.environ) -> Keyring:
    """The keys in the environment, or else the home folder's. Makes the HMAC key if there is none."""
    if given := environ.get(HMAC_VARIABLE, "").strip():
        hmac_keys = Watched(None, lambda: _parse_hmac_keys(given, HMAC_VARIABLE))
    else:
        if not os.path.exists(home / HMAC_FILE):
            try:
                with changing(home):
                    ensure_hmac_key(home)
            except UsageError as error:
                raise UsageError(f"{error} Or, to run without one, set {HMAC_VARIABLE}.") from None
        hmac_keys = Watched(home / HMAC_FILE, _keeping_last(lambda: _read_hmac_keys(home)))
    return Keyring(hmac_keys, Watched(home / PUBLIC_FILE, lambda: read_public_keys(home, environ)))


def _keeping_last(read: Callable[[], tuple[bytes, ...]]) -> Callable[[], tuple[bytes, ...]]:
    """A key file that goes missing under a running process must not stop it from booking what it has spent."""
    last: tuple[bytes, ...] = ()

    def read_or_keep() -> tuple[bytes, ...]:
        nonlocal last
        try:
            last = read()
        except UsageError as error:
            if not last or isinstance(error, UnreadableNow):
                raise
        return last

    return read_or_keep


def _split(text: str, source: object) -> tuple[str, ...]:
    keys = tuple(text.replace(",", " ").replace("\ufeff", " ").split())
    if any(map(_NEWER_KEY.match, keys)):
        raise UsageError(f"{source} holds a key of a newer orchestrator. Upgrade to read it.")
    return keys


def refuse_newer_signing_key(home: Path) -> None:
    """A signing key that can't be read may be replaced; one of a newer format may not."""
    text = None
    with suppress(UsageError):
        text = read_text(home / SIGNING_FILE, _MAX_KEY_FILE_BYTES)
    _split(text or "", home / SIGNING_FILE)


def _read_hmac_keys(home: Path) -> tuple[bytes, ...]:
    return _parse_hmac_keys(read_text(home / HMAC_FILE, _MAX_KEY_FILE_BYTES) or "", str(home / HMAC_FILE))


def _parse_hmac_keys(text: str, source: str) -> tuple[bytes, ...]:
    keys = _split(text, source)
    if any(key.startswith((_PUBLIC_PREFIX, _SIGNING_PREFIX)) for key in keys):
        raise UsageError(f"{source} holds a public or signing key, not an HMAC key. Give the content of {HMAC_FILE}.")
    if not keys or not all(len(key) >= _MIN_HMAC_KEY_CHARACTERS and key.isascii() for key in keys):
        raise UsageError(
            f"{source} must hold HMAC keys of at least {_MIN_HMAC_KEY_CHARACTERS} ASCII characters each. "
            "Restore the key that sealed your record, or for a new record make one with: openssl rand -hex 32"
        )
    return tuple(key.encode() for key in keys)


def read_public_keys(home: Path, environ: Mapping[str, str]) -> tuple[str, ...]:
    given = environ.get(PUBLIC_VARIABLE, "").strip()
    if not given and not os.path.exists(home / PUBLIC_FILE):
        return ()
    source = PUBLIC_VARIABLE if given else home / PUBLIC_FILE
    keys = _split(given or read_text(home / PUBLIC_FILE, _MAX_KEY_FILE_BYTES) or "", source)
    if not all(re.fullmatch(_PUBLIC_PREFIX + "[0-9a-f]{64}", key) for key in keys):
        raise UsageError(
            f"{source} must hold public keys, each {_PUBLIC_PREFIX} and 64 hex digits. "
            "Where the cards were signed, this prints them: orchestrator rates export --public-key"
        )
    return keys


def ensure_hmac_key(home: Path) -> None:
    """Call while `changing(home)`."""
    if not (home / HMAC_FILE).exists():
        replace_file(home / HMAC_FILE, _new_hmac_key() + b"\n")


def _new_hmac_key() -> bytes:
    return (_HMAC_PREFIX + secrets.token_hex(32)).encode()


def rotate_hmac_key(home: Path) -> None:
    """Seal with a new key from now on. The old ones are kept, so that their seals verify."""
    with changing(home):
        retired = _read_hmac_keys(home) if (home / HMAC_FILE).exists() else ()
        replace_file(home / HMAC_FILE, b"\n".join((_new_hmac_key(), *retired, b"")))


@dataclass(frozen=True, slots=True)
class SigningKey:
    """The operator's private key."""

    seed: bytes = field(default_factory=lambda: secrets.token_bytes(32), repr=False)

    @property
    def public_key(self) -> str:
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

        return _PUBLIC_PREFIX + Ed25519PrivateKey.from_private_bytes(self.seed).public_key().public_bytes_raw().hex()

    def sign(self, statement: bytes) -> str:
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

        return Ed25519PrivateKey.from_private_bytes(self.seed).sign(statement).hex()


def install_signing_key(home: Path, key: SigningKey) -> None:
    """Make `key` the current one, and retire the one before it. Call while `changing(home)`."""
    retired = read_public_keys(home, {})
    replace_file(home / SIGNING_FILE, f"{_SIGNING_PREFIX}{key.seed.hex()}\n".encode())
    replace_file(home / PUBLIC_FILE, "\n".join((key.public_key, *retired, "")).encode())


def open_signing_key(home: Path) -> SigningKey:
    """The operator's key, made on first use. Call while `changing(home)`."""
    path, public_keys = home / SIGNING_FILE, read_public_keys(home, {})
    text = read_text(path, _MAX_KEY_FILE_BYTES)
    refuse_newer_signing_key(home)
    remedy = "Restore it, or replace it with: orchestrator rates rotate signing"
    if text is None and public_keys:
        raise UsageError(f"The signing key {path} is missing. Sign on the machine that has it. Or: {remedy}")
    if text is None:
        key = SigningKey()
    elif match := re.fullmatch(_SIGNING_PREFIX + "([0-9a-f]{64})", text.strip()):
        key = SigningKey(bytes.fromhex(match[1]))
    else:
        raise UsageError(f"The signing key {path} is damaged. {remedy}")
    if not public_keys:
        install_signing_key(home, key)
    elif key.public_key != public_keys[0]:
        raise UsageError(f"The signing key {path} doesn't match the first key in {PUBLIC_FILE}. {remedy}")
    return key


def can_sign(home: Path) -> bool:
    """Whether the folder has a signing key, or would be given its first."""
    return os.path.exists(home / SIGNING_FILE) or not read_public_keys(home, {})


def operator_key(home: Path, environ: Mapping[str, str] = os.environ) -> SigningKey:
    """The key that signs reconciliations. One that `load_trust` would not accept is refused."""
    trusted = read_public_keys(home, environ)
    if not trusted or os.path.exists(home / SIGNING_FILE):
        # With its public key in place nothing is written, so the folder may be read-only.
        with nullcontext() if os.path.exists(home / PUBLIC_FILE) else changing(home):
            key = open_signing_key(home)
        if not trusted or key.public_key in trusted:
            return key
    raise UsageError(
        f"Only the operator can reconcile, and {home} doesn't hold the signing key of the trusted public key. "
        f"Set ORCHESTRATOR_HOME to the folder that holds {SIGNING_FILE}, or run this on the machine that has it."
    )
