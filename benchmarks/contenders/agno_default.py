"""Agno on the openai SDK's default HTTP client."""

from functools import partial

from openai import AsyncOpenAI

from benchmarks.contenders import agno

ready = partial(agno.ready, make_client=lambda url: AsyncOpenAI(base_url=url))
