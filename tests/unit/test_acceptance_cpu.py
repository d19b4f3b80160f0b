"""Real layers, awkward tensors and random graphs, on the CPU."""

import pytest
from acceptance import *  # noqa: F403


@pytest.fixture
def device():
    return "cpu"
