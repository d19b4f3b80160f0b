"""The two policies that need no evidence: the static order of engines, and the engines' cost models."""

from __future__ import annotations

from collections.abc import Iterable

from forklab import env
from forklab.engines.policy import Policy, Suggestion
from forklab.engines.ranking import modelled
from forklab.engines.schedules import Schedules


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
