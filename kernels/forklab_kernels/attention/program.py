"""The attention tile program: an online softmax between two dots, so memory is linear in the length."""

from __future__ import annotations

import math
from dataclasses import dataclass

from forklab.dtypes import arithmetic_type, boolean
from forklab.graph import Tensor
from forklab.knobs.schedule import Cluster, Stage, Tile
from forklab.tile import (
    Axis,
    Constant,
    Grid,
    Index,
    Kernel,
    Piece,
    Program,
    Tiling,
    Value,
    apply,
    ceil_div,
    combined,
    less,
    maximum,
    minimum,
    pieces,
    unravel,
    where,
)
from forklab.tile.index import index
from forklab_kernels.formulas import LOG2_E, Formulas, Indices, zero_outside
from forklab_kernels.schedule import Schedule, at_least
from forklab_kernels.splits import Splits, main_name


@dataclass(frozen=True)
class Sizes:
    batches: int
    key_heads: int
    group: int  # query heads that share one key head
    queries: int
    keys: int
    depth: int
    width: int  # of a value
    causal: bool

    @staticmethod
    def of(anchor: Tensor) -> Sizes:
        (batches, heads, queries, depth), (_, key_heads, keys, width) = (
            anchor.inputs[0].shape,
            anchor.inputs[2].shape,
        )
        return Sizes(
            batches, key_heads, heads // key_heads, queries, keys, depth, width, anchor.attrs["causal"]
        )


@dataclass(frozen=True)
class Block:
    """`rows` queries by `keys` keys a turn. Where the queries are few, the rows take several heads."""

    rows: int
    keys: int
    depth: int
    width: int
    queries: int  # of each head
    scores: Tiling
    values: Tiling

    @staticmethod
    def of(schedule: Schedule, anchor: Tensor) -> Block:
        work, first, second = (
            schedule.work,
            schedule.tile,
            Tile.parse(str(schedule.chosen.get("TILE@pj", ""))),
        )
        scores, values = (schedule.instruction(anchor.dtype, each) for each in (first, second))
        m, n, k = (scores.m, scores.n, scores.k) if scores else (1, 1, 1)
        rows, sizes = work.rows * first.rows * m, Sizes.of(anchor)
        queries = at_least(sizes.queries)
        return Block(
            rows,
            work.columns * first.columns * n,
            first.steps * k,
            work.columns * second.columns * n,
            queries if sizes.group > 1 and rows % queries == 0 else rows,
            Tiling(scores, work.rows, work.columns),
            Tiling(values, work.rows, work.columns),
        )

    def live_rows(self, sizes: Sizes) -> int:
        """The leading rows that hold every query: a power of two, so that threads can share them."""
        used = sizes.group * self.queries if self.queries < self.rows else sizes.queries
        return min(self.rows, at_least(used))

    def tiles(self, sizes: Sizes) -> tuple[int, int, int]:
        """Of one key head: along the queries, over the heads of its group, and across the values."""
        heads = self.rows // self.queries
        return (
            ceil_div(sizes.queries, self.queries),
            ceil_div(sizes.group, heads),
            ceil_div(sizes.width, self.width),
        )

    def grid(self, sizes: Sizes) -> Grid:
        """A row for each key head, so that `RASTER=gm8` takes the longest tiles of 8 heads first."""
        heads, steps = sizes.batches * sizes.key_heads, ceil_div(sizes.keys, self.keys)
        return Grid(1, heads, math.prod(self.tiles(sizes)), steps, sizes.causal)


