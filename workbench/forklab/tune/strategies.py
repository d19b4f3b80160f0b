"""Which leaf of one kernel to try next."""

from __future__ import annotations

import itertools
import math
import random
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cache

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from forklab.engines.schedules import Leaf, Schedules

Identity = frozenset[tuple[str, object]]


def identity(leaf: Leaf) -> Identity:
    return frozenset(leaf.items())


_thread_pools = cache(ThreadpoolController)


class Strategy(ABC):
    def __init__(self, schedules: Schedules, seed: int) -> None:
        self.schedules, self.draw = schedules, random.Random(seed)
        self.asked: set[Identity] = set()
        self._in_order = schedules.leaves()

    @abstractmethod
    def propose(self) -> Iterable[Leaf]:
        """Leaves in order of preference. Only the first that has not been asked for is taken."""

    def ask(self) -> Leaf | None:
        """A leaf not given before, or None when the tree is used up."""
        for leaf in itertools.chain(self.propose(), self._in_order):
            if identity(leaf) not in self.asked:
                self.asked.add(identity(leaf))
                return leaf
        return None

    def tell(self, leaf: Leaf, microseconds: float) -> None:
        """A leaf's time, which is infinite if it failed."""
        self.asked.add(identity(leaf))


class Exhaustive(Strategy):
    """Every leaf, in the tree's order."""

    def propose(self) -> Iterable[Leaf]:
        return ()


class Random(Strategy):
    def propose(self) -> Iterable[Leaf]:
        return (self.schedules.random_leaf(self.draw) for _ in range(50))


