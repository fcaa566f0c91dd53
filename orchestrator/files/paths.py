"""What a path is: a secret, a way through links, a folder that exists, or the root of a repository."""

import os
from pathlib import Path, PurePath

from actors.errors import UsageError
from orchestrator.machine import is_passing

# fmt: off
_SECRET_NAMES = frozenset({
    ".env", ".envrc", ".flaskenv", ".dev.vars", ".netrc", "_netrc", ".npmrc", ".pypirc", ".pgpass", ".my.cnf",
    ".htpasswd", ".git-credentials", ".dockercfg", ".s3cfg", ".boto", ".vault-token", ".terraformrc", ".secrets",
    "kubeconfig", "credentials.json", ".credentials.json", "credentials.toml", "credentials.yaml", "credentials.yml",
    "credentials.csv", "credentials.ini", "credentials.tfrc.json", "application_default_credentials.json",
    "secrets.json", "secrets.toml", "secrets.yaml", "secrets.yml",
})
_SECRET_ENDINGS = (
    ".env", ".pem", ".key", ".p8", ".p12", ".pfx", ".ppk", ".jks", ".keystore", ".kdbx", ".keytab", ".tfstate",
    ".tfvars", ".tfvars.json",
)
# fmt: on
_SECRET_JSON_BEGINNINGS = ("client_secret", "service-account", "service_account", "serviceaccount")
_SSH_KEYS = ("id_rsa", "id_dsa", "id_ecdsa", "id_ed25519")
SECRET_FOLDERS = frozenset({".ssh", ".gnupg", ".aws", ".azure", ".kube", ".secrets"})
_SECRET_IN_FOLDER = frozenset({(".docker", "config.json"), ("gh", "hosts.yml")})
_TEMPLATE_ENDINGS = (".example", ".sample", ".template", ".dist")
_BACKUP_ENDINGS = ("~", ".bak", ".backup", ".old", ".orig", ".save", ".swp")
_MAX_LINKS = 40  # As in Linux.


def is_secret(path: PurePath | str) -> bool:
    """Whether a file of this name usually holds keys. Templates such as `.env.example` don't."""
    parts = os.fspath(path).casefold().split("/")
    if parts[-1] == "config" and ".git" in parts:
        return True  # A remote's URL often carries a token.
    return is_secret_name(parts[-1]) or not SECRET_FOLDERS.isdisjoint(parts) or tuple(parts[-2:]) in _SECRET_IN_FOLDER


def is_secret_name(name: str) -> bool:
    name = name.casefold()
    if name.endswith(_BACKUP_ENDINGS):
        name = name.rstrip("~") if name.endswith("~") else name.rpartition(".")[0]
    if is_public(name):
        return False
    return (
        name in _SECRET_NAMES
        or name in SECRET_FOLDERS
        or name == "credentials"
        or name.endswith(_SECRET_ENDINGS)
        or name.startswith((".env.", ".env-", ".env_", ".envrc."))
        or (name.startswith(_SSH_KEYS) and not name.endswith(".pub"))
        or (name.startswith(_SECRET_JSON_BEGINNINGS) and name.endswith(".json"))
    )


def is_public(name: str) -> bool:
    """Whether a file is a template or a list of certificate authorities, which only look like secrets."""
    return name.casefold().endswith(_TEMPLATE_ENDINGS) or name.casefold() in ("cacert.pem", "ca-certificates.crt")


def route(path: Path) -> tuple[Path, list[Path]]:
    """Where a path really leads, and each link on the way. Whoever can replace one of those can lead it elsewhere."""
    real, links = Path(os.sep), list[Path]()
    waiting = list(reversed(path.absolute().parts))
    while waiting:
        part = waiting.pop()
        step = real.parent if part == os.pardir else real / part
        if os.path.islink(step) and len(links) < _MAX_LINKS:
            links.append(step)
            waiting += reversed(Path(os.readlink(step)).parts)
        else:
            real = step
    return real, links


def existing_folder(folder: object, role: str) -> Path:
    """The real place of a folder that a user named. `role` begins the error."""
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise UsageError(f"{role} {folder!r} is not a folder's path.")
    if not os.path.isdir(path := os.path.expanduser(folder)):
        raise UsageError(f"{role} {os.fspath(folder)} is not a folder. Name one that exists.")
    return Path(os.path.realpath(path))


def raise_if_passing(error: OSError) -> None:
    """Raise an error that is temporary. It says nothing about the path, which must not be skipped for it."""
    if is_passing(error):
        raise error


def repository_root(folder: Path) -> Path:
    """The nearest folder, from this one up, that has a `.git`; or else the folder itself."""
    return next((each for each in (folder, *folder.parents) if os.path.lexists(each / ".git")), folder)
