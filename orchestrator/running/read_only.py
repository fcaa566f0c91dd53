"""What an orchestrator that only reads does differently: it makes no key, and its budget takes no change."""

import os
import secrets
from pathlib import Path

from actors.budget.messages import Admit, Ask, Change, Consult, SetAllowance, Write
from actors.errors import UsageError
from actors.ports import Trust
from actors.runtime import Mailbox
from orchestrator.pricing.keys import HMAC_FILE, HMAC_VARIABLE, load_trust
from orchestrator.record.reading import READ_ONLY


class ReadersMailbox(Mailbox[Ask]):
    """The supervisor's mailbox. A change is refused as it is posted, so that it fails no other caller."""

    def post(self, message: Ask) -> None:
        if isinstance(message, Admit | Write) or (isinstance(message, Consult) and _changes(message.change)):
            raise UsageError(READ_ONLY)
        super().post(message)


def _changes(change: Change | None) -> bool:
    """Whether a change would write anything. A `SetAllowance` that sets nothing is only a read."""
    if isinstance(change, SetAllowance):
        return change.max_microusd is not None or change.on_loss is not None
    return change is not None


def readers_trust(home: Path) -> Trust:
    """Load the keys for a reader. With no HMAC key, it uses a throwaway one, which verifies nothing."""
    try:
        (home / HMAC_FILE).stat()
    except (FileNotFoundError, NotADirectoryError):
        key = os.environ.get(HMAC_VARIABLE, "").strip() or secrets.token_hex(32)
        return load_trust(home, {**os.environ, HMAC_VARIABLE: key})
    except OSError as error:
        if not os.environ.get(HMAC_VARIABLE, "").strip():
            raise UsageError(f"Can't read {home}: {error.strerror}. Allow that, or set {HMAC_VARIABLE}.") from None
    return load_trust(home)
