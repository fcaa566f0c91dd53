"""A turn's CPU through an HTTP proxy beside a direct one, both with TLS, and with TLS beside none."""

import datetime
import os
import time
from contextlib import ExitStack
from ipaddress import ip_address
from pathlib import Path

import anyio
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from benchmarks.contenders import ours
from benchmarks.interfaces import Reading
from benchmarks.interfaces._tunnels import proxy_to
from benchmarks.names import BACKENDS
from benchmarks.provider import LoopbackProvider
from benchmarks.work import CHARACTERS_PER_TURN

AGENTS = 100
LOADS = {"single writes": {"turns": 10}, "paced chunks": {"turns": 2, "pace_seconds": 0.02}}
# Loopback addresses never use a proxy. This name is never looked up, and only the proxy knows where it leads.
_HOST = "provider.test"


def readings(launcher):
    for backend in BACKENDS:
        for load, script in LOADS.items():
            plain, direct, proxied = (
                launcher.measure("interfaces.proxy:cpu_ms", backend=backend, way=way, **script)
                for way in ("plain", "direct", "proxied")
            )
            yield Reading(f"Through a proxy / direct, {load}, {backend}", "ms a turn", proxied, direct, 1.25, 1.1)
            yield Reading(f"TLS / none, {load}, {backend}", "ms a turn", direct, plain)


async def cpu_ms(way, turns, **script):
    """Each agent's connection, with its tunnel and its handshake, is part of what is timed."""
    with ExitStack() as stack:
        if way != "plain":
            os.environ["SSL_CERT_FILE"] = _certificate(Path.home())
        provider = stack.enter_context(LoopbackProvider(os.environ.get("SSL_CERT_FILE")))
        if way == "proxied":
            os.environ["HTTPS_PROXY"] = stack.enter_context(proxy_to(provider.port))
        async with ours.ready(f"https://{_HOST}/v1" if way == "proxied" else provider.url, turns) as run:

            async def one(turns):
                assert await run() == turns * CHARACTERS_PER_TURN

            provider.follow(turns=2)
            await one(2)
            provider.follow(turns=turns, **script)
            started = time.process_time()
            async with anyio.create_task_group() as tasks:
                for _ in range(AGENTS):
                    tasks.start_soon(one, turns)
            seconds = time.process_time() - started
            assert provider.follow().requests == AGENTS * turns
    return seconds * 1000 / (AGENTS * turns)


def _certificate(folder):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, _HOST)]), datetime.timedelta(days=1)
    hosts = x509.SubjectAlternativeName([x509.DNSName(_HOST), x509.IPAddress(ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day).add_extension(hosts, False)
    pem, path = serialization.Encoding.PEM, folder / "provider.pem"
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem) + private)
    return str(path)
