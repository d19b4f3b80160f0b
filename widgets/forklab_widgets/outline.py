"""The part of a fork tree that is on screen. Its cost follows the rows shown, not the leaves that exist."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from forklab.engines.tree import Fork
from forklab.knobs import Choices
from forklab.knobs.pins import qualify
from forklab.measure import Measurement

PAGE = 40  # options of one fork that are shown at a time


@dataclass(eq=False, repr=False)
class Row:
    """An option, or with no `fork` a heading: "more" shows the next page, "illegal" holds refused options.

    A fork with one legal option is no choice, so the row of the option above it stands for that one too.
    """

    fork: Fork | None
    parent: Row | None = None
    kind: str = "option"
    members: Sequence[Fork] = ()  # of a heading
    is_open: bool = False
    pages: int = 1
    depth: int = 0
    estimate: int | None = None  # of the leaves below, from its own random descents
    _total: int | None = None
    _rows: dict[object, Row] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """Its element's id, by which a click names it."""
        return f"fl{id(self):x}"

    @property
    def path(self) -> list[Row]:
        """The rows from the top down to it. A model's tree is too deep for recursion."""
        rows = [self]
        while parent := rows[-1].parent:
            rows.append(parent)
        return rows[::-1]

    @cached_property
    def chain(self) -> list[Fork]:
        """Its option, and the forced ones that follow."""
        chain = [self.fork] if self.fork else []
        while chain and not chain[-1].reason and len(legal := _first_two_legal(chain[-1])) == 1:
            chain += legal
        return chain

    @property
    def node(self) -> Fork:
        """Where it ends, if it is legal; else the nearest legal node above."""
        return self.chain[-1] if self.is_legal or not self.parent else self.parent.node

    @property
    def is_legal(self) -> bool:
        return self.fork is not None and self.fork.reason is None

    @property
    def can_open(self) -> bool:
        return self.kind == "illegal" or (self.is_legal and not self.node.is_leaf)

    @property
    def leaf_count(self) -> int | None:
        """About how many leaves lie below, once that is counted."""
        return 1 if self.is_legal and self.node.is_leaf else self._total

    def count_leaves(self) -> None:
        """Each estimate is a sample of its own, so those above give way to the sums of their parts."""
        self.estimate = self._total = self.node.estimated_leaves()
        for row in reversed(self.path):
            if row.estimate is not None and row._rows:  # it is counted, and has been opened
                parts = [each.leaf_count for each in row.children() if each.kind != "illegal"]
                known = sum(each or 0 for each in parts)
                row._total = max(known, row.estimate) if None in parts else known

    def children(self) -> list[Row]:
        if self.kind == "illegal":
            return [self.row_of(each) for each in self.members]
        options = self.node.options
        shown = options[: PAGE * self.pages]
        rows = [self.row_of(each) for each in shown if not each.reason]
        skipped = [each for link in self.chain[:-1] for each in link.options]
        illegal = [each for each in (*shown, *skipped) if each.reason]
        for kind, members in (("more", options[len(shown) :]), ("illegal", illegal)):
            if members:
                rows.append(self._rows.setdefault(kind, Row(None, self, kind, depth=self.depth + 1)))
                rows[-1].members = members
        return rows

    def row_of(self, option: Fork) -> Row:
        return self._rows.setdefault(option, Row(option, self, depth=self.depth + 1))

    def matching(self, measurements: Sequence[Measurement]) -> list[Measurement]:
        """Those of its parent's measurements that lie below it."""
        if not self.is_legal:
            return []
        return [each for each in measurements if all(_decides(link, each.pins) for link in self.chain)]

    def among(self, measurements: Sequence[Measurement]) -> list[Measurement]:
        """Those of the whole tree's measurements that lie below `node`."""
        below = list(measurements)
        for row in self.path:
            if row.is_legal:
                below = row.matching(below)
        return below

    def open_a_little(self) -> None:
        """Open first options until there is enough to choose from."""
        row, count = self, 0
        while row.can_open and count < 6:
            row.is_open, rows = True, row.children()
            row, count = rows[0], count + len(rows)

    def visible(self, measurements: Sequence[Measurement] = ()) -> Iterator[tuple[Row, list[Measurement]]]:
        """This row and all that is open below it, in order, each with the measurements below it."""
        pending = [(self, self.matching(measurements))]
        while pending:
            row, below = pending.pop()
            yield row, below
            if row.is_open and row.can_open:
                pending += [(child, child.matching(below)) for child in reversed(row.children())]

    def reveal(self, pins: Choices) -> Row:
        """Open the way to a leaf. For one that is off the offered list, go as far as the tree does."""
        row = self
        while found := [each for each in row.node.options if _decides(each, pins) and not each.reason]:
            row.is_open = True
            row.pages = max(row.pages, row.node.options.index(found[0]) // PAGE + 1)
            row = row.row_of(found[0])
        return row


def _first_two_legal(fork: Fork) -> list[Fork]:
    legal = (each for each in fork.options if not each.reason)
    return [each for each in (next(legal, None), next(legal, None)) if each]


def _decides(fork: Fork, pins: Choices) -> bool:
    return fork.key is None or pins.get(qualify(fork.kernel, fork.key)) == fork.value
