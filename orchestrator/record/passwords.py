"""The spellings of a database's password that must be kept out of tool results."""

import os
import re
from urllib.parse import unquote

_IN_URL = re.compile(r"://[^:/@]*:([^@/]+)@|[?&]password=([^&]+)")


def password_spellings(url: str) -> list[str]:
    """Of the password in `url` or PGPASSWORD. One that could be an ordinary word counts only beside its label."""
    written = [*(found[1] or found[2] for found in _IN_URL.finditer(url)), os.environ.get("PGPASSWORD", "")]
    spellings = []
    for password in filter(None, dict.fromkeys([*written, *map(unquote, written)])):
        if len(password) >= (16 if password.isalpha() else 8):
            spellings.append(password)
        else:
            spellings += [f":{password}@", f"password={password}", f"PGPASSWORD={password}"]
    return spellings
