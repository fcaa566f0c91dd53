"""What each main command costs from start to exit, beside an interpreter that starts and does nothing."""

import json
from unittest import mock

from benchmarks import launch
from benchmarks.interfaces import Reading
from benchmarks.interfaces._command import command_ms, python_ms
from orchestrator.testing import SimulatedProvider

MODEL = "anthropic:claude-sonnet-4-5"
RUN = f"run Hello. --model {MODEL} --max-usd 1"
# Each with text that it must print. ID stands for the id of a session that has run.
COMMANDS = {
    "--help": "usage:",
    f"rates sign {MODEL} --yes": "",
    "rates list": MODEL,
    RUN: "Done.",
    f"{RUN} -C .": "Done.",
    "fork ID One Two": "Done.",
    "exec --max-usd 1 -- echo Hello.": "Hello.",
    "sessions": "s_",
    "show ID": "Done.",
    "report ID": "verified",
    "spend": MODEL,
    "allowances set acme --max-usd 5": "acme",
    "allowances list": "acme",
    "demo": "ceiling",
}


def readings(launcher):
    with (
        launch.scratch_folder() as home,
        SimulatedProvider("Done.") as provider,
        mock.patch.dict(launch.VARIABLES, provider.environment()),
    ):
        bare_ms = min(python_ms(launcher, home, "-c", "")[0] for _ in range(3))
        command_ms(launcher, home, "rates", "sign", MODEL, "--yes")
        session = json.loads(command_ms(launcher, home, *RUN.split(), "--output-format", "json")[1])["session_id"]
        for line, expected in COMMANDS.items():
            cost_ms, printed = command_ms(launcher, home, *line.replace("ID", session).split())
            assert expected in printed, printed
            yield Reading(f"`orchestrator {line.replace(MODEL, 'MODEL')}`", "ms", cost_ms, bare_ms)
