"""A kernel's leaves in the order of its engine's cost model: searched for once, then remembered."""

from __future__ import annotations

import itertools
import json
import random
import zlib
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache

from forklab import backends
from forklab.cache import on_disk, revision
from forklab.engines.schedules import Branch, Leaf, Schedules

RANKED_WHOLE = 200  # a tree with no more leaves than this is ranked whole; a larger one is searched
GLANCES = 2  # at each form, to find the promising ones
FORMS_SEARCHED = 12
CLIMBS = 3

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
    """An option is judged by its first leaf, since engines offer their likeliest values first."""
    costs: dict[tuple[object, ...], tuple[float, Leaf]] = {}

    def rank(leaves: Iterable[Leaf]) -> Ranking:
        ranked = []
        for leaf in leaves:
            identity = tuple(leaf.values())
            if identity not in costs:
                costs[identity] = (float(alike.estimate(leaf) or 0), leaf)
            ranked.append(costs[identity])
        return sorted(ranked, key=lambda each: each[0])

    head = list(itertools.islice(alike.leaves(), RANKED_WHOLE + 1))
    if len(head) <= RANKED_WHOLE:
        return rank(head)
    draw = random.Random(0)

    def best_below(form: Branch, tries: int | None = None) -> tuple[float, Leaf]:
        options = (each for each in draw.sample(form.options, len(form.options)) if not each.reason)
        return rank(next(each.leaves()) for each in itertools.islice(options, tries))[0]

    promising = sorted(_forms(alike.root), key=lambda form: best_below(form, GLANCES)[0])[:FORMS_SEARCHED]
    for cost, leaf in rank(best_below(form)[1] for form in promising)[:CLIMBS]:
        while (better := rank(alike.neighbours(leaf))) and better[0][0] < cost:
            cost, leaf = better[0]
    return sorted(costs.values(), key=lambda each: each[0])


def _forms(root: Branch) -> list[Branch]:
    """The deepest level of the tree that is still narrow. For a product, the tile's size is its next fork."""
    level = [root]
    while sum(len(each.options) for each in level) <= RANKED_WHOLE:
        level = [option for each in level for option in each.options if not option.reason]
    return level
