"""A region is one kernel's share of a graph."""

from __future__ import annotations

from dataclasses import dataclass

from forklab.graph import ANCHORS, Graph, Tensor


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
