"""How much longer a fan-out takes under a ceiling than with none."""

import math
import random
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.tables import markdown
from benchmarks.waiting.work import count_finished, make_agent, reply
from orchestrator.testing import offline

CHILDREN, TOKENS, FITTING_CAP = 64, 500, 600
MULTIPLES = (1.1, 2, 5, 20)
WORK = {
    "One turn, equal replies, default cap": {},
    "One turn, varied replies, default cap": {"is_varied": True},
    f"One turn, equal replies, cap {FITTING_CAP}": {"cap": FITTING_CAP},
    "Five turns, equal replies, default cap": {"turns": 5},
    "Five turns, varied replies, default cap": {"turns": 5, "is_varied": True},
    f"Five turns, equal replies, cap {FITTING_CAP}": {"turns": 5, "cap": FITTING_CAP},
    "The same, as own tasks": {"turns": 5, "cap": FITTING_CAP, "as_own_tasks": True},
}


def measure(launcher, reply_seconds, servers):
    """On SQLite alone, since the time goes to the replies. For the same reason, several ceilings are timed at once."""
    timed = partial(launcher.measure, "waiting.slowdown:run_children", reply_seconds=reply_seconds)
    free = {name: timed(**work) for name, work in WORK.items()}
    with ThreadPoolExecutor(4) as pool:
        tight = {
            name: [pool.submit(timed, **work, max_usd=f"{free[name]['usd'] * each:.6f}") for each in MULTIPLES]
            for name, work in WORK.items()
        }

    def ratio(reading, seconds):
        unfinished = CHILDREN - reading["finished"]
        return f"{reading['seconds'] / seconds:.1f}" + (f" ({unfinished} unfinished)" if unfinished else "")

    body = [
        [name, f"${base['usd']:.2f}", f"{base['seconds']:.1f} s"]
        + [ratio(each.result(), base["seconds"]) for each in tight[name]]
        for name, base in free.items()
    ]
    headings = ["Times as long as with no ceiling", "Cost", "No ceiling", *(f"{each} x cost" for each in MULTIPLES)]
    return markdown(headings, body), []


async def run_children(reply_seconds, turns=1, is_varied=False, cap=None, as_own_tasks=False, max_usd=None):
    def script(request):
        tokens = _varied_tokens(f"{request.first_prompt}, turn {request.turn}") if is_varied else TOKENS
        return reply(request, turns, output_tokens=tokens, delay_seconds=reply_seconds * tokens / TOKENS)

    async with offline(script) as orch:
        await (await orch.start(make_agent(), max_usd=100)).run("Warm up.")
        warm_up_usd = orch.provider.invoice_usd
        session = await orch.start(make_agent(cap=cap), max_usd=max_usd)
        started = time.monotonic()
        finished = await count_finished(session, [f"Item {number}" for number in range(CHILDREN)], as_own_tasks)
        return {
            "seconds": time.monotonic() - started,
            "finished": finished,
            "usd": float(orch.provider.invoice_usd - warm_up_usd),
        }


def _varied_tokens(seed):
    """Log-normal, with a mean of about `TOKENS`."""
    return min(4000, max(20, round(random.Random(seed).lognormvariate(math.log(TOKENS) - 0.5, 1))))