class Guided(Strategy):
    """Starts from the cost model, and learns from the measurements where the model is wrong.

    Knobs are coupled across the tree's levels, so whole leaves are ranked. A Gaussian process predicts each
    one's log time, and the next to be tried are those that might be fastest, given how unsure it is.
    """

    BATCH = 6
    BOLDNESS = 1.5  # standard deviations of benefit of the doubt
    MOST_LEARNED_FROM = 250
    MOST_CONSIDERED = 2500
    SLOWEST = math.log(2.5)  # how much worse than the best a leaf is stops mattering here

    def __init__(self, schedules: Schedules, seed: int) -> None:
        super().__init__(schedules, seed)
        self._leaves: list[Leaf] = []
        self._positions: dict[Identity, int] = {}
        self._modelled: list[float] = []  # log microseconds
        self._traits: list[list[int]] = []
        self._trait_numbers: dict[tuple[str, str], int] = {}
        self._times: dict[int, float] = {}  # log microseconds, by position
        self._expanded: set[int] = set()
        self._batch: list[Leaf] = []

    def tell(self, leaf: Leaf, microseconds: float) -> None:
        super().tell(leaf, microseconds)
        self._times[self._consider(leaf)] = math.log(microseconds)

    def propose(self) -> Iterable[Leaf]:
        if not self._leaves or not self.asked:
            ranked = self.schedules.ranked()
            self._batch = ranked[:2]
            for leaf in ranked[: self.MOST_CONSIDERED // 8]:
                self._consider(leaf)
        if not self._batch:
            self._widen()
            with _thread_pools().limit(limits=1):  # BLAS's threads would spin on the builders' cores
                self._batch = self._most_promising()
        while self._batch:
            yield self._batch.pop(0)

    def _consider(self, leaf: Leaf) -> int:
        key = identity(leaf)
        if key not in self._positions:
            self._positions[key] = len(self._leaves)
            self._leaves.append(leaf)
            self._modelled.append(math.log(self.schedules.estimate(leaf) or 1.0))
            # A value's parts are traits too, so that `f2x8/k4` is more like `f2x8/k2` than like `f4x4/k2`.
            parts = [(knob, part) for knob, value in leaf.items() for part in _parts(str(value))]
            numbers = self._trait_numbers
            self._traits.append([numbers.setdefault(each, len(numbers)) for each in parts])
        return self._positions[key]

    def _widen(self) -> None:
        """Consider some random leaves, and the neighbours of the best ones."""
        for _ in range(12):
            self._consider(self.schedules.random_leaf(self.draw))
        best = sorted(self._times, key=self._times.__getitem__)[: 3 + len(self._times) // 20]
        for position in [each for each in best if each not in self._expanded][:2]:
            self._expand(position)

    def _expand(self, position: int) -> None:
        self._expanded.add(position)
        for leaf in self.schedules.neighbours(self._leaves[position]):
            self._consider(leaf)

    def _most_promising(self) -> list[Leaf]:
        unasked = [at for key, at in self._positions.items() if key not in self.asked]
        if len(unasked) > self.MOST_CONSIDERED:  # the newest are the neighbours of the best
            half = self.MOST_CONSIDERED // 2
            unasked = self.draw.sample(unasked[:-half], half) + unasked[-half:]
        if not unasked:
            return []
        mean, variance = self._predict(unasked)
        candidates = self._features(unasked)
        pending = [at for key, at in self._positions.items() if key in self.asked and at not in self._times]
        # What is about to be measured will teach about its like, so those are less worth a try meanwhile.
        variance *= (1 - _likeness(candidates, self._features(pending)) ** 2).prod(axis=1)
        chosen = []
        for _ in range(min(self.BATCH, len(unasked))):
            at = int(np.argmin(mean - self.BOLDNESS * np.sqrt(variance)))
            chosen.append(unasked[at])
            mean[at] = np.inf
            variance *= 1 - _likeness(candidates, candidates[[at]])[:, 0] ** 2
        if chosen[0] not in self._expanded:
            self._expand(chosen[0])  # climbs the predictions, a step ahead of the measurements
        return [self._leaves[at] for at in chosen]

    def _predict(self, positions: list[int]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The mean and the variance of each one's log time."""
        known = sorted(self._times, key=self._times.__getitem__)
        if len(known) > self.MOST_LEARNED_FROM:
            half = self.MOST_LEARNED_FROM // 2
            known = known[:half] + self.draw.sample(known[half:], half)
        modelled = np.array(self._modelled)
        modelled = np.minimum(modelled - modelled.min(), 2 * self.SLOWEST)
        if not known or self._times[known[0]] == math.inf:
            return modelled[positions], np.full(len(positions), 0.2**2)
        times = np.minimum([self._times[at] - self._times[known[0]] for at in known], self.SLOWEST)
        # Trust the model at first, and then only as far as the measurements bear it out.
        centred = modelled[known] - modelled[known].mean()
        trust = float(np.clip((centred @ times + 0.1) / (centred @ centred + 0.1), 0.1, 1.0))
        errors = times - trust * modelled[known]
        spread = max(float(errors.var()), 0.2**2 / len(known), 0.04**2)
        seen = self._features(known)
        inverse = np.linalg.inv(_likeness(seen, seen) + 0.02 * np.eye(len(known)))
        cross = _likeness(self._features(positions), seen)
        weights = cross @ inverse
        mean = trust * modelled[positions] + errors.mean() + weights @ (errors - errors.mean())
        return mean, spread * np.maximum(1 - (weights * cross).sum(axis=1), 0)

    def _features(self, positions: list[int]) -> NDArray[np.float64]:
        features = np.zeros((len(positions), len(self._trait_numbers)))
        for row, at in enumerate(positions):
            features[row, self._traits[at]] = 1
        return features


def _parts(value: str) -> list[str]:
    """`g4k` gives g4 and k; `smem-tma` gives smem and tma."""
    return re.findall(r"[a-zA-Z_]*[\d.]+|[a-zA-Z_]+", value)


def _likeness(first: NDArray[np.float64], second: NDArray[np.float64]) -> NDArray[np.float64]:
    """Between each row of one and each of the other: 1 when equal, and less for each trait that differs."""
    differing = first.sum(axis=1)[:, None] + second.sum(axis=1) - 2 * first @ second.T
    return np.exp(-differing / 10)  # type: ignore[no-any-return]


STRATEGIES: dict[str, type[Strategy]] = {"guided": Guided, "random": Random, "exhaustive": Exhaustive}
