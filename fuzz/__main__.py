"""Runs targets under atheris: python -m fuzz NAME [--seconds N] [--out DIR]. Each distinct fault is saved."""

import argparse
import os
import random
import re
import sys
import tempfile
import traceback
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["actors", "orchestrator"]):
    from fuzz.targets import TARGETS

_TOKEN = re.compile(rb'"(?:[^"\\]|\\.)*"|-?\d[\d.]*|true|false|null|\{[^{}]*\}|\[[^\[\]]*\]')
_ODD_VALUES = (
    *b'null true false 0 -1 1.0 0.5 1e999 1e-999 NaN -Infinity [] {} [[]] [{}] [null] {"":0} "" "\\u0000"'.split(),
    *(
        b'"\\ud83d"',
        b'"\\ude00"',
        b'"\xff"',
        b"9" * 20,
        b"9" * 5_000,
        b"[" * 250 + b"]" * 250,
        b"[" * 300 + b"]" * 300,
        b"[" * 2_000,
    ),
)


def mutate(data, max_size, seed):
    """Byte changes seldom leave JSON valid, so most mutations swap one value for an odd one or for a neighbour."""
    chance = random.Random(seed)
    start = chance.randrange(len(data) + 1)
    if chance.random() < 0.4 or not (token := _TOKEN.search(data, start)):
        return atheris.Mutate(data, max_size)
    value = chance.choice(_ODD_VALUES if chance.random() < 0.6 else _TOKEN.findall(data) or _ODD_VALUES)
    return (data[: token.start()] + value + data[token.end() :])[:max_size]


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz")
    parser.add_argument("name", choices=TARGETS)
    parser.add_argument("--seconds", type=int, default=120)
    parser.add_argument("--out", type=Path, default=Path(tempfile.gettempdir(), "orchestrator-fuzz"))
    args = parser.parse_args()
    check, seeds = TARGETS[args.name]
    corpus = args.out / args.name
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
    seen = set()

    def run(data):
        try:
            check(data)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            fault = f"{args.name}-{type(error).__name__}-{Path(frame.filename).stem}-{frame.lineno}"
            if fault not in seen:
                seen.add(fault)
                (args.out / fault).write_bytes(data)
                print(f"FAULT {args.out / fault}: {str(error)[:300]!r}", flush=True)

    limits = [f"-max_total_time={args.seconds}", "-max_len=12000", "-timeout=10", "-rss_limit_mb=1024", "-seed=1"]
    atheris.Setup(
        [sys.argv[0], str(corpus), f"-artifact_prefix={args.out}{os.sep}", *limits], run, custom_mutator=mutate
    )
    atheris.Fuzz()


main()
