"""The fork tree of a graph: the `FUSE` forks from its outputs back, then each distinct kernel's own forks."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterator
from functools import cached_property

from forklab.display import Displayed
from forklab.engines.partition import Site
from forklab.engines.plan import Plan, plan_of
from forklab.engines.schedules import Branch, Leaf, Schedules
from forklab.engines.space import Fusions, Partition, Space
from forklab.errors import ForklabError, PinError
from forklab.graph import Graph
from forklab.knobs import Choices, KnobValue
from forklab.knobs.builtin import KERNEL_KNOBS
from forklab.knobs.knob import family
from forklab.knobs.pins import format_in_use, label, qualify
from forklab.targets import Target


class Fork(Displayed):
    """A node: the option `key=value` of the kernel `kernel`, and all that was decided above it.

    Nothing below a node exists until someone looks, and no node builds a kernel.
    """

    def __init__(
        self,
        space: Space,
        parent: Fork | None = None,
        decided: tuple[str, str | None, KnobValue | None] = ("", None, None),
        fusions: Fusions | None = None,
        branches: tuple[Branch, ...] = (),
    ) -> None:
        self.space, self.parent = space, parent
        self.kernel, self.key, self.value = decided
        self._fusions = fusions or {}
        self._branches = branches  # how far each distinct kernel has got; all but the last are complete

    @property
    def graph(self) -> Graph:
        return self.space.graph

    @property
    def target(self) -> Target:
        return self.space.target

    @property
    def label(self) -> str:
        return "all leaves" if self.key is None else label(self.key, self.value)

    @property
    def structural(self) -> bool:
        """Whether this option changes which kernels exist, or who builds one."""
        structure = self.space.catalog.knobs[family(self.key)].structure if self.key else None
        return self.key in ("FUSE", "ENGINE") or bool(structure and structure(self.value))

    @cached_property
    def reason(self) -> str | None:
        """Why no legal leaf lies below, or None."""
        if self._branches:
            return self._branches[-1].reason
        try:
            self._first_partition  # noqa: B018
        except ForklabError as error:
            return error.rule if isinstance(error, PinError) else str(error).partition("\n")[0]
        return None

    @property
    def schedules(self) -> tuple[Schedules, ...]:
        """Each distinct kernel's own tree, once every `FUSE` is decided."""
        return self._partition.schedules if self._partition else ()

    @property
    def next_key(self) -> str | None:
        """The knob of the next fork."""
        return self.options[0].key if self.options else None

    @cached_property
    def options(self) -> list[Fork]:
        """The next fork's options. The illegal ones have a `reason`."""
        return self._expand()

    @property
    def children(self) -> list[Fork]:
        """The next fork's legal options."""
        return [option for option in self.options if option.reason is None]

    @property
    def is_leaf(self) -> bool:
        return self._partition is not None and self.reason is None and self._open_branch is None

    @property
    def knobs(self) -> dict[str, KnobValue | None]:
        """Every knob, None where it is not decided yet. Keys name their kernel when there are several."""
        if self._partition is None:
            pinned = {pin.key: pin.value for pin in self.space.pins if not pin.kernel}
            return {knob.name: pinned.get(knob.name) for knob in KERNEL_KNOBS} | self.pins
        is_alone = len(self._partition.pieces) == 1
        return {
            key if is_alone else qualify(name, key): value
            for schedules, branch in self._kernels
            for name in schedules.names
            for key, value in branch.knobs.items()
        }

    @property
    def pins(self) -> Leaf:
        """What is decided here and above, qualified. A leaf's pins rebuild it exactly."""
        if self._partition is None:
            above = self.parent.pins if self.parent else dict(self.space.globals)
            return above | ({qualify(self.kernel, "FUSE"): str(self.value)} if self.parent else {})
        pins: Leaf = {}
        for schedules, branch in self._kernels:
            is_complete = branch.next_key is None and branch.accepts
            decided = (
                branch.leaf if is_complete else {"FUSE": schedules.fuse} | schedules.pins | branch.chosen
            )
            pins |= schedules.qualified(
                {key: decided[key] for key in decided if key not in self.space.globals}
            )
        return pins | self.space.globals

    def leaves(self) -> Iterator[Fork]:
        """Every legal leaf below, one at a time."""
        return self._search(lambda node: node.is_leaf)

    def partitions(self) -> Iterator[Fork]:
        """The legal nodes below at which the last `FUSE` is decided, the unmeasured rule's first."""
        return self._search(lambda node: node._partition is not None)

    def random_leaf(self, seed: int | random.Random = 0) -> Fork:
        """Takes each fork evenly among its legal options."""
        draw = seed if isinstance(seed, random.Random) else random.Random(seed)
        if self.reason:
            raise PinError(f"no legal leaf lies below {self.label}: {self.reason}", self.reason)
        node = self
        while not node.is_leaf:
            options = node._expand()
            node = next(each for each in draw.sample(options, len(options)) if each.reason is None)
        return node

    def estimated_leaves(self) -> int:
        """About how many leaves lie below, from a few random descents."""
        if self.reason:
            return 0
        if self._partition is None:
            children = self.children
            if children[0]._partition is None:  # more FUSE forks follow, so one child stands for all
                return len(children) * children[0].estimated_leaves()
            return sum(each.estimated_leaves() for each in children)
        return math.prod(branch.size for _, branch in self._kernels)

    def compile(self) -> Plan:
        """The plan of a leaf. For a branch, the policies decide what is left."""
        if self._partition is None:
            return plan_of(self.space, self._fusions)
        return plan_of(self.space.with_pins(self.pins), {})

    def __repr__(self) -> str:
        decided = format_in_use(self.knobs)
        if self.is_leaf:
            return f"<leaf {decided}>"
        state = f"illegal: {self.reason}" if self.reason else f"{len(self.children)} x {self.next_key}"
        return f"<fork {decided or self.label}; {state}>"

    @cached_property
    def _first_partition(self) -> Partition:
        return self.space.partition(self._fusions)

    @cached_property
    def _site(self) -> Site | None:
        found = None if self._branches else self.space.advance(self._fusions)
        return found if isinstance(found, Site) else None

    @cached_property
    def _partition(self) -> Partition | None:
        if self._branches and self.parent:
            return self.parent._partition
        return None if self._site or self.reason else self._first_partition

    @property
    def _kernels(self) -> list[tuple[Schedules, Branch]]:
        """Each distinct kernel's tree, and how far down it this node is."""
        untouched = (each.root for each in self.schedules[len(self._branches) :])
        return list(zip(self.schedules, (*self._branches, *untouched), strict=True))

    @property
    def _open_branch(self) -> tuple[int, Branch] | None:
        """The kernel whose fork comes next, and how far it has got."""
        count = len(self._branches)
        if count and self._branches[-1].next_key is not None:
            return count - 1, self._branches[-1]
        return (count, self.schedules[count].root) if count < len(self.schedules) else None

    def _expand(self) -> list[Fork]:
        space = self.space
        if self.reason:
            return []
        if site := self._site:
            return [
                Fork(space, self, (site.name, "FUSE", value), {**self._fusions, space.group(site): value})
                for value in space.fusion_options(site)
            ]
        if self._open_branch is None:
            return []
        position, branch = self._open_branch
        name, done = self.schedules[position].names[0], self._branches[:position]
        return [
            Fork(space, self, (name, each.key, each.value), self._fusions, (*done, each))
            for each in branch.options
        ]

    def _search(self, is_wanted: Callable[[Fork], bool]) -> Iterator[Fork]:
        pending = [self]  # a model's tree is deeper than Python's stack
        while pending:
            node = pending.pop()
            if node.reason is None and is_wanted(node):
                yield node
            else:
                pending += reversed(node._expand())


def forks(
    graph: Graph,
    target: str | Target | None = None,
    pins: Choices | str | None = None,
    *,
    environment: bool = True,
) -> Fork:
    """The root of the tree of every correct way to run the graph under these pins. An illegal pin raises."""
    root = Fork(Space(graph, target, pins, environment))
    root._first_partition  # noqa: B018
    return root
