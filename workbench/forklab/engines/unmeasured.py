"""The two policies that need no evidence: the static order of engines, and the engines' cost models."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache

from forklab import env
from forklab.engines.policy import Policy, Suggestion
from forklab.engines.schedules import Leaf, Schedules

RANKED_WHOLE = 200  # a tree with no more leaves than this is ranked whole; a larger one is searched
SAMPLES = 100
CLIMBS = 3


class StaticOrdering(Policy):
    """Picks the engine: by `FORKLAB_HEUR_FALLBACK_ENGINE_ORDER` if it is set, else by `caps` score."""

    name = "SelectionHeuristic::StaticOrdering"

    def rank(self, schedules: Schedules) -> Iterable[Suggestion] | str:
        if "ENGINE" in schedules.pins:
            return ""
        scores = {engine.name: score for engine, score in schedules.engines}
        if order := env.fallback_engine_order():
            why = "listed in FORKLAB_HEUR_FALLBACK_ENGINE_ORDER"
            listed = [Suggestion({"ENGINE": name}, why) for name in order if name in scores]
            return listed or f"no engine {why} takes this kernel"
        return [Suggestion({"ENGINE": name}, f"caps score {score:g}") for name, score in scores.items()]


class CostModel(Policy):
    """Ranks complete leaves by their engine's `estimate`. It never compares structural options."""

    name = "SelectionHeuristic::CostModel"

    def rank(self, schedules: Schedules) -> Iterable[Suggestion] | str:
        ranked = modelled(schedules)
        why = f"us modelled, among {len(ranked)} leaves ranked"
        suggestions = (Suggestion(leaf, f"{microseconds:.3g} {why}") for microseconds, leaf in ranked)
        return suggestions if ranked else "the engine has no cost model"


def modelled(schedules: Schedules) -> list[tuple[float, Leaf]]:
    """Leaves with the structure of the first one offered, and their modelled microseconds, best first."""
    return _modelled(replace(schedules, names=()))


@lru_cache(maxsize=256)
def _modelled(schedules: Schedules) -> list[tuple[float, Leaf]]:
    first = next(schedules.leaves(), None)
    if first is None or schedules.estimate(first) is None:
        return []
    costs: dict[tuple[object, ...], tuple[float, Leaf]] = {}

    def rank(leaves: Iterable[Leaf]) -> list[tuple[float, Leaf]]:
        ranked = []
        for leaf in leaves:
            identity = tuple(leaf.values())
            if identity not in costs:
                costs[identity] = (schedules.estimate(leaf) or 0.0, leaf)
            ranked.append(costs[identity])
        return sorted(ranked, key=lambda each: each[0])

    alike = schedules.shaped_like(first)
    head = list(itertools.islice(alike.leaves(), RANKED_WHOLE + 1))
    if len(head) <= RANKED_WHOLE:
        return rank(head)
    draw = random.Random(0)
    for cost, leaf in rank([first, *(alike.random_leaf(draw) for _ in range(SAMPLES))])[:CLIMBS]:
        while (better := rank(alike.neighbours(leaf))) and better[0][0] < cost:
            cost, leaf = better[0]
    return sorted(costs.values(), key=lambda each: each[0])
