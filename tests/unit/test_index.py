"""Simplified indices equal plain integer arithmetic, and stay inside their stated ranges."""

import operator
import random

import pytest

from forklab.tile import Symbol, maximum, minimum, ravel, unravel
from forklab.tile.index import index


def random_expression(rng, depth):
    """A function of two integers that works on indices as well."""
    if depth == 0:
        return rng.choice([lambda x, y: x, lambda x, y: y])
    left, right = random_expression(rng, depth - 1), random_expression(rng, rng.randrange(depth))
    number = rng.choice([1, 2, 3, 4, 6, 8, 16])
    if rng.random() < 0.6:
        function = rng.choice([operator.mul, operator.floordiv, operator.mod, operator.sub])
        return lambda x, y: function(left(x, y), number)
    function = rng.choice([operator.add, operator.add, operator.sub, min, max])
    symbolic = {min: minimum, max: maximum}.get(function, function)
    return lambda x, y: (function if isinstance(x, int) else symbolic)(left(x, y), right(x, y))


@pytest.mark.parametrize("seed", range(4))
def test_simplification_keeps_the_value(seed):
    rng = random.Random(seed)
    x, y = Symbol("x", 0, 40), Symbol("y", -2, 5)
    for _ in range(150):
        expression = random_expression(rng, 6)
        simplified = expression(x, y)
        for _ in range(8):
            a, b = rng.randint(0, 40), rng.randint(-2, 5)
            assert simplified.substitute({x: index(a), y: index(b)}) == expression(a, b)
            assert simplified.low <= expression(a, b) <= simplified.high


def test_digits_rejoin():
    flat = Symbol("flat", 0, 999)
    assert ravel(unravel(flat, (5, 7, 4, 8)), (5, 7, 4, 8)) == flat


def test_a_vector_lane_passes_through_division():
    vector, lane = Symbol("vector", 0, 99), Symbol("lane", 0, 7)
    assert lane not in ((vector * 8 + lane) // 64).symbols
    assert (vector * 8 + lane) % 64 == vector % 8 * 8 + lane
