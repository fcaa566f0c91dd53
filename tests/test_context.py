"""The context report, the estimate behind it, and images."""

import base64
import os
from decimal import Decimal

import anyio
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from actors.context.estimate import clip, guess_text
from orchestrator import Agent, Compaction, UsageError, Workspace
from orchestrator.testing import Say, offline

pytestmark = pytest.mark.anyio
MODEL = "anthropic:claude-sonnet-4-5"
MODELS = [MODEL, "openai:gpt-5", "openai-chat:gpt-5", "gemini:gemini-2.5-flash"]
PNG = b"\x89PNG\r\n\x1a\n" + bytes(2_000_000)
LONG = "Words and more words. " * 400


def by_name(report):
    return {source.name: source for source in report.sources}


async def test_a_new_session_has_an_uncalibrated_estimate_and_an_unknown_cache(tmp_path):
    (tmp_path / "AGENTS.md").write_text(LONG * 10)
    agent = Agent(MODEL, instructions="Help.", workspace=Workspace(tmp_path, trust="untrusted"))
    async with offline([], window_tokens=16_000) as orch:
        report = await (await orch.start(agent)).context()

    assert (report.calibrated, report.cache_status, report.cache_read_tokens) == (False, "unknown", None)
    assert (report.window_tokens, report.window_from, report.compacts_above_tokens) == (16_000, "card", 9_600)
    sources = by_name(report)
    assert (sources["agent"].tier, sources["instructions"].tier, report.tier) == ("operator", "untrusted", "untrusted")
    assert sources["instructions"].origins == ("AGENTS.md",)
    assert "AGENTS.md" in sources["instructions"].left_out[0]
    assert sum(source.estimated_tokens for source in report.sources) == pytest.approx(report.estimated_tokens, abs=10)


async def test_the_estimate_and_the_cache_follow_the_last_usage_after_a_restart_too(tmp_path):
    last = Say("Yes.", input_tokens=100, cache_read_tokens=2_000, cache_write_tokens=900)
    async with offline(["No.", last], home=tmp_path) as orch:
        session = await orch.start(Agent(MODEL))
        await session.run(LONG)
        await session.run("Sure?")
    async with offline([], home=tmp_path) as orch:
        report = await (await orch.resume(session.id)).context()

    assert (report.cache_status, report.cache_read_tokens, report.cache_write_tokens) == ("known", 2_000, 900)
    assert report.calibrated
    assert 3_000 < report.estimated_tokens < 3_020
    assert by_name(report)["transcript"].entries == 4


async def test_compaction_shows_as_a_lossy_source():
    async with offline([LONG, LONG, "Fine.", "A summary."]) as orch:
        session = await orch.start(Agent(MODEL, context_window=50_000, compaction=Compaction(pressure=None)))
        for _ in range(3):
            await session.run("Go on.")
        before = await session.context()
        await session.compact()
        after = await session.context()

    assert (after.window_from, after.compacts_above_tokens) == ("agent", None)
    assert "lossy" in by_name(after)["compaction"].left_out[0]
    assert after.estimated_tokens < before.estimated_tokens / 10


async def test_a_dear_image_does_not_inflate_the_estimate_of_later_text():
    async with offline([Say(LONG, input_tokens=25_000)]) as orch:
        session = await orch.start(Agent(MODEL))
        await session.run("What is this?", images=[PNG])
        report = await session.context()

    assert report.estimated_tokens < orch.provider.requests[0].usage.all_input_tokens + 2.1 * guess_text(LONG)


