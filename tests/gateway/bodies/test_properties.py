"""Valid bodies with a value swapped, a key repeated or their spelling changed, from a seed."""

import json
import random

import pytest

from fuzz.bodies import check_bodies, seeds
from tests.gateway.bodies.asking import MESSAGES, refusal

ODD = [None, True, False, 0, -1, 1.5, 3e3, 10**30, "", "7", "auto", "\ud83d", "é:", [], {}, [[]], [{}], {"type": []}]


class Pairs(list):
    """An object that may repeat a key."""


def containers(value):
    if isinstance(value, list):
        yield value
        for item in value:
            yield from containers(item[1] if isinstance(value, Pairs) else item)


def written(value, chance):
    gap = chance.choice(["", "", " ", "\r\n\t"])
    if isinstance(value, Pairs):
        members = (f"{written(key, chance)}{gap}:{written(item, chance)}" for key, item in value)
        return f"{{{gap}{','.join(members)}}}{gap}"
    if isinstance(value, list):
        return f"[{gap}{','.join(written(item, chance) for item in value)}]"
    if isinstance(value, str) and (chance.random() < 0.05 or "\ud83d" in value):
        return '"' + "".join(f"\\u{ord(character):04x}" for character in value) + '"'
    return gap + json.dumps(value, ensure_ascii=False)


@pytest.mark.parametrize("seed", range(5))
def test_a_body_is_refused_or_is_sent_with_its_cap_and_nothing_else_changed(seed):
    chance = random.Random(seed)
    for _ in range(300):
        document = json.loads(chance.choice(list(seeds())), object_pairs_hook=Pairs)
        for holder in chance.sample([each for each in containers(document) if each], chance.randint(0, 2)):
            at, odd = chance.randrange(len(holder)), chance.choice(ODD)
            holder[at] = (holder[at][0], odd) if isinstance(holder, Pairs) else odd
        check_bodies(written(document, chance).encode())
        holder = chance.choice([each for each in containers(document) if each and isinstance(each, Pairs)])
        holder.insert(chance.randint(0, len(holder)), (chance.choice(holder)[0], chance.choice(ODD)))
        assert "twice" in refusal(MESSAGES, written(document, chance).encode(), "bad_body")
