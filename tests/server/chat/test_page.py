"""The tenant example's page, built as its docstring says, in Chromium."""

import os
import shutil
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from orchestrator.testing import Call, Cut, Say, SimulatedProvider
from tests import parts
from tests.server.chat.sdk import PACKAGES, PAGE, WAIT_SECONDS, node_path
from tests.server.test_tenant_service import example

__all__ = ["example"]

SHIPPED = "Your order shipped on Tuesday, and should be with you by Friday."
MARKUP = "<img src=x onerror=\"document.title='run'\"><b>It left</b> on Tuesday."


@pytest.fixture
def built_page(tmp_path, monkeypatch):
    path = os.pathsep.join([str(Path(node_path()).parent), *os.get_exec_path()])
    folder = shutil.copytree(PAGE, tmp_path / "page", ignore=shutil.ignore_patterns("node_modules", "dist"))
    (folder / "node_modules").symlink_to(PACKAGES / "node_modules")
    build = ["npm", "run", "--silent", "--no-update-notifier", "build"]
    subprocess.run(build, cwd=folder, env=os.environ | {"PATH": path}, check=True)
    monkeypatch.setenv("PAGE_FOLDER", str(folder / "dist"))


@contextmanager
def network_to(port):
    """The URL of a relay to the server, and a function that cuts every connection through it."""
    connections = []

    def cut():
        while connections:
            with suppress(OSError), connections.pop() as each:
                each.shutdown(socket.SHUT_RDWR)

    def copy(source, sink):
        with suppress(OSError):
            while data := source.recv(65_536):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def accept():
        with suppress(OSError):
            while True:
                ends = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                connections.extend(ends)
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=copy, args=pair, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/", cut
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            cut()


@pytest.mark.slow
def test_a_browser_holds_a_conversation_through_a_cut_stream_and_a_regenerate(built_page, example, tmp_path):
    gates = [threading.Event() for _ in range(4)]
    script = [
        Call("find_order", number=7),
        Say(SHIPPED, gate=gates[0]),
        Cut("Your parcel is lost.", gate=gates[1]),
        Say(MARKUP, gate=gates[2]),
        Call("refund", number=7),
        "It is refunded.",
        Call("refund", number=8),
        Say("Once upon a time there was a very long story.", gate=gates[3]),
        "A cat.",
    ]
    expect.set_options(timeout=WAIT_SECONDS * 1000)
    with (
        SimulatedProvider(script) as provider,
        example(provider, "uvicorn", 1) as server,
        network_to(server.port) as (url, cut),
        sync_playwright() as playwright,
    ):
        quiet = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        page = playwright.chromium.launch(executable_path=parts.chromium_path(), args=quiet).new_page()
        faults = []
        page.on("pageerror", lambda error: faults.append(error))
        texts, tools = page.locator("article p"), page.locator(".tool code")

        def click(name):
            page.get_by_role("button", name=name).last.click()

        def say(text):
            page.get_by_label("Message").fill(text)
            click("Send")

        page.goto(f"{url}#../cost")
        page.get_by_label("Token").fill("acme" * 4)
        click("Sign in")
        say("Order 7?")
        expect(texts.last).to_contain_text("Your order")
        cut()
        expect(page.get_by_role("alert")).to_contain_text("The connection was lost")
        gates[0].set()
        expect(texts).to_have_text(["Order 7?", SHIPPED])
        expect(tools).to_have_text(['find_order({"number":7}) Shipped on Tuesday.'])
        expect(page.locator("footer p")).to_have_text(f"Cost: ${provider.invoice_usd:.6f}")

        click("Regenerate")
        expect(texts.last).to_contain_text("Your p")
        gates[1].set()
        expect(texts.last).to_contain_text("<img")
        expect(page.locator("main")).not_to_contain_text("Your")
        page.reload()
        expect(texts.last).to_contain_text("<img")
        gates[2].set()
        expect(texts).to_have_text(["Order 7?", MARKUP])
        expect(page.locator("footer p")).to_have_text("Cost: unknown")
        assert (page.title(), page.locator("article img, article b").count()) == ("Support", 0)

        say("Refund it.")
        page.get_by_label("Note").fill("Goodwill.")
        click("Approve")
        expect(texts).to_have_text(["Order 7?", MARKUP, "Refund it.", "It is refunded."])
        assert "Goodwill." in provider.requests[-1].tool_results[0].text

        say("And order 8.")
        expect(page.get_by_label("Note")).to_be_visible()
        say("A story.")
        expect(texts.last).to_contain_text("Once")
        assert page.get_by_label("Note").count() == 0
        click("Stop")
        expect(page.get_by_role("status")).to_have_text("The answer was stopped.")
        gates[3].set()

        page.screenshot(path=tmp_path / "page.png")
        page.get_by_label("Attachments").set_input_files(tmp_path / "page.png")
        say("What is this?")
        expect(texts.last).to_have_text("A cat.")
        before = texts.all_text_contents()
        page.reload()
        expect(texts).to_have_text(before)
        expect(page.get_by_alt_text("Attachment")).to_be_visible()
        assert (provider.requests[-1].messages[-1].images, len(provider.requests), faults) == (1, len(script), [])
