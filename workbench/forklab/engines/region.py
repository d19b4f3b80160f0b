"""A region is one kernel's share of a graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from weakref import WeakValueDictionary

from forklab.graph import ANCHORS, Graph, Tensor

# A region's inputs are named for their part in it, so that no user's text reaches generated source.
_OPERAND_NAMES = {
    "linear": ("x", "w", "bias"),
    "conv2d": ("x", "w", "bias"),
    "matmul": ("a", "b"),
    "attention": ("q", "k", "v", "mask"),
    "norm": ("x", "affine", "affine"),
}


@dataclass(frozen=True)
class Region:
    """What an engine is asked to compute."""

    name: str  # "k_linear": an identifier, stable across runs
    graph: Graph  # stand-alone: its inputs are the stored tensors that it reads, its outputs what it stores
    produced: frozenset[int] = frozenset()  # the inputs that an earlier kernel of the plan writes

    @property
    def anchors(self) -> tuple[Tensor, ...]:
        """The nodes that are neither pointwise nor views, in topological order."""
        return tuple(node for node in self.graph.nodes if node.op in ANCHORS)

    @property
    def key(self) -> str:
        """Equal for regions that are built alike, whatever their names."""
        return self.graph.key + "".join(f"+{slot}" for slot in sorted(self.produced))


# Equal regions are one object, so whatever is cached about one serves them all.
_regions: WeakValueDictionary[str, Region] = WeakValueDictionary()


def extract(
    name: str, outputs: Sequence[Tensor], is_read: Callable[[Tensor], bool]
) -> tuple[Region, tuple[Tensor, ...]]:
    """The region that computes `outputs` from the nodes that `is_read` picks, and those nodes."""
    copies: dict[Tensor, Tensor] = {}
    reads: list[Tensor] = []
    counts: Counter[str] = Counter()

    def copy(node: Tensor, role: str) -> Tensor:
        if node not in copies and is_read(node):
            reads.append(node)
            counts[role] += 1
            label = role if counts[role] == 1 else f"{role}{counts[role]}"
            copies[node] = replace(node, op="input", inputs=(), attrs={}, name=label)
        elif node not in copies:
            roles = _OPERAND_NAMES.get(node.op) or ["x" if node.op in ANCHORS else role] * len(node.inputs)
            copies[node] = replace(node, inputs=tuple(map(copy, node.inputs, roles)), name="")
        return copies[node]

    results = [copy(each, "x" if name == "k_pointwise" else "extra") for each in outputs]
    produced = frozenset(slot for slot, each in enumerate(reads) if each.op != "input")
    region = Region(name, Graph(*results, inputs=[copies[each] for each in reads]), produced)
    return _regions.setdefault(region.key, region), tuple(reads)
