"""The scheduled level: every value has a memory space and a layout, and every wait is written out.

`Let`, `Loop`, `When` and `LastArrival` carry over from the tile level.
"""

from __future__ import annotations

from dataclasses import dataclass

from forklab.backends.code import Launch, TensorMap
from forklab.backends.gpu.layout import Layout
from forklab.backends.gpu.shared import SharedTile
from forklab.dtypes import DType, boolean
from forklab.targets import Instruction
from forklab.tile import Buffer, Index, Load, Symbol, Value, ceil_div
from forklab.tile.statements import Statement, listing
from forklab.tile.values import spell


@dataclass(frozen=True, eq=False)
class Registers(Value):
    """A tile in registers. Elements narrower than 32 bits are packed into words."""

    name: str
    dtype: DType
    layout: Layout

    @property
    def indices_used(self) -> tuple[Index, ...]:
        return self.layout.axes

    @property
    def per_word(self) -> int:
        return max(32 // self.dtype.bits, 1)

    @property
    def words(self) -> int:
        return ceil_div(self.layout.size, self.per_word)

    def __repr__(self) -> str:
        return self.name


class Elected(Value):
    """True in one lane of each warp. Knowing that, the compiler issues copy-engine work without a loop."""

    dtype = boolean

    def __repr__(self) -> str:
        return "elected()"


@dataclass(frozen=True)
class Pointer:
    """The place of an element of a buffer, as an argument of an intrinsic."""

    buffer: Buffer
    offset: Index

    def __repr__(self) -> str:
        return f"{self.buffer.name} + {self.offset}"


@dataclass(frozen=True)
class Declare(Statement):
    registers: Registers

    def __str__(self) -> str:
        return f"{self.registers}: {self.registers.dtype} in {self.registers.layout}"


@dataclass(frozen=True)
class Compute(Statement):
    """Evaluate `value` at each element of `over`; set `target`, or fold into it by `function`."""

    target: Registers
    value: Value
    over: Layout
    function: str = ""

    def __str__(self) -> str:
        return f"{self.target} {self.function}= {spell(self.value)}"


@dataclass(frozen=True)
class Move(Statement):
    """Between registers and memory, `width` elements at a time, or by 8x8 matrices if `matrices` is set.

    `verb` is "load", "store", "atomic add" or "send". A store takes the tile `layout` from register `first`
    on. A send stores to block `rank` of the cluster, and counts its bytes on that block's barrier `signal`.
    """

    verb: str
    registers: Registers
    place: Load
    layout: Layout
    width: int
    matrices: str = ""  # "plain" or "transposed"
    first: Index | int = 0
    rank: Index | None = None
    signal: Pointer | None = None

    def __str__(self) -> str:
        how = (
            f"{self.matrices} 8x8 matrices" if self.matrices else f"{self.width * self.place.dtype.bits} bits"
        )
        arrow = "<-" if self.verb == "load" else "->"
        block = "" if self.rank is None else f" of rank {self.rank}"
        return f"{self.verb} {self.registers} {arrow} {self.place}{block} by {how}"


@dataclass(frozen=True)
class AsyncCopy(Statement):
    destination: Load
    source: Load
    layout: Layout
    width: int

    def __str__(self) -> str:
        return f"copy async {self.destination} <- {self.source} by {self.width * self.source.dtype.bits} bits"


@dataclass(frozen=True)
class Shuffle(Statement):
    """Fold each register with that of the lanes whose numbers differ by each of `masks` in turn."""

    registers: Registers
    function: str
    masks: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.registers} {self.function}= shuffle across lanes {list(self.masks)}"


@dataclass(frozen=True)
class SharedOperand:
    """A dot operand that the tensor cores read in place, from row `row` of a slot on."""

    tile: SharedTile
    slot: Index
    row: Index
    transposed: bool  # the summed axis is not the contiguous one

    def __repr__(self) -> str:
        return f"{self.tile}[{self.slot}] from row {self.row}" + (" transposed" if self.transposed else "")


@dataclass(frozen=True)
class MatrixDot(Statement):
    """`rows` x `columns` fragments by `steps` instruction steps, in each warp."""

    target: Registers
    a: Registers | SharedOperand
    b: Registers | SharedOperand
    instruction: Instruction
    rows: int
    columns: int
    steps: int
    sums: int  # separate running sums, which the steps take in turn
    fresh: bool = False

    def __str__(self) -> str:
        start = "async " if self.instruction.warps > 1 else ""
        shape = f"{self.rows}x{self.columns}x{self.steps} of {self.instruction}"
        return f"{start}{self.target} {'' if self.fresh else '+'}= dot({self.a}, {self.b}) as {shape}"


@dataclass(frozen=True)
class DotWait(Statement):
    """Wait until only the last `pending` asynchronous dots are running. `finished` may then be used."""

    pending: int
    finished: tuple[Registers, ...]

    def __str__(self) -> str:
        return f"wait for dots, leaving {self.pending}"


@dataclass(frozen=True)
class Keep(Statement):
    """What is made from these registers is made anew after this point: neither kept, nor moved up."""

    registers: Registers

    def __str__(self) -> str:
        return f"keep {self.registers}"


@dataclass(frozen=True)
class Intrinsic(Statement):
    """A call of a prelude function. `note` says what it means for a ring: acquire, commit, wait, release."""

    function: str
    arguments: tuple[Index | int | Pointer | TensorMap, ...] = ()
    note: str = ""

    def __str__(self) -> str:
        arguments = (each.name if isinstance(each, TensorMap) else str(each) for each in self.arguments)
        return (f"{self.note}: " if self.note else "") + f"{self.function}({', '.join(arguments)})"


@dataclass(frozen=True)
class Count(Statement):
    """Start a counter at zero, or add one to it."""

    symbol: Symbol
    start: bool = False

    def __str__(self) -> str:
        return f"{self.symbol} = 0" if self.start else f"{self.symbol} += 1"


@dataclass(frozen=True)
class Unrolled(Statement):
    symbol: Symbol
    body: tuple[Statement, ...] = ()

    def __str__(self) -> str:
        return f"unrolled for {self.symbol} in 0 .. {self.symbol.high + 1}:"


@dataclass(frozen=True)
class Role(Statement):
    """What one group of warps does. The producers' role is followed by the consumers'."""

    name: str
    warp: Symbol  # counts from the role's first warp
    first_warp: int
    body: tuple[Statement, ...] = ()

    def __str__(self) -> str:
        return f"role {self.name}, warps {self.first_warp} .. {self.first_warp + self.warp.high + 1}:"


@dataclass(frozen=True)
class Scheduled:
    name: str
    body: tuple[Statement, ...]
    launch: Launch
    blocks_per_unit: int
    arguments: tuple[Buffer | TensorMap, ...]
    shared: dict[Buffer, int]  # byte offsets
    warp: Symbol
    lane: Symbol

    def __str__(self) -> str:
        header = [str(self.launch)]
        header += [
            f"shared {each.name}: {each.dtype}[{each.size}] at {at}" for each, at in self.shared.items()
        ]
        return "\n".join([f"kernel {self.name}", *(f"  # {line}" for line in header), *listing(self.body)])
