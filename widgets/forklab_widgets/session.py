"""The state behind the Explorer. It has no widget in it, and every button is one of its methods."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import traitlets

from forklab import backends, targets
from forklab.engines import Fork, Plan, compile, forks
from forklab.errors import DeviceError, MeasureError, PinError
from forklab.graph import Graph, workload
from forklab.knobs import Choices, KnobValue
from forklab.knobs.pins import Pin, as_choices, qualify
from forklab.measure import Measurement, Meter, Timing
from forklab.report.spec import add_to_spec
from forklab.tune.replay import save_golden
from forklab_widgets import experiments, snippets
from forklab_widgets.experiments import BRIEF, Sweep
from forklab_widgets.jobs import Job, Status
from forklab_widgets.outline import Row
from forklab_widgets.results import Allowed, Results


@dataclass(frozen=True, eq=False)
class View:
    """A graph on a target under some pins, and how far its tree is open. Undo goes back by one of these."""

    pins: dict[str, KnobValue]
    top: Row
    allowed: Allowed

    @property
    def root(self) -> Fork:
        assert self.top.fork
        return self.top.fork


@dataclass(frozen=True, eq=False)
class Selection:
    """A row of the tree. `leaf` names a leaf below it that the tree does not offer."""

    row: Row
    leaf: Choices | None = None
    plans: dict[object, Plan] = field(default_factory=dict)


class Session(traitlets.HasTraits):
    """Panels that share a session stay in step. Its traits say what changed: `session.observe(...)`."""

    view: View = traitlets.Any()  # type: ignore[assignment]
    selection: Selection = traitlets.Any()  # type: ignore[assignment]
    reference: Plan | None = traitlets.Any()  # type: ignore[assignment]
    swept: Sweep | None = traitlets.Any()  # type: ignore[assignment]
    status: Status = traitlets.Any(Status())  # type: ignore[assignment]
    revision = traitlets.Int()  # counts changes to the measurements

    def __init__(
        self,
        graph: Graph | str,
        target: str | targets.Target | None = None,
        pins: Choices | str | None = None,
        *,
        peers: str | Sequence[str] | None = None,
        timing: Timing = BRIEF,
    ) -> None:
        super().__init__()
        if not isinstance(timing, Timing):
            raise MeasureError(f"timing must be a Timing, not {timing!r}")
        self.timing = timing
        self.results = Results([peers] if isinstance(peers, str) else peers, timing.mode, self._note_results)
        self.meter = Meter()
        self._history: list[View] = []
        self._job: Job | None = None
        self._is_closed = False
        self._listed: tuple[object, list[Measurement]] = (None, [])
        self._planning, self._starting = threading.Lock(), threading.Lock()
        self._show(_view(graph, target, pins))
        weakref.finalize(self, self.meter.close)

    # What is being explored.

    @property
    def graph(self) -> Graph:
        return self.view.root.graph

    @property
    def target(self) -> targets.Target:
        return self.view.root.target

    @property
    def pins(self) -> dict[str, KnobValue]:
        return dict(self.view.pins)

    @property
    def title(self) -> str:
        return f"{self.graph.name or 'graph'} on {self.target}"

    def pin(self, pins: Choices | str | None = None, /, **more: KnobValue | None) -> Self:
        """Add pins; None removes one. An illegal pin raises, and changes nothing."""
        return self.switch(pins=self.pins | dict(as_choices(pins)) | more)

    def pin_selection(self) -> Self:
        """Pin each choice on the way to the selected row."""
        is_alone = [len(each.names) for each in self.node.schedules] == [1]
        chosen = {
            qualify("" if is_alone else fork.kernel, fork.key): fork.value
            for row in self.selection.row.path
            if (fork := row.fork) and fork.key and row.is_legal
        }
        return self.pin(chosen)

    def switch(
        self, graph: Graph | str | None = None, target: str | None = None, pins: Choices | str | None = None
    ) -> Self:
        """Change any of the three. Pins carry over to another graph or target unless they are given."""
        view = _view(graph or self.graph, target or self.target, self.pins if pins is None else pins)
        if (view.root.graph, view.root.target, view.pins) != (self.graph, self.target, self.pins):
            self._history.append(self.view)
            self._show(view)
        return self

    def open_kernel(self, name: str) -> Self:
        """Explore one kernel of the selected plan as a graph of its own."""
        decision = next((each for each in self.plan.decisions if name in each.schedules.names), None)
        if decision is None:
            raise PinError(f"the plan has no kernel {name!r}")
        region = decision.schedules.region
        graph = Graph(
            *region.graph.outputs, inputs=region.graph.inputs, name=f"{name} of {self.graph.name or 'graph'}"
        )
        fuse = {qualify(region.name, "FUSE"): decision.schedules.fuse} if decision.schedules.fuse else {}
        return self.switch(graph, pins=fuse).select(decision.leaf)

    @property
    def can_undo(self) -> bool:
        return bool(self._history)

    def undo(self) -> Self:
        if self._history:
            self._show(self._history.pop())
        return self

    def _show(self, view: View) -> None:
        with self.hold_trait_notifications():
            self.view, self.selection = view, Selection(view.top)
            if not self.is_busy:
                self.status = Status()

    # What is selected.

    @property
    def node(self) -> Fork:
        return self.selection.row.node

    @property
    def is_leaf(self) -> bool:
        return self.node.is_leaf or self.selection.leaf is not None

    def select(self, choice: Row | Plan | Measurement | Choices | str) -> Self:
        """A row, the leaf of a plan or a measurement, or the leaf that is picked under some pins."""
        if isinstance(choice, Row):
            self.selection = Selection(choice)
            return self
        if isinstance(choice, Measurement) and choice.is_peer:
            raise PinError(f"{choice.name} is a baseline, not a leaf of the tree")
        if not isinstance(choice, Plan | Measurement):
            choice = compile(self.graph, self.target, self.pins | dict(as_choices(choice)))
        row = self.view.top.reveal(choice.pins)
        self.selection = Selection(row, None if row.node.pins == choice.pins else choice.pins)
        return self

    @property
    def plan(self) -> Plan:
        """The selected leaf. For a branch it is the fastest measured below it, or else the policies' pick."""
        selection, measured = self.selection, self.measurement
        pins, node = selection.leaf or (measured.pins if measured else None), selection.row.node
        key = frozenset(pins.items()) if pins and not node.is_leaf else None
        with self._planning:
            if key not in selection.plans:
                selection.plans[key] = (
                    compile(node.graph, node.target, pins, environment=False) if key else node.compile()
                )
            return selection.plans[key]

    def compare(self, other: Plan | None = None) -> Self:
        """Hold the selected leaf, or another plan. The code of each later selection is shown against it."""
        self.reference = other or self.plan
        return self

    # What is known.

    @property
    def measurements(self) -> list[Measurement]:
        """The leaves that the pins allow: fastest first, failures last."""
        view, revision = self.view, self.revision
        key, leaves = self._listed
        if key != (view, revision):  # every panel asks, at every change
            known = self.results.of(view.root.graph, view.root.target)
            leaves = [each for each in known if not each.is_peer and each.pins in view.allowed]
            self._listed = ((view, revision), leaves)
        return list(leaves)

    @property
    def baselines(self) -> list[Measurement]:
        return [each for each in self.results.of(self.graph, self.target) if each.is_peer]

    @property
    def measurement(self) -> Measurement | None:
        """The selected leaf's, or the fastest below the selected branch."""
        selection = self.selection
        if selection.leaf:
            return next(
                (each for each in self.results.of(self.graph, self.target) if each.pins == selection.leaf),
                None,
            )
        below = selection.row.among(self.measurements)
        return next((each for each in below if each.samples or selection.row.node.is_leaf), None)

    def _note_results(self) -> None:
        self.revision += 1

    # Work in the background. Each call returns at once; `wait` blocks.

    @property
    def can_measure(self) -> bool:
        return bool(backends.devices_for(self.target))

    @property
    def is_busy(self) -> bool:
        return self._job is not None and self._job.is_running

    def measure(self, leaves: int = 12) -> Self:
        """The selected leaf, or this many unmeasured leaves of the selected branch."""
        if not (isinstance(leaves, int) and leaves > 0):
            raise MeasureError(f"leaves must be a whole number above 0, not {leaves!r}")
        if self.is_leaf:
            plan = self.plan
            return self._start(lambda job: experiments.measure_leaf(job, self.results, plan, self.timing))
        branch = self.node
        return self._start(
            lambda job: experiments.measure_branch(job, self.results, branch, leaves, self.timing)
        )

    def measure_plan(self) -> Self:
        """The one leaf that `plan` stands for, whatever is selected."""
        return self.select(self.plan).measure()

    def tune(self, seconds: float = 10) -> Self:
        """Search all that the pins allow."""
        root, pins = self.view.root, self.pins
        return self._start(
            lambda job: experiments.run_tuner(job, self.results, root, pins, seconds, self.timing)
        )

    def sweep(self, along: str | Callable[[int], Graph], steps: Sequence[KnobValue] | None = None) -> Self:
        """Vary a knob, a size of the workload such as "M", or the argument of a graph-making function."""
        plan = self.plan
        point = experiments.sweep_points(plan, along)
        if steps is None and isinstance(along, str):
            steps = experiments.default_steps(plan, along)
        if steps is None or not 1 <= len(steps) <= experiments.MOST_STEPS:
            raise MeasureError(f"a sweep takes from 1 to {experiments.MOST_STEPS} values")
        sweep = Sweep(self.title, along if isinstance(along, str) else "size", list(steps))
        self._start(lambda job: experiments.run_sweep(job, self.results, sweep, point, self.timing))
        self.swept = sweep
        return self

    def warm_up(self) -> threading.Thread:
        """Start the worker, and have it prepare the reference and the baselines before the first click."""

        def prepare() -> None:
            experiments.warm_up(self.meter, self.results, self.view.root)
            if self._is_closed:  # while the worker was starting
                self.meter.close()

        thread = threading.Thread(target=prepare, name="forklab warm-up", daemon=True)
        thread.start()
        return thread

    def stop(self) -> Self:
        if self._job:
            self._job.stop()
        return self

    def wait(self, seconds: float | None = None) -> Self:
        """Until the job ends. If it failed, this raises its error."""
        if self._job:
            self._job.wait(seconds)
        return self

    def close(self) -> None:
        """Stop any job and end the worker. The measurements stay in the store."""
        self._is_closed = True
        self.stop()
        self.meter.close()

    def _start(self, work: Callable[[Job], str]) -> Self:
        if self._is_closed:
            raise MeasureError("this session is closed")
        if not self.can_measure:
            raise DeviceError(f"no device here runs {self.target}; its code can be read, but not timed")
        with self._starting:
            if self.is_busy:
                raise MeasureError("a job is running: wait for it, or stop it")
            self._job = Job(work, self.meter, lambda status: setattr(self, "status", status))
        return self

    # Taking it elsewhere.

    def snippets(self, *, leaf: bool = True) -> dict[str, str]:
        """The selected leaf, or else only the pins, as "python", "environment", "command" and "profiler"."""
        return snippets.snippets(
            self.graph, self.target, snippets.exact_pins(self.plan) if leaf else self.pins
        )

    def add_to_report(self, path: str | Path = "report.toml") -> str:
        """Add the selected leaf to a report's spec. Returns the name of its row."""
        return add_to_spec(path, self.plan)

    def save_golden(self, path: str | Path | None = None) -> Path:
        """Make the selected leaf the one that later compiles of this graph pick. Returns the file."""
        measured = self.results.find(self.plan)
        if not (measured and measured.samples and self.can_measure):
            raise MeasureError("a golden must be verified and timed on this machine: measure the leaf first")
        return save_golden(self.plan, measured, path)


def _view(graph: Graph | str, target: str | targets.Target | None, pins: Choices | str | None) -> View:
    root = forks(workload(graph) if isinstance(graph, str) else graph, target, pins)
    # In their canonical spelling, and without those that variables such as FORKLAB_STAGE add.
    given = {qualify(pin.kernel, pin.key): pin.value for pin in root.space.pins if pin.source == Pin.source}
    top = Row(root)
    top.open_a_little()
    return View(given, top, Allowed(root.space))
