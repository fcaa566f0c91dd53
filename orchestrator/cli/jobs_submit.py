"""`orchestrator jobs submit`: queues one prompt, the lines of a file, or what an earlier job left."""

import argparse
import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

from actors.errors import UsageError
from actors.messages import TIERS, clean_text
from orchestrator.agent import Agent
from orchestrator.cli.arguments import (
    add_agent_arguments,
    add_allowance_argument,
    add_ceiling_argument,
    add_prompt_argument,
    add_tag_argument,
    read_prompt,
    recipe_from,
    warn_of_idle_wrap_up,
)
from orchestrator.cli.ids import find_job, find_session, is_job_id
from orchestrator.cli.jobs_each import add_each_arguments, check_each_arguments, read_each
from orchestrator.cli.output import add_output_format, note, say, say_json
from orchestrator.cli.running import run_with_orchestrator
from orchestrator.ids import MAX_KEY_CHARACTERS, check_key, new_id
from orchestrator.jobs import submitting
from orchestrator.jobs.fields import KeyedPrompt
from orchestrator.jobs.job import Submission
from orchestrator.jobs.jobs import JOB_CONCURRENCY
from orchestrator.jobs.plan import check_priority, check_sample
from orchestrator.jobs.spec import Spec
from orchestrator.jobs.spool import stored_prompt
from orchestrator.jobs.start_time import start_ms
from orchestrator.orchestrator import Orchestrator
from orchestrator.recipes.recipe import Recipe
from orchestrator.record.jobs import intake, rows
from orchestrator.running.building import build_agent
from orchestrator.running.deps import checked_deps
from orchestrator.running.specialists import allowed_to_team

_ITEMS_COMPARED = 20
_FATES = {
    "added": "added",
    "pending": "still to run",
    "skipped": "finished and skipped",
    "retried": "to be tried again",
    "replaced": "given their new prompt",
    "changed": "changed but left",
}


def configure_submit(parser: argparse.ArgumentParser) -> None:
    add_prompt_argument(parser, "with --each, it goes before each line, or has {field} filled in from it")
    add_ceiling_argument(parser, help="one ceiling on all that the job spends")
    add_allowance_argument(parser)
    add_tag_argument(parser)
    add = parser.add_argument
    add("--name", type=clean_text, help="submitting it again finds the same job (default: the path of --each)")
    add("--from", dest="history", metavar="ID", help="a session to begin each item from, or a job to take over from")
    add("--image", action="append", metavar="FILE", help="goes with every prompt (repeatable)")
    add("--document", action="append", metavar="FILE.pdf", help="goes with every prompt (repeatable)")
    add("--trust", type=str.lower, choices=TIERS, help="the prompts' tier (default: the job's own, or operator)")
    add_each_arguments(parser)
    add("--concurrency", type=int, metavar="N", help=f"items at once, over all workers (default: {JOB_CONCURRENCY})")
    add_ceiling_argument(parser, "--max-usd-each", "a ceiling on each item")
    add("--sample", type=int, metavar="N", help="run N items, then pause with their cost and an estimate for all")
    add("--priority", type=int, metavar="N", help="higher runs first, then oldest (default: the job's own, or 0)")
    add("--not-before", metavar="TIME", help="such as 22:00, 'tomorrow 9am' or 2h; in UTC unless it has an offset")
    add("--rerun-changed", action="store_true", help="start an item over if its prompt has changed since it began")
    add_output_format(parser, "stream-json")
    add_agent_arguments(parser)
    parser.set_defaults(handler=_submit, reserves_stdout=True)


