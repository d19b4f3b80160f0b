"""How graphs, trees, plans, measurements and studies look in a notebook. None needs a script or a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from functools import singledispatch

from markupsafe import Markup
from matplotlib.ticker import EngFormatter

from forklab.engines.plan import Plan
from forklab.engines.tree import Fork
from forklab.graph import Graph
from forklab.measure import Measurement
from forklab.report import figures
from forklab.report.bounds import Bound
from forklab.report.figures import duration
from forklab.report.figures.times import short_keys
from forklab.report.markup import CSS, chips, joined, listing, note, picture, table, tag
from forklab.report.recordings import provenance
from forklab.targets import Target
from forklab.tune.study import Study

MOST_ROWS = 12


def page(subject: object) -> str:
    return framed(body(subject))


def framed(content: Markup) -> str:
    return f"<style>{CSS}</style>{tag('div.forklab', content)}"


@singledispatch
def body(subject: object) -> Markup:
    return tag("pre", repr(subject))


@body.register
def _graph(graph: Graph) -> Markup:
    work = f"{EngFormatter('FLOP', 1)(graph.flops)} in products, " if graph.flops else ""
    facts = f"{work}at least {EngFormatter('B', 1)(graph.bytes)} moved"
    return joined(
        [tag("p", tag("b", graph.name or "Graph"), " ", _faint(facts)), listing(str(graph), "graph")]
    )


@body.register
def _fork(fork: Fork) -> Markup:
    """Forced forks are passed over, down to the first that offers a choice."""
    while len(fork.children) == 1:
        fork = fork.children[0]
    if fork.reason or fork.is_leaf:
        state = tag("span.fl-bad", f"Illegal: {fork.reason}") if fork.reason else tag("b", "Leaf")
        return tag("p", state, " ", chips(fork.knobs))
    options = sorted(fork.options, key=lambda each: bool(each.reason))
    rows = [
        (
            tag("span.fl-mono.fl-faint" if each.reason else "span.fl-mono", each.label),
            structural_badge(each),
            _faint(each.reason) if each.reason else _leaf_count(each),
        )
        for each in options[:MOST_ROWS]
    ]
    heading = tag("p", tag("b", f"{fork.next_key} fork of {options[0].kernel}"), " ", chips(fork.knobs))
    return joined([heading, table(["option", "", "below it"], rows), _more(options)])


@body.register
def _plan(plan: Plan) -> Markup:
    gates = tag("span.fl-bad", f" Precision is traded by {', '.join(plan.gates)}.") if plan.gates else None
    rows = []
    for kernel in plan.kernels[:MOST_ROWS]:
        launch = kernel.source.launch
        threads = "" if plan.target.backend == "cpu" else f" x {launch.threads}"
        rows.append((tag("span.fl-mono", kernel.name), f"{launch.blocks}{threads}", chips(kernel.knobs)))
    heading = tag("p", tag("b", f"Plan for {plan.target}"), " ", _faint(plan.graph.name), gates)
    return joined([heading, table(["kernel", "blocks", "knobs"], rows), _more(plan.kernels)])


@body.register
def _measurement(measured: Measurement) -> Markup:
    knobs = {short: measured.pins[key] for key, short in short_keys(measured.pins).items()}
    if not measured.samples:
        outcome = tag("b.fl-good" if measured.ok else "b.fl-bad", measured.status)
        return tag("p", outcome, " ", measured.reason, " ", chips(knobs))
    heading = tag("p", tag("b", f"{measured.name}: {duration(measured.rank)}"), " ", chips(knobs))
    return joined([heading, picture(figures.history(measured)), note(conditions(measured))])


@body.register
def _study(study: Study) -> Markup:
    failed = sum(not each.ok for each in study.measurements)
    counts = f"{len(study.measurements)} candidates in {study.seconds:.1f} s, {failed} failed"
    if study.resumed:
        counts += f", {study.resumed} known from earlier runs"
    if study.interrupted:
        counts += ", stopped early"
    whole = sorted((each for each in study.measurements if not each.part), key=lambda each: each.rank)
    leaders = list(study.finalists or whole[:5])
    return joined(
        [
            tag("p", tag("b", f"Study of {study.best.graph.name or 'a graph'}"), " ", _faint(counts)),
            tag("p", verdict(study.best.graph, study.best.target, study.measurement)),
            picture(figures.distributions(leaders, highlight=leaders[0])) if leaders else None,
            note(provenance(leaders)),
            body(study.best),
        ]
    )


def conditions(measured: Measurement) -> str:
    """What a reader needs to trust one time."""
    parts = [
        provenance([measured]),
        f"{measured.timing.mode} cache" if measured.timing else "",
        f"spread {measured.rel_iqr:.1%} of the median" if measured.samples else "",
        "" if measured.error is None else f"verified, using {measured.error:.0%} of the tolerance",
        *(flag for flag in measured.flags if flag != "recorded"),
    ]
    return "; ".join(filter(None, parts)) + "."


def verdict(
    graph: Graph, target: Target, measured: Measurement | None, peers: Sequence[Measurement] = ()
) -> str:
    """What bounds the graph on this chip, how far a kernel is from that, and how it stands to its peers."""
    bound = Bound.of(graph, target)
    cause = {
        "memory": f"moving {EngFormatter('B', 1)(graph.bytes)}",
        "arithmetic": EngFormatter("FLOP", 1)(graph.flops),
        "launch": "starting a kernel",
    }[bound.limit]
    text = f"Bound by {bound.limit} ({cause}): at nominal rates the floor is {duration(bound.floor_us)}."
    if measured is None or not measured.samples:
        return text
    text += f" The leaf takes {duration(measured.rank)}, {measured.rank / bound.floor_us:.2f}x the floor"
    if peer := min((each for each in peers if each.samples), key=lambda each: each.rank, default=None):
        text += f", and runs at {peer.rank / measured.rank:.2f}x the speed of {peer.name}"
    return text + "."


def structural_badge(fork: Fork) -> Markup | None:
    return (
        tag("span.fl-badge", "structural", title="changes which kernels exist") if fork.structural else None
    )


def _leaf_count(fork: Fork) -> str:
    return "1 leaf" if fork.is_leaf else f"about {rough(fork.estimated_leaves())} leaves"


def rough(count: int) -> str:
    """Two digits of an estimate. A model's tree can have more leaves than a float can count."""
    digits = len(str(count))
    if digits > 9:
        return f"10^{digits - 1}"
    return EngFormatter(sep="")(round(count, 2 - digits))


def _faint(text: object) -> Markup:
    return tag("span.fl-faint", text)


def _more(rows: Sequence[object]) -> Markup | None:
    return note(f"and {len(rows) - MOST_ROWS} more") if len(rows) > MOST_ROWS else None
