import anyio
import httpx2
import jsonschema
import pytest
from openapi_spec_validator import validate
from starlette.applications import Starlette
from starlette.routing import Mount

from orchestrator import Agent, UsageError, tool
from orchestrator.server import Caller, Limits, Offer, Service, bearer_tokens
from orchestrator.testing import Call, Reject, Say, offline
from tests.server.serving import AGENT, MODEL, PATIENCE_SECONDS, Client, by_header, hosted, workers

pytestmark = pytest.mark.anyio

JSON = {"Content-Type": "application/json"}


async def test_bad_requests_are_refused_in_json_before_anything_is_sent(tmp_path):
    async with workers(tmp_path, "Hi.", limits=Limits(body_bytes=10_000)) as (provider, client):
        runs = f"{await client.session()}/runs"
        for field in ("base_url", "workspace", "model", "allowance", "trust"):
            response = await client.send("POST", "/sessions", {field: "x"})
            assert (response.status_code, response.json()["error"]["message"][: len(field)]) == (422, field)
        for amount in (-1, True, "1,5", [1], 1e300, "NaN"):
            assert await client.refusal("POST", "/sessions", {"max_usd": amount}) == (422, "invalid_request")
        for body in ({"prompt": " \n\x1c"}, {"prompt": 7}, {"prompt": "Hi.", "mode": "soon"}, ["Hi."]):
            assert await client.refusal("POST", runs, body) == (422, "invalid_request")
        for query in ("limit=0", "limit=1001", "limit=1&limit=2", "owner=bob"):
            assert await client.refusal("GET", f"/sessions?{query}") == (422, "invalid_request")

        async def in_pieces():
            for _ in range(11):
                yield b" " * 1_000

        for content, wanted in (
            (b"", (400, "invalid_json")),
            (b'{"prompt": "\xff"}', (400, "invalid_json")),
            (b"[" * 202 + b"]" * 202, (400, "invalid_json")),
            (b" " * 10_001, (413, "body_too_large")),
            (in_pieces(), (413, "body_too_large")),
        ):
            headers = JSON | {"Connection": "close"}
            assert await client.refusal("POST", runs, content=content, headers=headers) == wanted
        assert await client.refusal("POST", runs, data={"prompt": "Hi."}) == (415, "unsupported_media_type")
        assert await client.refusal("POST", runs, {}) == (409, "nothing_to_continue")
        assert await client.refusal("POST", runs, {}, headers={"Last-Event-ID": "-1"}) == (422, "invalid_request")
        assert await client.refusal("POST", "/sessions", {"agent": "os:system"}) == (404, "unknown_agent")
        assert await client.refusal("GET", "/nowhere") == (404, "not_found")
        assert (await client.send("PUT", runs)).headers["allow"] == "POST, GET"
        assert provider.requests == []
        with_mark = await client.send("POST", runs, content=b'\xef\xbb\xbf{"prompt": "Hi."}\r\n', headers=JSON)
        assert with_mark.json()["result"]["outcome"] == "completed"


async def test_a_body_that_never_comes_is_given_up_on(tmp_path):
    async with workers(tmp_path, "Hi.", limits=Limits(stall_seconds=0.05)) as (_, client):
        port = httpx2.URL(client.url).port
        async with await anyio.connect_tcp("127.0.0.1", port) as connection:
            await connection.send(
                b"POST /agents/sessions HTTP/1.1\r\nHost: localhost\r\nX-Caller: ada\r\n"
                b"Content-Type: application/json\r\nContent-Length: 2\r\n\r\n{"
            )
            assert (await connection.receive()).startswith(b"HTTP/1.1 408")


async def test_too_much_work_is_refused_with_a_time_to_try_again(tmp_path, gate):
    options = {"orchestrator": {"max_runs": 2}, "limits": Limits(runs_per_caller=1)}
    async with workers(tmp_path, Say("One two three.", gate=gate), **options) as (_, ada):
        bob, eve = ada.calling_as("bob"), ada.calling_as("eve")

        async def attempt(client):
            response = await client.send("POST", f"{await client.session()}/runs", {"prompt": "Hello."})
            return response.status_code, response.headers.get("retry-after")

        run_id, _ = await ada.leave_in_mid_reply(await ada.session())
        assert await attempt(ada) == (429, "1")
        await bob.leave_in_mid_reply(await bob.session())
        assert await attempt(eve) == (503, "1")
        gate.set()
        await ada.events(run_id)
        assert await attempt(ada) == (200, None)


async def test_one_callers_open_streams_are_limited(tmp_path, gate):
    async with workers(tmp_path, Say("One two.", gate=gate), limits=Limits(requests_per_caller=1)) as (_, ada):
        async with ada.stream("POST", f"{await ada.session()}/runs", {"prompt": "Hello.", "mode": "stream"}):
            assert await ada.refusal("GET", "/cost") == (429, "too_many_requests")
            await ada.calling_as("bob").get("/cost")
        gate.set()


