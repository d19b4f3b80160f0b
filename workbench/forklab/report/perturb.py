"""Shapes that nobody has tuned for: a workload's name with other sizes of the same kind."""

import random
import re

# Heads, head size, filter size and dilation make a workload's kind, so they stay.
_KEPT_LETTERS = {"h", "kv", "d", "r"}
_SIZE = re.compile(r"([a-z]*)(\d+)")
_SMALL = 64  # below this, a size is a count of rows or images, and its alignment does not matter
_ALIGNMENT = 16


def perturb(name: str, seed: int) -> str:
    """The workload with each size scaled by 0.71 to 1.41. A 1 stays 1, and alignment is kept."""
    generator = random.Random(f"{seed} {name}")
    lettered: dict[int, int] = {}  # equal sizes stay equal: self-attention, depthwise convolution

    def replace(match: re.Match[str]) -> str:
        letters, size = match[1], int(match[2])
        if letters in _KEPT_LETTERS or size <= 1:
            return match[0]
        scaled = _scaled(size, generator)
        return f"{letters}{scaled if letters in ('', 'x') else lettered.setdefault(size, scaled)}"

    # A part with one number is a dtype or an option, not a list of sizes.
    parts = name.split(".")
    for position, part in enumerate(parts):
        if len(_SIZE.findall(part)) > 1 and not part.startswith("f8"):
            parts[position] = _SIZE.sub(replace, part)
    return ".".join(parts)


def _scaled(size: int, generator: random.Random) -> int:
    alignment = 1 if size < _SMALL else min(size & -size, _ALIGNMENT)
    while True:
        steps = round(size * 2 ** generator.uniform(-0.5, 0.5) / alignment)
        if size >= _SMALL and alignment < _ALIGNMENT:
            steps |= 1  # an awkward size stays as awkward
        if steps * alignment != size:
            return steps * alignment