def _submit(arguments: argparse.Namespace) -> int:
    if is_job_id(arguments.history or ""):
        return _carry_on(arguments)
    check_each_arguments(arguments)
    check_sample("--sample", arguments.sample)
    check_priority("--priority", arguments.priority)
    if arguments.sample is not None and arguments.each is None:
        raise UsageError("--sample runs some of the items of --each. Give that too, or leave --sample out.")
    if arguments.each == "-" and (arguments.name is None or arguments.prompt == "-" or arguments.stdin):
        raise UsageError("With --each -, give the job a --name to find it by, and give any PROMPT as an argument.")
    if arguments.name is not None:
        try:
            check_key(arguments.name)
        except UsageError:
            raise UsageError(f"--name takes 1 to {MAX_KEY_CHARACTERS} printable characters.") from None
    name = arguments.name
    if name is None and arguments.each is not None:
        name = clean_text(os.path.abspath(os.path.expanduser(arguments.each)))
    prompt = read_prompt(arguments) if arguments.each is None or arguments.prompt is not None else None

    async def submit(orch: Orchestrator) -> int:
        adapters = orch.engine.adapters
        if arguments.not_before is not None:  # So that an error names the flag.
            start_ms(arguments.not_before, adapters.clock.now_ms(), "--not-before")
        history = None if arguments.history is None else await find_session(orch, arguments.history)
        allowance = None if arguments.allowance is None else await orch.allowance(arguments.allowance)
        old = await adapters.record.read(partial(rows.look_up, job_id=new_id("j_", None, name))) if name else None
        kept = await submitting.settings_to_keep(adapters, old.id) if old else None
        if kept and not kept.recipe.needs_python:
            recorded = kept.recipe
        else:
            recorded = await orch.recipe(history) if history else Recipe()
        agent = build_agent(recipe_from(arguments, recorded))
        missing = _missing_deps(orch, agent)
        if not old:  # A job that is found may keep a --max-usd-each.
            warn_of_idle_wrap_up(arguments)
        with ExitStack() as stack:
            items = reading = None
            if arguments.each is not None:
                is_briefed = bool(
                    agent.instructions or arguments.agent or recorded.agent or history or (kept and kept.forked)
                )
                items, reading = read_each(
                    arguments, prompt, kept.reading if kept else None, stack, may_be_whole=is_briefed
                )
                if not old and arguments.name is None:
                    items = await _unless_submitted_elsewhere(orch, items)
                if arguments.trust is None and (not old or (kept and _was_never_asked(kept))):
                    _check_trust_may_be_assumed(agent)
            submission = await orch.jobs.submit(
                agent,
                None if items else prompt,
                items=items,
                key=name,
                max_usd=arguments.max_usd,
                max_usd_each=arguments.max_usd_each,
                concurrency=arguments.concurrency,
                allowance=allowance,
                history=history,
                tags=arguments.tags or None,
                images=arguments.image,
                documents=arguments.document,
                trust=arguments.trust,
                rerun_changed=arguments.rerun_changed,
                sample=arguments.sample,
                priority=arguments.priority,
                not_before=arguments.not_before,
                reading=reading,
            )
        if missing:
            submission = replace(submission, notices=(*submission.notices, missing))
        return _report(submission, arguments.output_format, is_sample=arguments.sample is not None)

    return run_with_orchestrator(submit)


def _missing_deps(orch: Orchestrator, agent: Agent[Any, Any]) -> str | None:
    """A warning if the agent's tools need deps. It is no refusal, since a worker may have deps of its own."""
    resolved = orch.engine.toolbox.resolve_own(agent)
    try:
        checked_deps(agent, resolved, None)
    except UsageError as error:
        return f"Only a worker that has deps can run this job. {error}"
    return None


def _was_never_asked(kept: Spec) -> bool:
    """A job whose agent could change nothing may have its trust only by default."""
    return kept.trust == "operator" and not kept.recipe.last_reach().allow


def _check_trust_may_be_assumed(agent: Agent[Any, Any]) -> None:
    """Require --trust if the agent may make changes. A file's lines are often strangers' words, and an operator's
    prompt may change files with no approval."""
    if allowed := allowed_to_team(agent):
        raise UsageError(
            f"This agent may use {', '.join(allowed)}, so say who wrote the lines of --each: "
            "--trust untrusted if they hold strangers' text, or --trust operator if it is all your own."
        )


def _carry_on(arguments: argparse.Namespace) -> int:
    others = ("prompt", "each", "name", "key", "max_usd_each", "concurrency", "image", "trust", "rerun_changed")
    if (
        arguments.max_usd is None
        or any(getattr(arguments, each) for each in (*others, "allowance", "tags", "document", "files"))
        or (arguments.sample, arguments.priority, arguments.not_before) != (None, None, None)
        or (arguments.sheet, arguments.header_row, arguments.last_row) != (None, None, None)
        or recipe_from(arguments) != Recipe()
    ):
        raise UsageError("--from JOB keeps that job's items and settings. Give a new --max-usd, and nothing else.")

    async def carry_on(orch: Orchestrator) -> int:
        job_id = await find_job(orch, arguments.history)
        return _report(await orch.jobs.carry_on(job_id, max_usd=arguments.max_usd), arguments.output_format)

    return run_with_orchestrator(carry_on)


async def _unless_submitted_elsewhere(orch: Orchestrator, items: Iterator[KeyedPrompt]) -> Iterator[KeyedPrompt]:
    """A file that was moved or renamed must not quietly get a second ceiling, and be paid for again."""
    record = orch.engine.record
    first = list(islice(items, _ITEMS_COMPARED))
    stored = ((key, stored_prompt(prompt)) for key, prompt in first)
    if other := await record.read(partial(intake.job_with_any, items=stored)):
        raise UsageError(
            f"Job {other.id} has some of these items already. To add to it, under its ceiling, give "
            f"--name {other.key!r}. For a separate job, give another --name."
        )
    return chain(first, items)


def _report(submission: Submission, output_format: str, *, is_sample: bool = False) -> int:
    if output_format != "text":
        say_json(submission)
        return 0
    fates = ", ".join(f"{count:,} {words}" for fate, words in _FATES.items() if (count := getattr(submission, fate)))
    note(f"{'New job' if submission.created else 'Found the job'}: {fates or 'nothing added'}.")
    for notice in submission.notices:
        note(notice)
    if is_sample:
        note(
            "Run it with: orchestrator worker --exit-when-idle. "
            f"See its cost and the estimate with: orchestrator jobs watch {submission.job_id}"
        )
    elif submission.added or submission.retried or submission.replaced or submission.pending:
        note(f"Run it with: orchestrator worker. Follow it with: orchestrator jobs watch {submission.job_id}")
    say(submission.job_id)
    return 0
