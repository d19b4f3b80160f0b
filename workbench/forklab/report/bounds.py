"""What limits a kernel, by the chip's nominal figures: a model, against which measurements are read."""

from __future__ import annotations

from dataclasses import dataclass

from forklab.backends.code import Binary, Launch
from forklab.graph import Graph, Tensor
from forklab.targets import Target

LAUNCH_US = 1.8  # the shortest kernel on an H100, inside a replayed graph


def peak_flops(graph: Graph, target: Target) -> float:
    """The chip's peak rate on the graph's products, or on plain arithmetic if it has none."""
    rates = [target.peak_flops(each.inputs[0].dtype) for each in graph.nodes if _is_product(each)]
    return max(rates, default=target.plain_flops)


def _is_product(node: Tensor) -> bool:
    is_depthwise = node.op == "conv2d" and node.inputs[1].shape[1] == 1
    return node.op in ("matmul", "linear", "conv2d", "attention") and not is_depthwise


@dataclass(frozen=True)
class Bound:
    """Microseconds that no schedule can avoid. Arithmetic and memory overlap; a launch overlaps neither."""

    arithmetic_us: float
    memory_us: float
    launch_us: float

    @staticmethod
    def of(graph: Graph, target: Target) -> Bound:
        return Bound(
            1e6 * graph.flops / peak_flops(graph, target),
            1e6 * graph.bytes / target.bytes_per_second,
            0.0 if target.backend == "cpu" else LAUNCH_US,
        )

    @property
    def floor_us(self) -> float:
        return self.launch_us + max(self.arithmetic_us, self.memory_us)

    @property
    def limit(self) -> str:
        parts = {"memory": self.memory_us, "arithmetic": self.arithmetic_us, "launch": self.launch_us}
        return max(parts, key=parts.__getitem__)


@dataclass(frozen=True)
class Occupancy:
    """How many of a kernel's blocks fit on one multiprocessor, and what stops one more."""

    blocks: int
    limit: str
    share: float  # of the multiprocessor's threads
    waves: float  # the launch, counted in full chips

    @staticmethod
    def of(launch: Launch, binary: Binary | None, target: Target) -> Occupancy:
        """Without a binary, registers are unknown and set no limit."""
        threads = -(-launch.threads // target.lanes) * target.lanes
        room = {"threads": target.threads_per_unit // threads, "block slots": 32}
        if binary and binary.registers:
            granted = -(-binary.registers // 8) * 8
            room["registers"] = target.registers_per_unit // (granted * threads)
        if launch.shared_bytes:
            reserved = 1024 if target.backend == "cuda" else 0  # the driver's own, in each block
            room["shared memory"] = (target.shared_bytes + reserved) // (launch.shared_bytes + reserved)
        limit = min(room, key=room.__getitem__)
        blocks = max(room[limit], 1)
        share = blocks * threads / target.threads_per_unit
        return Occupancy(blocks, limit, share, launch.blocks / (blocks * target.units))