def attention(formulas: Formulas, anchor: Tensor, schedule: Schedule, blocks_per_unit: int) -> list[Program]:
    query, key, value, *masks = anchor.inputs
    sizes, block, real = Sizes.of(anchor), Block.of(schedule, anchor), arithmetic_type(anchor.dtype)
    grid, causal, scale = block.grid(sizes), sizes.causal, float(anchor.attrs["scale"])
    q, j, d, e = Axis("q", block.rows), Axis("j", block.keys), Axis("d", block.depth), Axis("e", block.width)
    # A weight is exp2((score * before - peak) * after). Where it can, one multiply-add does all of that.
    prescaled = scale <= 0 or any(each.dtype != boolean for each in masks)
    before, after = (1.0, LOG2_E) if prescaled else (scale * LOG2_E, 1.0)
    hidden, nothing = Constant(-math.inf, real), Constant(0, real)

    def locate(piece: Piece, row: Index) -> tuple[Indices, Index]:
        """A row's batch, head and query, and its head's place in the group. The longest tiles go first."""
        query_tile, head_tile, _ = unravel(grid.columns - 1 - piece.column, block.tiles(sizes))
        batch, key_head = unravel(piece.row, (sizes.batches, sizes.key_heads))
        member = head_tile * (block.rows // block.queries) + row // block.queries
        return (
            batch,
            key_head * sizes.group + member,
            query_tile * block.queries + row % block.queries,
        ), member

    def first_column(piece: Piece) -> Index:
        return piece.column % block.tiles(sizes)[-1] * e.size

    def finite(peak: Value) -> Value:
        return where(apply("eq", peak, hidden), nothing, peak)

    def finish(kernel: Kernel, piece: Piece, at: dict[Axis, Index], parts: list[list[Value]]) -> None:
        sums, peaks, totals = parts
        if len(peaks) > 1:
            highest = kernel.hold("highest", finite(combined("max", peaks)))
            shares = [kernel.hold("share", apply("exp2", (each - highest) * after)) for each in peaks]
            sums, totals = ([x * y for x, y in zip(each, shares, strict=True)] for each in (sums, totals))
        weight = combined("add", totals)
        inverse = kernel.hold("inverse", where(apply("eq", weight, nothing), nothing, 1 / weight))
        row, member = locate(piece, at[q])
        indices = (*row, first_column(piece) + at[e])
        own_heads = (sizes.group - 1 - member,) if sizes.key_heads > 1 else ()
        for place, result in formulas.results(indices, {anchor: combined("add", sums) * inverse}, own_heads):
            kernel.store(place, result, via=schedule.store)

    splits = Splits(formulas.region.name, schedule, grid, {q: block.live_rows(sizes), e: e.size}, finish)
    kernel = schedule.kernel(main_name(splits.name, schedule), blocks_per_unit)
    query_ring = kernel.ring("queries", Stage(min(schedule.stage.depth, 1), schedule.stage.transport))
    key_ring, value_ring = kernel.ring("keys", schedule.stage), kernel.ring("values", schedule.stage)

    def attend(piece: Piece) -> None:
        row, _ = locate(piece, q)
        head = unravel(piece.row, (sizes.batches, sizes.key_heads))
        first_query = row[2].substitute({q: index(0)})
        start, stop = piece.start, piece.stop
        if causal:
            stop = kernel.let("stop", minimum((first_query + block.queries - 1) // j.size + 1, stop))
        queries = zero_outside(formulas.at(query, (*row, d)), d, sizes.depth)
        kernel.stage(query_ring, queries)
        sums, scores = kernel.accumulator("acc", (q, e), real), kernel.accumulator("scores", (q, j), real)
        peak, weight = kernel.hold("peak", hidden, (q,)), kernel.accumulator("weight", (q,), real)
        instruction = block.values.instruction
        weights = kernel.hold("weights", Constant(0, instruction.operand if instruction else real), (q, j))

        def score(turn: Index) -> None:
            keys = zero_outside(formulas.at(key, (*head, turn * j.size + j, d)), d, sizes.depth)
            kernel.stage(key_ring, keys)
            kernel.dot(scores, queries, keys, d, block.scores, fresh=True)

        def weigh(turn: Index) -> None:
            keys = turn * j.size + j
            masked: Value = scores * scale if prescaled else scores
            for mask in (
                formulas.beside(each, (*row, keys), (*anchor.shape[:3], sizes.keys)) for each in masks
            ):
                masked = where(mask, masked, hidden) if mask.dtype == boolean else masked + mask
            if masked is not scores:
                kernel.assign(scores, masked)
            visible = minimum(row[2] + 1, sizes.keys) if causal else index(sizes.keys)
            with kernel.when(less(visible.substitute({q: index(0)}), (turn + 1) * j.size)):
                kernel.assign(scores, where(less(keys, visible), scores, hidden))
            highest = kernel.hold(
                "new_peak", apply("max", peak, kernel.reduce("top", scores, j, "max") * before)
            )
            shift = kernel.hold("shift", finite(highest))
            decay = kernel.hold("decay", apply("exp2", (peak - shift) * after))
            kernel.assign(peak, highest)
            kernel.assign(scores, apply("exp2", (scores * before - shift) * after))
            kernel.scale(weight, decay)
            kernel.fold(weight, scores, j)
            kernel.scale(sums, decay)
            kernel.assign(weights, scores)

        def gather(turn: Index) -> None:
            keys = turn * j.size + j
            values = zero_outside(
                formulas.at(value, (*head, keys, first_column(piece) + e)), keys, sizes.keys
            )
            kernel.stage(value_ring, values)
            kernel.dot(sums, weights, values, j, block.values)

        if schedule.work.producers:
            # The values lag a turn behind, so that their dot runs while this turn's softmax is computed.
            with kernel.baton(schedule.is_on("PINGPONG")):
                score(start)
            weigh(start)
            for turn in kernel.loop("turn", start + 1, stop):
                with kernel.baton(schedule.is_on("PINGPONG")):
                    score(turn)
                    gather(turn - 1)
                weigh(turn)
            gather(maximum(stop - 1, start))
        else:
            for turn in kernel.loop("turn", start, stop):
                score(turn)
                weigh(turn)
                gather(turn)
        splits.deliver(kernel, piece, [sums, peak, weight])

    resident = schedule.target.units * blocks_per_unit
    for piece in pieces(kernel, grid, schedule.raster, schedule.reduce, Cluster(), resident):
        attend(piece)
    return splits.programs(kernel)
