"""A scripted HTTP server on a real loopback socket. It can speak TLS, and stand in for a proxy as well."""

import contextlib
import datetime
import json
import socketserver
import ssl
import threading
import time

import anyio
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

HANG_UP, STALL = object(), object()


def head(status=200, **headers):
    lines = "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items())
    return f"HTTP/1.1 {status} X\r\ntransfer-encoding: chunked\r\n{lines}\r\n".encode()


def chunk(data=b""):
    return b"%x\r\n%b\r\n" % (len(data), data)


def response(*pieces, status=200, **headers):
    return [head(status, **headers), *map(chunk, pieces), chunk()]


def certificate(folder, host):
    """A server's context for `host`, and the file that makes a client trust it."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, host)])
    day = datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    signed = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName(host)]), False).sign(key, hashes.SHA256())
    pem, path = serialization.Encoding.PEM, folder / "server.pem"
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(signed.public_bytes(pem) + private)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    return context, str(path)


class Server(socketserver.ThreadingTCPServer):
    """Answers each request with the next of `scripts`, and repeats the last. `tunnel` answers a CONNECT.

    A script's steps are bytes to send, seconds to pause for, `HANG_UP` and `STALL`.
    """

    daemon_threads = True
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.port = self.server_address[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.scripts, self.requests, self.connections = [], [], 0
        self.tls = self.tunnel = None
        self.disconnected = threading.Semaphore(0)

    async def disconnects(self):
        return await anyio.to_thread.run_sync(lambda: self.disconnected.acquire(timeout=120))


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        self.server.connections += 1
        with contextlib.suppress(OSError):
            secure = self.server.tls and not self.server.tunnel
            self._serve(self.server.tls.wrap_socket(self.request, server_side=True) if secure else self.request)
        self.server.disconnected.release()

    def _serve(self, connection):
        server = self.server
        with connection, connection.makefile("rb") as reader:
            while line := reader.readline().decode():
                fields = (field.decode().partition(":") for field in iter(lambda: reader.readline().strip(), b""))
                headers = {name.lower(): value.strip() for name, _, value in fields}
                body = reader.read(int(headers.get("content-length", 0)))
                server.requests.append((line.rpartition(" ")[0], headers, json.loads(body or "null")))
                if line.startswith("CONNECT"):
                    connection.sendall(b"HTTP/1.1 %d X\r\ncontent-length: 0\r\n\r\n" % server.tunnel)
                    self._serve(server.tls.wrap_socket(connection, server_side=True))
                    return
                for step in server.scripts.pop(0) if len(server.scripts) > 1 else server.scripts[0]:
                    if step is STALL:
                        reader.read()
                    if step in (STALL, HANG_UP):
                        return
                    if isinstance(step, float):
                        time.sleep(step)
                    else:
                        connection.sendall(step)
