"""What the commands that listen on a port share: the socket, the operator's token, and saying where they are."""

import argparse
import ipaddress
import os
import socket

from actors.errors import UsageError
from orchestrator.admin.tokens import TOKEN_VARIABLE, operator_token
from orchestrator.cli.output import note, say, say_json
from orchestrator.forking import keep_from_forks
from orchestrator.home import find_home

LOOPBACK = "127.0.0.1"


def add_address_arguments(parser: argparse.ArgumentParser, default_port: int) -> None:
    add = parser.add_argument
    add("--host", default=LOOPBACK, metavar="ADDRESS", help="default: %(default)s")
    add("--port", type=int, default=default_port, metavar="N", help="default: %(default)s; 0 picks a free one")


def take_operator_token() -> tuple[str, str]:
    """The token and its place. Call it before an agent's code is imported, so that no tool or child inherits it."""
    found = operator_token(find_home())
    os.environ.pop(TOKEN_VARIABLE, None)
    return found


def listen(host: str, port: int, flags: tuple[str, str] = ("--host", "--port")) -> socket.socket:
    if not host.strip() or not 0 <= port < 2**16:
        raise UsageError(f"Give {flags[0]} an address, such as {LOOPBACK}, and {flags[1]} a number from 0 to 65535.")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host.strip("[] "), port), family=family, backlog=2048)
    except (OSError, TypeError, UnicodeError) as error:
        raise UsageError(f"Can't listen on {host} port {port}: {error}. Choose another {' or '.join(flags)}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it, so no event waits.
    keep_from_forks(listener)  # Or a pool worker that outlives us would keep the port from our successor.
    return listener


def url_of(listener: socket.socket) -> str:
    address, port = listener.getsockname()[:2]
    return f"http://{f'[{address}]' if ':' in address else address}:{port}"


def warn_if_open(listener: socket.socket) -> None:
    if not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        note("warning: this is plain HTTP, open to other machines. Put TLS in front, or credentials can be overheard.")


def announce(listener: socket.socket, token_place: str, terms: str, output_format: str) -> None:
    """Announce a server that is listening. `terms` tells people who is served."""
    warn_if_open(listener)
    note(terms)
    if output_format == "json":
        say_json({"url": url_of(listener), "token_place": token_place})
    else:
        say(f"Serving on {url_of(listener)}")
