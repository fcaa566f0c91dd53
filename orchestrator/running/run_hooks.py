"""What the application's own code has to say about a whole run: its prompt, its instructions and its answer."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import anyio

from actors.errors import CallerFault
from actors.messages import TIERS, Prompt, clean_text, lowest
from orchestrator.hooks import Answer
from orchestrator.running import stops
from orchestrator.running.hooks import call_own
from orchestrator.running.output import InvalidOutput, OutputType
from orchestrator.running.run import Run
from orchestrator.serialise import to_json


async def checked_prompt(run: Run, given: Prompt) -> Prompt:
    """Run the `before_prompt` hooks. Their prompt is checked like the caller's, and is trusted no more."""
    changed: Prompt = await run.hooks.decide("before_prompt", run.context, given) if run.hooks else given
    if changed is given:
        return given
    if not (changed.files or changed.text.strip()):
        raise CallerFault("A before_prompt hook gave an empty prompt. To refuse one, it can raise Veto.")
    if changed.tier not in TIERS:
        raise CallerFault(f"A before_prompt hook gave a tier that is not one of {', '.join(TIERS)}.")
    parts = [clean_text(part) if isinstance(part, str) else part for part in changed.parts]
    return Prompt(parts, tier=lowest(changed.tier, given.tier))


async def instructions_from(run: Run, function: Callable[..., object]) -> str:
    ctx = run.context
    what = "The function for the agent's instructions" + (", which was given no deps," if ctx.deps is None else "")
    if not isinstance(text := await call_own(what, function, ctx), str):
        raise CallerFault(f"The function for the agent's instructions returned a {type(text).__name__}, not a string.")
    return clean_text(text)


async def check_answer(run: Run, kind: OutputType[Any] | None, *, may_ask: bool) -> None:
    """Run the `before_answer` hook, if any. The result then has only what the hook passed, however the run ends."""
    if not (run.hooks and run.hooks.has("before_answer")):
        return
    given = Answer(text=run.text + "".join(run.streamed), output=run.output)
    run.text, run.output = "", None
    run.streamed[:] = ["" for _ in run.streamed[:1]]  # That there was cut text still decides the result's tier.
    if not (may_ask and given.text):
        return
    written = _written(given.output)  # A hook may change the object itself.
    with anyio.CancelScope(deadline=run.deadline) as limit:
        answer: Answer = await run.hooks.decide("before_answer", run.context, given)
    if limit.cancelled_caught:
        raise stops.limit_reached(run.id, "max_seconds", run.agent.max_seconds or 0)
    if not isinstance(answer.text, str):
        raise CallerFault(f"A before_answer hook gave a {type(answer.text).__name__} as the answer's text.")
    answer = replace(answer, text=clean_text(answer.text))
    if kind and given.output is not None:
        answer = _in_step(answer, kind, given.text, written)
    run.text, run.output = answer.text, answer.output


def _in_step(answer: Answer, kind: OutputType[Any], old_text: str, old_output: str) -> Answer:
    """Keep a typed answer's text and output in agreement, so what a hook took out of one also leaves the other."""
    output = _written(answer.output)
    if answer.text == old_text:
        return answer if output == old_output else replace(answer, text=output)
    try:
        return replace(answer, output=kind.parse(answer.text)) if output == old_output else answer
    except InvalidOutput:
        raise CallerFault(
            "A before_answer hook gave text that doesn't fit the output's type. Change the output too, or raise Veto."
        ) from None


def _written(output: object) -> str:
    try:
        return "" if output is None else to_json(output).decode()
    except (TypeError, ValueError, RecursionError):
        raise CallerFault("A before_answer hook needs an output that can be written as JSON.") from None