@pytest.mark.parametrize("model", MODELS)
async def test_images_are_bounded_by_count_and_not_by_bytes_under_a_ceiling(model, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    async with offline("A square.") as orch:
        # Reckoned as text, the images would hold about $16.
        session = await orch.start(Agent(model, max_output_tokens=500), max_usd="0.05")
        await session.run("What are these?", images=[tmp_path / "a.png", PNG])
        result = await (await orch.resume(session.id)).run("And again?")

    assert (result.outcome, result.cost_usd) == ("completed", orch.provider.invoice_usd)
    assert [request.messages[0].images for request in orch.provider.requests] == [2, 2]
    assert orch.provider.requests[-1].body.count(base64.b64encode(PNG)) == 2


@pytest.mark.parametrize("model", MODELS)
async def test_images_whose_bound_passes_the_ceiling_are_not_sent(model):
    async with offline([]) as orch:
        result = await (await orch.start(Agent(model), max_usd="0.05")).run("These?", images=[PNG[:100]] * 20)

    assert (result.reason, result.cost_usd, orch.provider.requests) == ("max_usd", Decimal(0), [])


async def test_a_file_that_is_no_image_is_refused_by_name(tmp_path):
    (tmp_path / "a.png").write_text("<svg/>")
    async with offline([]) as orch:
        session = await orch.start(Agent(MODEL))
        with pytest.raises(UsageError, match=r"a\.png is not a PNG"):
            await session.run("What is this?", images=[tmp_path / "a.png"])


@pytest.mark.parametrize("image", [None, 7, bytearray(PNG[:100]), "a\0.png", "data:image/png;base64,AAAA"])
async def test_what_is_neither_a_path_nor_bytes_is_refused(image):
    async with offline([]) as orch:
        with pytest.raises(UsageError, match="a file's path, or its content"):
            await (await orch.start(Agent(MODEL))).run("What is this?", images=[image])


async def test_the_event_loop_goes_on_while_an_image_is_read(tmp_path):
    os.mkfifo(pipe := tmp_path / "a.png")

    async def feed():
        # Opening waits for the reader, and the write needs the loop to go on after that.
        async with await anyio.open_file(pipe, "wb") as file:
            await file.write(PNG)

    async with offline("A square.") as orch, anyio.create_task_group() as tasks:
        session = await orch.start(Agent(MODEL))
        tasks.start_soon(feed)
        await session.run("What is this?", images=[pipe])

    assert base64.b64encode(PNG) in orch.provider.requests[0].body


async def test_a_missing_image_leaves_the_session_as_it_was(tmp_path):
    async with offline("Fine.") as orch:
        session = await orch.start(Agent(MODEL))
        await session.run("Hello.")
        with pytest.raises(UsageError, match="Can't read the image"):
            await session.run("What is this?", images=[tmp_path / "missing.png"])
        assert len(await session.messages()) == 2
        assert [listed.state for listed in await orch.sessions()] == ["completed"]


# The counts are those of o200k_base, cl100k_base, DeepSeek's tokenizer and Anthropic's legacy one.
@pytest.mark.parametrize(
    ("text", "counts"),
    [
        ("The supervisor admits a request only if its worst case fits under every ceiling above it.", (17, 17, 17, 18)),
        (
            "每个请求在发送之前都要先经过检查。如果预算不够，任务就会停止，并且保留已经完成的工作。",  # noqa: RUF001
            (29, 40, 24, 37),
        ),
        (
            "リクエストを送信する前に、予算が足りるかどうかを確認します。足りない場合は処理を停止します。",
            (35, 46, 31, 43),
        ),
        (
            "요청을 보내기 전에 예산이 충분한지 확인합니다. 예산이 부족하면 작업을 중지하고 결과를 저장합니다.",
            (30, 42, 34, 54),
        ),
        ("q83vEjRWeJC7zN3u/wARIjNEVWZ3iJmqK7xP0mT5aLw9Zk2HcYb4Ue1sGf6Od8Xn", (54, 56, 53, 56)),
    ],
    ids=["english", "chinese", "japanese", "korean", "base64"],
)
def test_a_guess_is_near_the_highest_count_of_providers_tokenizers(text, counts):
    assert guess_text(text + "\n") == pytest.approx(max(counts), rel=0.2)


def test_indentation_adds_little_to_a_guess():
    assert guess_text(" " * 12 + "return total\n") - guess_text("return total\n") == 1


@pytest.mark.slow
@example([("0A", 50)], 200)
@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.text(max_size=6), st.integers(0, 400)), max_size=4), st.integers(32, 500))
def test_clipped_text_fits_and_text_that_fits_is_untouched(runs, max_tokens):
    text = "".join(piece * count for piece, count in runs)
    clipped = clip(text, max_tokens)
    assert guess_text(clipped) <= max_tokens
    assert (clipped == text) == (guess_text(text) <= max_tokens)
