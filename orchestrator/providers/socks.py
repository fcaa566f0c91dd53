"""The client's side of the SOCKS5 handshake (RFC 1928), with a user name and password (RFC 1929)."""

from ipaddress import ip_address
from typing import NamedTuple

from orchestrator.providers.tls import Stream

MAX_FIELD_BYTES = 255

_VERSION, _LOGIN_VERSION = 5, 1
_NO_LOGIN, _PASSWORD = 0, 2
_CONNECT = 1
_IPV4, _NAME, _IPV6 = 1, 3, 4


class Refusal(NamedTuple):
    """Why the proxy made no connection, and whether asking again could help."""

    words: str
    may_pass: bool = False


_REFUSALS = {
    2: Refusal("that its rules forbid the connection"),
    3: Refusal("that the network is unreachable", may_pass=True),
    4: Refusal("that the host is unreachable", may_pass=True),
    5: Refusal("that the server refused the connection", may_pass=True),
    6: Refusal("that the connection timed out", may_pass=True),
    7: Refusal("that it makes no TCP connections"),
    8: Refusal("that it takes no address of this kind"),
}
_FAILED = Refusal("that it failed", may_pass=True)


async def connect(stream: Stream, host: str, port: int, login: tuple[bytes, bytes] | None) -> Refusal | None:
    unread = bytearray()

    async def read(count: int) -> bytearray:
        while len(unread) < count:
            unread.extend(await stream.feed(bytes))
        taken = unread[:count]
        del unread[:count]
        return taken

    methods = bytes([_NO_LOGIN, _PASSWORD] if login else [_NO_LOGIN])
    await stream.send(bytes([_VERSION]) + _counted(methods))
    version, method = await read(2)
    if version != _VERSION:
        return Refusal("in another protocol than SOCKS5")
    if method not in methods:
        return Refusal("that it needs another kind of login" if login else "that it needs a login")
    if login and method == _PASSWORD:
        await stream.send(bytes([_LOGIN_VERSION]) + b"".join(map(_counted, login)))
        if (await read(2))[1]:
            return Refusal("that the user name or password is wrong")
    await stream.send(bytes([_VERSION, _CONNECT, 0]) + _address(host) + port.to_bytes(2))
    if code := (await read(2))[1]:
        return _REFUSALS.get(code, _FAILED)
    # The proxy's own address and port follow, and then the server's bytes.
    kind = (await read(2))[1]
    await read(({_IPV4: 4, _IPV6: 16}.get(kind) or (await read(1))[0]) + 2)
    return None


def _address(host: str) -> bytes:
    try:
        address = ip_address(host)
    except ValueError:
        return bytes([_NAME]) + _counted(host.encode())
    return bytes([_IPV4 if address.version == 4 else _IPV6]) + address.packed


def _counted(field: bytes) -> bytes:
    return bytes([len(field)]) + field
