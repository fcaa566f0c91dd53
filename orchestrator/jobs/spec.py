"""How a job's items are to be run. It names code, endpoints and a ceiling, so it is stored sealed."""

from dataclasses import dataclass, replace
from functools import partial

import orjson

from actors.codec import Decoder
from actors.errors import UnverifiedRecord
from actors.messages import Document, File, Image, Tier
from actors.ports import Trust
from orchestrator.recipes.recipe import Recipe
from orchestrator.record.jobs import rows
from orchestrator.running.adapters import Adapters


@dataclass(frozen=True, slots=True)
class Reading:
    """How the command made items of a file's lines. Its next submission does the same, unless it is told otherwise."""

    template: str | None = None
    key_field: str | None = None
    files_field: str | None = None
    sheet: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Spec:
    """A worker runs its own agent called `agent_name` or, with no name, builds `recipe`.

    `forked` items begin with the history of the job's session. `images` and `documents` go with every prompt.
    """

    session_id: str
    owner: str | None
    agent_name: str | None
    recipe: Recipe
    each_microusd: int | None
    trust: Tier
    forked: bool
    images: tuple[Image, ...]
    documents: tuple[Document, ...] = ()
    reading: Reading = Reading()

    @property
    def files(self) -> tuple[File, ...]:
        return (*self.documents, *self.images)

    def runs_like(self, other: "Spec") -> bool:
        """Whether two specs run alike, ignoring how items were read and what building the agent notes in its recipe."""
        recipe = replace(self.recipe, reach=other.recipe.reach, checks=other.recipe.checks)
        if not (recipe.agent or recipe.wrap_up or other.recipe.wrap_up):  # For a model, left out and off are the same.
            recipe = replace(recipe, wrap_up=other.recipe.wrap_up)
        return replace(self, recipe=recipe, reading=other.reading) == other


_decode: Decoder[Spec] = Decoder(Spec, "the job's settings")


def seal_spec(job_id: str, spec: Spec, trust: Trust) -> tuple[str, bytes]:
    body = orjson.dumps(spec)
    return trust.seal(b"job" + job_id.encode() + body), body


async def read_spec(adapters: Adapters, job_id: str) -> Spec:
    seal, body = await adapters.record.read(partial(rows.spec_body, job_id=job_id))
    if not adapters.trust.verify(b"job" + job_id.encode() + body, seal):
        raise UnverifiedRecord(
            f"The settings of job {job_id} don't match their seal. "
            "Check that the HMAC key is the one that submitted it, or submit it again."
        )
    return _decode(body)
