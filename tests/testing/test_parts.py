import json
import os
import subprocess

import openai
import pytest

from tests import parts

pytestmark = pytest.mark.slow


def test_the_local_model_streams_text_and_a_forced_tool_call():
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    with parts.llama_server() as server, openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:

        def ask(prompt, **options):
            with client.chat.completions.stream(
                model="smollm2",
                messages=[{"role": "user", "content": [{"type": "text", "text": prompt}]}],
                temperature=0,
                max_tokens=60,
                stream_options={"include_usage": True},
                extra_headers={"connection": "close"},  # the server closes after a stream without saying so
                **options,
            ) as stream:
                return stream.until_done().current_completion_snapshot

        fact = ask("What is the capital of France?")
        tools = [{"type": "function", "function": {"name": "weather", "parameters": schema}}]
        forced = ask("Call the weather tool for Paris.", tools=tools, tool_choice="required")
    assert "Paris" in fact.choices[0].message.content
    call = forced.choices[0].message.tool_calls[0].function
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Paris"})
    assert forced.usage.prompt_tokens > fact.usage.prompt_tokens > 0
    assert server.process.poll() is not None


def test_postgres_keeps_a_commit_across_a_restart():
    with parts.postgres_server() as server:

        def query(sql):
            return subprocess.check_output([parts.program_path("psql"), "-XAtc", sql, server.url], text=True)

        query("create table kept as select 42")
        first_process = server.process
        server.restart()
        assert first_process.poll() is not None
        assert query("select * from kept") == "42\n"


def test_temporal_serves_its_default_namespace():
    with parts.temporal_server() as server:
        command = [server.process.args[0], "operator", "namespace", "list", "--address", server.address, "-o", "json"]
        namespaces = json.loads(subprocess.check_output(command))
    assert "default" in [namespace["namespaceInfo"]["name"] for namespace in namespaces]


def test_chromium_runs_a_page(tmp_path):
    page = tmp_path / "page.html"
    page.write_text("<body><script>document.body.append(6 * 7)</script>")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path / 'profile'}"]
    if os.geteuid() == 0:
        flags.append("--no-sandbox")
    assert b"</script>42" in subprocess.check_output([parts.chromium_path(), *flags, "--dump-dom", page.as_uri()])


@pytest.mark.parametrize(("ci", "outcome"), [("true", pytest.fail.Exception), ("", pytest.skip.Exception)])
def test_a_missing_part_skips_except_in_ci(monkeypatch, ci, outcome):
    monkeypatch.setenv("CI", ci)
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception), match="make parts") as caught:
        parts.program_path("no-such-program")
    assert caught.type is outcome
