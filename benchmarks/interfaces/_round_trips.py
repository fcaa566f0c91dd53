"""A relay on loopback in front of a PostgreSQL server, which counts round trips over all the connections through it."""

import selectors
import socket
import threading
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit


class CountingRelay:
    """Clients connect to its `url`. `round_trips` counts the messages with which they ask the server to answer.

    The server answers at a simple query, a Sync or a Flush. A Flush straight after one of these asks for nothing more.
    """

    def __init__(self, url):
        self.round_trips = 0
        self._server_port = urlsplit(url).port
        self._listener = socket.create_server(("127.0.0.1", 0))
        relayed = url.replace(f":{self._server_port}/", f":{self._listener.getsockname()[1]}/")
        self.url = f"{relayed}?sslmode=disable&gssencmode=disable"
        self._thread = threading.Thread(target=self._forward)
        self._is_ended = False

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *error):
        self._is_ended = True
        self._thread.join()

    def _forward(self):
        with self._listener, selectors.DefaultSelector() as selector, ExitStack() as sockets:
            selector.register(self._listener, selectors.EVENT_READ)
            while not self._is_ended:
                for key, _ in selector.select(0.05)[:1]:
                    if key.fileobj is self._listener:
                        client = sockets.enter_context(self._listener.accept()[0])
                        server = sockets.enter_context(socket.create_connection(("127.0.0.1", self._server_port)))
                        for source, *data in ((client, server, _Requests()), (server, client, None)):
                            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                            selector.register(source, selectors.EVENT_READ, data)
                    elif not self._passed_on(key.fileobj, *key.data):
                        for end in (key.fileobj, key.data[0]):
                            selector.unregister(end)
                            end.close()

    def _passed_on(self, source, target, requests):
        with suppress(OSError):
            data = source.recv(2**16)
            if requests:
                self.round_trips += requests.count(data)
            target.sendall(data)
            return bool(data)
        return False


class _Requests:
    """One client's messages. Each is a letter and a length, apart from the first, which has no letter."""

    def __init__(self):
        self._unread = bytearray(b"-")
        self._has_just_asked = False

    def count(self, data):
        unread, count = self._unread, 0
        unread += data
        while len(unread) >= 5 and len(unread) > (length := int.from_bytes(unread[1:5])):
            letter = chr(unread[0])
            count += letter in "-QS" or (letter == "H" and not self._has_just_asked)
            self._has_just_asked = letter in "QSH"
            del unread[: length + 1]
        return count
