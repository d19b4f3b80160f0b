"""Cuts a graph into regions, walking back from its outputs.

Each pointwise node that has its anchor's shape belongs to that anchor's epilogue. Every other node is
free: whichever kernel needs it computes it again. What remains open is how much a contraction takes in
ahead of itself, and that is the `FUSE` fork of its site.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from forklab.engines.region import Region, extract, row_order
from forklab.graph import ANCHORS, VIEWS, Graph, Tensor, layout
from forklab.knobs.builtin import FUSIONS

CONTRACTIONS = frozenset({"matmul", "linear", "conv2d", "attention"})
LARGEST_EXPRESSION = 200  # a longer formula is stored and read back, which bounds the size of a kernel
MOST_OUTPUTS = 8  # of a pointwise kernel


@dataclass(frozen=True)
class Piece:
    """A region at its place in a graph. Equal pieces share one `region` object."""

    name: str
    region: Region
    fuse: str
    reads: tuple[Tensor, ...]  # the graph's tensor behind each of the region's inputs
    writes: tuple[Tensor, ...]
    fuse_values: tuple[str, ...] = ("",)  # all that its site offers


@dataclass(frozen=True, eq=False)
class Site:
    """A contraction that can take in more or less of the graph: one piece per `FUSE` value, largest first."""

    name: str
    graph: Graph  # the whole graph
    pieces: dict[str, Piece]

    @property
    def regions(self) -> dict[str, Region]:
        return {value: piece.region for value, piece in self.pieces.items()}

    @cached_property
    def key(self) -> str:
        """Equal for sites that offer the same regions."""
        return ",".join(piece.region.key for piece in self.pieces.values())


class Partitioner:
    """What can be known about a graph's regions before any `FUSE` is decided."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._anchors = _launch_order(graph)
        self._rank = {anchor: rank for rank, anchor in enumerate(self._anchors)}
        self._after: dict[Tensor, int] = {}  # the rank of the last anchor that a node depends on, or -1
        self._owner: dict[Tensor, Tensor] = {}
        self._epilogue: dict[Tensor, list[Tensor]] = defaultdict(list)  # with the anchor itself
        self._free: dict[int, list[Tensor]] = defaultdict(list)
        self._too_long: set[Tensor] = set()
        self._users: dict[Tensor, list[Tensor]] = defaultdict(list)
        self._row_orders: dict[Tensor, tuple[int, ...]] = {}
        self._assign_owners()
        counts: Counter[str] = Counter()
        self._names = {each: _numbered(each.op, counts) for each in graph.nodes if each.op in ANCHORS}
        self._sites: dict[tuple[Tensor, ...], Site] = {}
        self._pointwise: dict[tuple[Tensor, ...], Piece] = {}
        self.results = tuple(self._storage(each) for each in graph.outputs)  # what holds each output

    def cut(self, decide: Callable[[Site], str | None]) -> Site | tuple[Piece, ...]:
        """The pieces in launch order, or the first site that `decide` leaves open."""
        needed = {each for each in self.results if each.size}
        pieces = []
        for node in self._walk_back():
            if node.op in ANCHORS and not needed.isdisjoint(self._epilogue[node]):
                site = self._site(node, needed)
                value = decide(site) if len(site.pieces) > 1 else ""
                if value is None:
                    return site
                pieces.append(site.pieces[value])
            elif node in needed:
                pieces.append(self._pointwise_piece(node, needed))
            else:
                continue
            needed.difference_update(pieces[-1].writes)
            needed.update(each for each in pieces[-1].reads if each.size)
        counts: Counter[str] = Counter()
        return tuple(
            each if each.name else replace(each, name=_numbered("pointwise", counts)) for each in pieces[::-1]
        )

    def intermediate_bytes(self, pieces: Sequence[Piece]) -> int:
        """The most bytes that the tensors between kernels take at one time."""
        last_use = {each: piece for piece in pieces for each in (*piece.writes, *piece.reads)}
        live: set[Tensor] = set()
        peak = 0
        for piece in pieces:
            live.update(each for each in piece.writes if each not in self.results)
            peak = max(peak, sum(each.dtype.bytes_for(each.size) for each in live))
            live = {each for each in live if last_use[each] is not piece}
        return peak

    def _walk_back(self) -> Iterable[Tensor]:
        for rank in reversed(range(-1, len(self._anchors))):
            yield from reversed(self._free[rank])
            yield from self._anchors[rank : rank + 1] if rank >= 0 else ()

    def _assign_owners(self) -> None:
        length: dict[Tensor, int] = {}
        for node in self.graph.nodes:
            for operand in node.inputs:
                self._users[operand].append(node)
            after = max((self._after[operand] for operand in node.inputs), default=-1)
            self._after[node] = self._rank.get(node, after)
            dependent = [each for each in node.inputs if self._after[each] == after]
            if order := row_order(
                node, dependent, self._row_orders if self._too_long.isdisjoint(dependent) else {}
            ):
                self._row_orders[node] = order
            owner = node if node.op in ANCHORS else self._epilogue_owner(node, after, dependent)
            if owner is not None:
                self._owner[node] = owner
                self._epilogue[owner].append(node)
            elif node.op != "input":
                self._free[after].append(node)
            inlined = [each for each in node.inputs if not self._is_stored_for(each, {owner})]
            length[node] = 1 if owner is node else 1 + sum(length[each] for each in inlined)
            if length[node] > LARGEST_EXPRESSION:
                self._too_long.add(node)

    def _epilogue_owner(self, node: Tensor, after: int, dependent: list[Tensor]) -> Tensor | None:
        """The last anchor upstream, if the node sees it only element for element, or a norm row for row."""
        if node.op != "pointwise" or after < 0:
            return None
        anchor = self._anchors[after]
        if anchor in self._row_orders:
            return anchor if node in self._row_orders and node.shape[-1] == anchor.shape[-1] else None
        if node.shape != anchor.shape:
            return None
        is_direct = all(self._owner.get(each) is anchor and each not in self._too_long for each in dependent)
        return anchor if is_direct else None

    def _is_stored_for(self, node: Tensor, anchors: set[Tensor] | set[Tensor | None]) -> bool:
        """Whether the kernel of these anchors must read the node from memory."""
        is_foreign = node in self._owner and self._owner[node] not in anchors
        return node.op == "input" or node in self._too_long or is_foreign

    def _storage(self, output: Tensor) -> Tensor:
        """The stored tensor whose memory an output only shows in another shape, or else the output."""
        base = output
        while base.op in ("reshape", "permute") and _shows_same_memory(base):
            base = base.inputs[0]
        return base if base.op == "input" or base in self._owner else output

    def _pointwise_piece(self, node: Tensor, needed: set[Tensor]) -> Piece:
        """The kernel of a free node. Outputs of the graph that are ready together share one."""
        outputs: tuple[Tensor, ...] = (node,)
        if node in self.results and node not in self._too_long:
            alike = [
                each
                for each in self._free[self._after[node]]
                if each in needed and each in self.results and each.shape == node.shape
            ]
            outputs = tuple(each for each in alike if each not in self._too_long)[-MOST_OUTPUTS:]
        if outputs not in self._pointwise:
            is_read = lambda each: each not in outputs and self._is_stored_for(each, set())  # noqa: E731
            region, reads = extract("k_pointwise", outputs, is_read)
            self._pointwise[outputs] = Piece("", region, "", reads, outputs)
        return self._pointwise[outputs]

    def _site(self, anchor: Tensor, needed: set[Tensor]) -> Site:
        gated = [anchor, *itertools.islice(self._gate_partners(anchor), 1)]
        outputs = tuple(each for owner in gated for each in self._epilogue[owner] if each in needed)
        if outputs in self._sites:
            return self._sites[outputs]
        possible = {"map": anchor.op in CONTRACTIONS, "norm": _is_fed_by_norm(anchor), "gate": len(gated) > 1}
        words = [word for word in FUSIONS if possible[word]]
        pieces: dict[str, Piece] = {}
        for count in range(len(words) + 1):
            for taken in itertools.combinations(words, count):
                piece = self._piece(gated if "gate" in taken else [anchor], outputs, taken)
                # A word that adds nothing to a region is no option.
                if piece and all(piece.region.key != each.region.key for each in pieces.values()):
                    pieces[piece.fuse] = piece
        pieces = {value: replace(pieces[value], fuse_values=tuple(pieces)) for value in reversed(pieces)}
        self._sites[outputs] = Site(self._names[anchor], self.graph, pieces)
        return self._sites[outputs]

    def _piece(self, anchors: list[Tensor], needed: Sequence[Tensor], taken: Sequence[str]) -> Piece | None:
        outputs = tuple(each for each in needed if self._owner[each] in anchors)
        norm = anchors[0].inputs[0] if "norm" in taken else None
        inside = {*anchors, norm} if norm is not None else set(anchors)
        if norm is not None and not self._feeds_only(norm, anchors, outputs):
            return None
        stored: set[Tensor] = set()
        if anchors[0].op in CONTRACTIONS and "map" not in taken:
            operands = (operand for anchor in anchors for operand in anchor.inputs)
            stored = {self._under_views(each) for each in operands} - inside

        def is_read(node: Tensor) -> bool:
            is_taken = node in outputs or node in inside
            return node in stored or (not is_taken and self._is_stored_for(node, set(anchors)))

        region, reads = extract(f"k_{anchors[0].op}", outputs, is_read)
        return Piece(self._names[anchors[0]], region, "/".join(taken), reads, outputs)

    def _under_views(self, node: Tensor) -> Tensor:
        while node.op in VIEWS and node not in self._too_long:
            node = node.inputs[0]
        return node

    def _feeds_only(self, norm: Tensor, anchors: list[Tensor], outputs: Sequence[Tensor]) -> bool:
        """A fused norm exists only on its way into the first operand, so nothing else may use it."""
        pending = [*outputs]
        seen = set(pending)
        while pending:
            node = pending.pop()
            for operand in node.inputs[1:] if node in anchors else node.inputs:
                if operand is norm:
                    return False
                if operand not in seen and not self._is_stored_for(operand, set(anchors)):
                    seen.add(operand)
                    pending.append(operand)
        return True

    def _gate_partners(self, anchor: Tensor) -> Iterable[Tensor]:
        """Earlier linears of the same input and shape whose results go only into this epilogue."""
        for other in self._users[anchor.inputs[0]] if anchor.op == "linear" else ():
            if other.op != "linear" or other.inputs[0] is not anchor.inputs[0] or other.shape != anchor.shape:
                continue
            nodes = self._epilogue[other]
            owners = {self._owner.get(user) for node in nodes for user in self._users[node]} - {other}
            reaches_operand = any(anchor in self._users[node] for node in nodes)
            if owners == {anchor} and not reaches_operand and self._too_long.isdisjoint(nodes):
                yield other


