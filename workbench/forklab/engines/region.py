"""A region is one kernel's share of a graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from weakref import WeakValueDictionary

from forklab.graph import ANCHORS, Graph, Tensor
from forklab.tile.memory import Array, Buffer, Role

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
    def inputs(self) -> tuple[Array, ...]:
        """Where each input lies: for `tile.load`, or by its `.buffer` as an argument of a `Source`."""
        return tuple(
            _array(each, f"{each.name}_in", "produced" if slot in self.produced else "input", slot)
            for slot, each in enumerate(self.graph.inputs)
        )

    @property
    def outputs(self) -> tuple[Array, ...]:
        outputs = enumerate(self.graph.outputs)
        return tuple(_array(each, f"out{slot or ''}", "output", slot) for slot, each in outputs)

    @cached_property
    def key(self) -> str:
        """Equal for regions that are built alike, whatever their names."""
        return self.graph.key + "".join(f"+{slot}" for slot in sorted(self.produced))


def _array(tensor: Tensor, name: str, role: Role, slot: int) -> Array:
    buffer = Buffer(name, role, slot, tensor.dtype, tensor.span, tensor.alignment)
    return Array(buffer, tensor.shape, tensor.strides)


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


def row_order(
    node: Tensor, dependent: Sequence[Tensor], orders: Mapping[Tensor, tuple[int, ...]]
) -> tuple[int, ...] | None:
    """The dimension of a last-axis norm that each of the node's follows, if each row needs just its own row.

    Such a node, a rotary embedding for one, can be computed by the kernel that has the row's statistics.
    `dependent` are the operands that depend on the norm, and `orders` has what is known of them.
    """
    last = node.ndim - 1
    if node.op in ANCHORS:
        return tuple(range(node.ndim)) if node.op == "norm" and tuple(node.attrs["axes"]) == (last,) else None
    found = {orders.get(each) for each in dependent}
    order = found.pop() if len(found) == 1 else None
    if order is None:
        return None
    if node.op == "permute":
        return tuple(order[dim] for dim in node.attrs["dims"]) if node.attrs["dims"][-1] == last else None
    kept = slice(None) if node.op == "pointwise" else slice(-1)
    same_rows = all(each.shape[kept] == node.shape[kept] for each in dependent)
    return order if node.op in ("pointwise", "slice", "concat") and same_rows else None
