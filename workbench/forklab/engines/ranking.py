"""A kernel's leaves in the order of its engine's cost model: searched for once, then remembered."""

from __future__ import annotations

import itertools
import json
import math
import random
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from operator import itemgetter

from forklab import backends
from forklab.cache import on_disk, revision
from forklab.engines.schedules import Branch, Leaf, Schedules

RANKED_WHOLE = 300  # a tree that is nowhere wider than this is ranked whole; a larger one is searched
HEATS = ((1, 32), (1, 16), (2, 8), (4, 4), (8, 0))  # more glances at each form, and how many forms go on
CLIMBS = 6

Ranking = list[tuple[float, Leaf]]


def modelled(schedules: Schedules) -> Ranking:
    """Leaves with the structure of the first one offered, and their modelled microseconds, best first."""
    return _remembered(replace(schedules, names=()))


@lru_cache(maxsize=256)
def _remembered(schedules: Schedules) -> Ranking:
    first = next(schedules.leaves(), None)
    if first is None or schedules.estimate(first) is None:
        return []
    alike, engine = schedules.shaped_like(first), schedules.catalog.engines[str(first["ENGINE"])]
    if engine in schedules.catalog.local:  # a notebook's cell may have changed it
        return _search(alike)
    question = [alike.region.key, backends.identity(alike.target), alike.fuse, alike.bound, alike.structure]
    stored = on_disk(
        "rankings",
        [question, revision(type(engine))],
        lambda: zlib.compress(json.dumps(_search(alike)).encode()),
    )
    return [(microseconds, leaf) for microseconds, leaf in json.loads(zlib.decompress(stored))]


def _search(alike: Schedules) -> Ranking:
    """Races the tree's forms against each other on a few leaves each, then climbs from the best leaves."""
    costs: dict[tuple[object, ...], tuple[float, Leaf]] = {}

    def least_cost(leaves: Iterable[Leaf]) -> float:
        least = math.inf
        for leaf in leaves:
            identity = tuple(leaf.values())
            if identity not in costs:
                costs[identity] = (float(alike.estimate(leaf) or 0), leaf)
            least = min(least, costs[identity][0])
        return least

    def ranking() -> Ranking:
        return sorted(costs.values(), key=lambda each: each[0])

    forms, draw = _forms(alike.root), random.Random(0)
    if not forms[0].options:
        least_cost(each.leaf for each in forms)
        return ranking()
    form_of = itemgetter(*forms[0].chosen)
    untried = {form: _glances(form, draw) for form in forms}
    best = dict.fromkeys(forms, math.inf)
    for glances, kept in HEATS:
        for form in forms:
            best[form] = min(best[form], least_cost(itertools.islice(untried[form], glances)))
        forms = sorted(forms, key=best.__getitem__)[:kept]
    climbed: dict[object, float] = {}  # for each form, the cost of the last leaf that was climbed from
    for _ in range(CLIMBS):
        unclimbed = (each for each in ranking() if each[0] < climbed.get(form_of(each[1]), math.inf))
        for cost, leaf in itertools.islice(unclimbed, 1):
            climbed[form_of(leaf)] = cost
            least_cost(alike.neighbours(leaf))
    return ranking()


def _forms(root: Branch) -> list[Branch]:
    """The deepest level of the tree that is still narrow. For a product, the tile's size is its next fork."""
    level = root.options
    while 0 < sum(len(each.options) for each in level) <= RANKED_WHOLE:
        level = [option for each in level for option in each.options if not option.broken_rule]
    return [each for each in level if each.options] or level


def _glances(form: Branch, draw: random.Random) -> Iterator[Leaf]:
    """Its options in random order, each by its first leaf, since engines offer likely values first."""
    for option in draw.sample(form.options, len(form.options)):
        yield from itertools.islice(option.leaves(), 1)