def _launch_order(graph: Graph) -> list[Tensor]:
    """Anchors by depth. Of equally deep ones the largest goes last, so its epilogue can use the others."""
    depth: dict[Tensor, int] = {}
    for node in graph.nodes:
        depth[node] = max((depth[each] for each in node.inputs), default=0) + (node.op in ANCHORS)
    anchors = [node for node in graph.nodes if node.op in ANCHORS]
    return sorted(anchors, key=lambda anchor: (depth[anchor], anchor.size))


def _is_fed_by_norm(anchor: Tensor) -> bool:
    first = anchor.inputs[0]
    is_row_norm = first.op == "norm" and tuple(first.attrs["axes"]) == (first.ndim - 1,)
    return anchor.op in ("linear", "matmul") and is_row_norm


def _shows_same_memory(view: Tensor) -> bool:
    source = view.inputs[0]
    if view.op == "permute":
        return layout.is_dense(source.shape, source.strides)
    strides = layout.reshaped_strides(source.shape, source.strides, view.shape)
    return strides is not None and layout.same_layout(view.shape, view.strides, strides)


def _numbered(op: str, counts: Counter[str]) -> str:
    counts[op] += 1
    return f"k_{op}" if counts[op] == 1 else f"k_{op}_{counts[op] - 1}"
