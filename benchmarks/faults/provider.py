"""A provider that fails some requests, and its own account of what it did with each."""

import random
import re
import threading
from collections import defaultdict
from dataclasses import dataclass
from decimal import Decimal

from orchestrator import Agent, ModelSettings
from orchestrator.testing import Cut, Quirks, ReceivedRequest, Reject, Say, ServerError, Stall

MODELS = [f"{provider}:simulated" for provider in ("anthropic", "openai", "openai-chat", "gemini")]
IDLE_SECONDS = 1
QUIRKS = Quirks(idle_seconds=IDLE_SECONDS)
REPLY_TOKENS = (50, 350)
REPLY_SECONDS = 0.05
KILL, SILENCE = "worker killed", "silence"


def _broken(kind, after):
    """The model runs on to its cap, so a loss that is billed costs nearly all of its bound."""
    return lambda request: kind("The answer", after=after, output_tokens=request.max_output_tokens)


def _overloaded(request):
    if request.protocol == "anthropic":
        return Reject(529, "Overloaded", in_stream=True)
    return Reject(503, "The server is overloaded.", code="server_is_overloaded", in_stream=True)


FAULTS = {
    "overloaded, in the stream": _overloaded,
    "rate limit, in the stream": lambda request: Reject(429, "Slow down.", code="rate_limit_exceeded", in_stream=True),
    "500 before any output": _broken(ServerError, "nothing"),
    "500 after some output": _broken(ServerError, "output"),
    "cut stream": _broken(Cut, "output"),
    "connection dropped with no answer": _broken(Cut, "nothing"),
    SILENCE: _broken(Stall, "output"),
}


def make_agent(model, silence_seconds):
    return Agent(model, settings=ModelSettings(silence_seconds=silence_seconds))


def prompt_of(tenant, number):
    return f"Tenant {tenant}, message {number}."


def answer_to(prompt):
    return f"Read: {prompt}"


@dataclass(frozen=True)
class Attempt:
    """One request, as the provider saw it."""

    request: ReceivedRequest
    tenant: int
    worker: str | None
    fault: str | None

    @property
    def usd(self):
        return Decimal(self.request.microusd).scaleb(-6)

    @property
    def is_real_loss(self):
        """It was billed, and its usage was never sent."""
        return self.fault is not None and self.request.microusd > 0


class FaultyScript:
    """The provider's script. A request's fate depends on the seed, its message and its attempt, not on timing.

    Workers are told apart by their keys. With no `silence_seconds`, no reply goes silent.
    """

    def __init__(self, seed, fault_share, silence_seconds):
        self.attempts = []
        self.by_prompt = defaultdict(list)
        self.victim = None  # Replies to this worker stop halfway, until `killed` is set.
        self.has_caught_victim, self.killed = threading.Event(), threading.Event()
        self._seed, self._fault_share = seed, fault_share
        self._faults = [name for name in FAULTS if silence_seconds or name != SILENCE]

    def __call__(self, request):
        *_, found = re.finditer(r"Tenant (\d+), message \d+\.", request.prompt)
        prompt, worker = found[0], re.search(r"key-of-(worker-\w+)", " ".join(request.headers.values()))
        worker = worker and worker[1]
        chance = random.Random(f"{self._seed} {prompt} {len(self.by_prompt[prompt])}")
        if worker and worker == self.victim:
            fault, step = KILL, Cut("The answer", output_tokens=request.max_output_tokens, gate=self.killed)
            self.has_caught_victim.set()
        elif chance.random() < self._fault_share:
            fault = chance.choice(self._faults)
            step = FAULTS[fault](request)
        else:
            tokens = chance.randint(*REPLY_TOKENS)
            fault, step = None, Say(answer_to(prompt), output_tokens=tokens, delay_seconds=REPLY_SECONDS)
        attempt = Attempt(request, int(found[1]), worker, fault)
        self.attempts.append(attempt)
        self.by_prompt[prompt].append(attempt)
        return step

    def of_tenant(self, tenant):
        return [attempt for attempt in self.attempts if attempt.tenant == tenant]


def invoice_usd(attempts):
    return sum((attempt.usd for attempt in attempts), Decimal(0))