async def test_failures_tell_the_log_what_they_keep_from_the_client(tmp_path, caplog):
    @tool
    def look() -> str:
        """Look."""
        return (tmp_path / "missing").read_text()

    agents = {"chat": Agent(MODEL, tools=[look]), "broken": Agent("nowhere:model")}
    async with workers(tmp_path, [Call("look"), Reject(400, f"Bad {tmp_path}")], agents=agents) as (provider, client):
        session = await client.session(agent="chat")
        run = await client.post(f"{session}/runs", prompt="Hello.")
        assert run["result"]["outcome"] == "failed"
        shown = repr((run, await client.events(run["id"]), await client.get(f"{session}/messages")))
        assert "The tool failed." in shown
        assert not any(secret in shown for secret in (str(tmp_path), provider.url, "orchestrator "))
        assert f"Bad {tmp_path}" in caplog.text
        broken = await client.session(agent="broken")
        assert await client.refusal("POST", f"{broken}/runs", {"prompt": "Hello."}) == (500, "server_error")
        assert await client.get(f"{broken}/runs") == {"runs": []}


async def test_a_mounted_service_with_no_lifespan_says_how_to_give_it_one():
    host = Starlette(routes=[Mount("/agents", Service({"chat": AGENT}, authenticate=by_header))])
    async with hosted(host) as (url, _), httpx2.AsyncClient(timeout=PATIENCE_SECONDS) as http:
        response = await http.get(f"{url}/agents/health")
    assert response.status_code == 503
    assert "lifespan=service.lifespan" in response.json()["error"]["message"]


async def test_the_service_stands_alone_and_may_use_an_open_orchestrator():
    async with offline("Hi.") as orch:
        service = Service({"chat": AGENT}, authenticate=by_header, orchestrator=orch)
        async with hosted(service) as (url, _), httpx2.AsyncClient(timeout=PATIENCE_SECONDS) as http:
            client = Client(http, url, {"x-caller": "ada"})
            run = await client.post(f"{await client.session()}/runs", prompt="Hello.")
        assert [each.id for each in await orch.sessions()] == [run["session_id"]]


@pytest.mark.parametrize(
    "make",
    [
        lambda: Service({}, authenticate=by_header),
        lambda: Service({"chat": MODEL}, authenticate=by_header),
        lambda: Service({"chat": AGENT}, authenticate=None),
        lambda: Service({"chat": AGENT}, authenticate=by_header, allowance=None),
        lambda: Offer(AGENT, max_usd=""),
        lambda: Caller(""),
        lambda: Caller("ada", may_approve="no"),
        lambda: Limits(body_bytes=None),
        lambda: bearer_tokens({"": Caller("ada")}),
    ],
)
def test_a_setting_that_would_remove_a_guard_is_refused(make):
    with pytest.raises(UsageError):
        make()


@pytest.mark.slow
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_description_is_valid_and_every_operation_answers_as_it_says(tmp_path, anyio_backend):
    @tool(approval=True)
    def refund() -> str:
        """Refund."""
        return "Done."

    def script(request):
        return "Hi." if request.tool_results or request.prompt == "Hello." else Call("refund")

    async with workers(tmp_path, script, agents={"chat": Agent(MODEL, tools=[refund])}) as (_, client):
        description = (await client.send("GET", "/openapi.json")).json()
        validate(description)
        assert description["servers"] == [{"url": "/agents"}]
        assert {"Item", "Result_Any_", "Finished_Any_"} <= description["components"]["schemas"].keys()
        unchecked = {(method, path) for path, methods in description["paths"].items() for method in methods}

        def check(value, schema):
            jsonschema.Draft202012Validator(schema | {"components": description["components"]}).validate(value)

        async def call(method, path, id_="", body=None):
            response = await client.send(method.upper(), path.replace("{id}", id_), body)
            assert response.is_success, response.text
            described = description["paths"][path][method]["responses"][str(response.status_code)]
            unchecked.discard((method, path))
            media = described["content"][response.headers["content-type"].partition(";")[0]] if response.text else {}
            if media:
                check(response.json(), media["schema"])
                return response.json()
            return None

        session = (await call("post", "/sessions", body={}))["id"]
        waiting = await call("post", "/sessions/{id}/runs", session, {"prompt": "Refund."})
        (approval,) = (await call("get", "/approvals"))["approvals"]
        await call("post", "/approvals/{id}", approval["id"], {"approve": True})
        run = await call("post", "/sessions/{id}/runs", session, {"mode": "background"})
        for event in await client.events(waiting["id"]) + await client.events(run["id"]):
            check(event.data, {"$ref": "#/components/schemas/Event"})
        await call("post", "/sessions/{id}/forks", session, {})
        job = await call("post", "/jobs", body={"prompts": ["Hello."], "max_usd": 0.5})
        await client.once(f"/jobs/{job['id']}", lambda job: job["state"] == "completed")
        await call("post", "/jobs/{id}/top-ups", job["id"], {"max_usd": 0.9})
        hello = {"id": "m1", "role": "user", "parts": [{"type": "text", "text": "Hello."}]}
        await call("post", "/chat", body={"id": "chat", "messages": [hello]})
        ids = {"chat": "chat", "sessions": session, "runs": run["id"], "jobs": job["id"]}
        for method, path in sorted(unchecked, reverse=True):
            await call(method, path, ids.get(path.split("/")[1], ""))
