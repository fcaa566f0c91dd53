"""What a client is told of a run that stopped. A result's own message speaks to the operator, of commands and files."""

import re
from collections.abc import Mapping
from typing import Any

from actors.budget.top_ups import MAX_TOP_UPS, TopUpRefused
from actors.money import format_usd, parse_usd
from orchestrator.ids import ALLOWANCE_PREFIX
from orchestrator.jobs.job import Job
from orchestrator.result import Result
from orchestrator.running.leaving_out import GO_WITHOUT
from orchestrator.running.stops import TRY_AGAIN
from orchestrator.server.policy import Offer
from orchestrator.server.refusals import Refusal

RUN_AGAIN = "To go on, run the session again with no prompt."
# The one part of a result's own message that a client is shown too.
_SHORTFALL = re.compile(r": ([a-z ]+ needed [a-z\d$., ]+ was left)\.")
_ASK_FOR_MORE = "Ask the server's operator for more, or wait until it renews."
_ANEW = "Put the prompts that are left in a new job."


def start_anew(session_id: str) -> str:
    return f'To go on, POST /sessions with {{"history": "{session_id}"}}, and run that session with no prompt.'


def advice(result: Result[Any], *, in_job: bool) -> str | None:
    """What a client can do next about a result. The advice differs for a job's item, which it can't run as a
    session."""
    reason, by_allowance = result.reason, (result.stopped_by or "").startswith(ALLOWANCE_PREFIX)
    again, anew = RUN_AGAIN, start_anew(result.session_id)
    if in_job:
        again, anew = "To try again, POST /jobs/{id}/retry.", "To try again, put its prompt in a new job."
    amounts = f": {found[1]}" if (found := _SHORTFALL.search(result.message or "")) else ""
    match result.outcome:
        case "completed":
            return None
        case "budget_exhausted" if by_allowance:
            return f"Your allowance is used up{amounts}. {_ASK_FOR_MORE}"
        case "budget_exhausted" if reason == "max_usd":
            return f"This session has reached its ceiling{amounts}. {anew}"
        case "budget_exhausted":
            return f"The run reached {reason}. {again}"
        case "cost_unknown" if reason == "billing_evidence_missing" and not by_allowance:
            return f"A request ended without usage, so this session's ceiling is closed. {anew}"
        case "cost_unknown":
            return "The cost can't be established, so nothing more is sent. Tell the server's operator."
        case "awaiting_approval":
            step = "the job goes on" if in_job else "run the session again with no prompt"
            return f"{reason} needs approval. Once that is decided, {step}."
        case "suspended":
            step = "the job goes on" if in_job else "run the session again with no prompt"
            return f"{reason} waits for a delivery or a time, as `waits` says. Once that has come, {step}."
        case "cancelled":
            return f"The run was cancelled. {again}"
        case "failed" if TRY_AGAIN in (result.message or ""):
            return f"The run failed ({reason}). The operator's log has the details. {again}"
        case "failed" if GO_WITHOUT in (result.message or ""):
            step = "Check them, and submit it again." if in_job else GO_WITHOUT
            return f"The run failed ({reason}): the model may be unable to take the prompt's files. {step}"
        case "failed" if in_job:
            return f"The run failed ({reason}). The operator's log has the details. {again}"
        case "failed":
            return f"The run failed ({reason}). The operator's log has the details."


def job_advice(job: Job, offers: Mapping[str, Offer]) -> str | None:
    """The next step for a job that has stopped. A top-up is named only if the agent's cap leaves room for one."""
    path, offer = f"/jobs/{job.job_id}", offers.get(job.agent)
    retry = f"To try again, POST {path}/retry." if offer else _ANEW
    match job.state:
        case "queued" | "running" | "completed":
            return None
        case "budget_exhausted" if (job.stopped_by or "").startswith(ALLOWANCE_PREFIX):
            return f"Your allowance is used up. {_ASK_FOR_MORE}"
        case "budget_exhausted" if job.reason == "max_usd":
            cap = offer.job_max_microusd if offer else None
            step = f"To go on, POST {path}/top-ups with a max_usd"
            if not offer or job.top_ups >= MAX_TOP_UPS or (cap is not None and cap <= parse_usd(job.max_usd or 0)):
                return f"The job has reached its ceiling, and can't be topped up. {_ANEW}"
            if cap is not None:
                step += f" of at most {format_usd(cap - parse_usd(job.upper_bound_usd or job.known_usd))}"
            return f"The job has reached its ceiling. {step}."
        case "budget_exhausted":
            return f"Some items reached limits of their own. GET {path}/items says how each can go on."
        case "awaiting_approval":
            return "Some items need approval: GET /approvals. Once that is decided, the job goes on."
        case "suspended":
            return "Some items wait for a delivery or a time. Once that has come, the job goes on."
        case "failed" if job.reason == "items_failed":
            return f"Some items failed. GET {path}/items says why. {retry}"
        case "cancelled" if job.reason == "cancelled":
            return f"The job was cancelled. {retry}" if "cancelled" in job.counts else "The job was cancelled."
        case "cost_unknown":
            return "The cost can't be established, so nothing more is sent. Tell the server's operator."
        case _:
            return "Only the server's operator can make this job go on."


def top_up_refusal(refused: TopUpRefused, cap_microusd: int | None) -> Refusal:
    usd = format_usd(refused.microusd)
    match refused.reason:
        case "over_cap":
            no_room = "That leaves no more than it has. Once it has stopped, its `message` gives the next step."
            step = f"max_usd can be at most {usd}." if refused.microusd else no_room
            cap = format_usd(cap_microusd or 0)
            return Refusal(403, "ceiling_too_high", f"A job may cost {cap} with all its top-ups. {step}")
        case "has_more_left":
            message = f"The job still has {usd} left, and a top-up replaces that. Ask for more than {usd}."
            return Refusal(409, "ceiling_too_low", message)
        case "closed":
            message = "The job's cost can't be established, so it can't be topped up. Tell the server's operator."
            return Refusal(409, "cost_unknown", message)
        case "no_ceiling":
            return Refusal(409, "no_ceiling", f"Only your allowance limits this job. {_ASK_FOR_MORE}")
        case "key_in_use":
            return Refusal(409, "key_in_use", f"You have used that key for a top-up of {usd}. Use another key.")
        case "too_many":
            return Refusal(409, "too_many_top_ups", f"A job takes at most {MAX_TOP_UPS:,} top-ups. {_ANEW}")
