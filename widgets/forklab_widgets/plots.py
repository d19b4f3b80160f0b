"""The panels that plot times."""

from __future__ import annotations

from collections.abc import Sequence

from markupsafe import Markup

from forklab.knobs import KnobValue
from forklab.measure import Measurement
from forklab.report import displays, figures, recordings
from forklab.report.figures import duration
from forklab.report.markup import joined, note, picture, table, tag
from forklab_widgets import experiments
from forklab_widgets.experiments import Sweep
from forklab_widgets.panel import Panel, dropdown
from forklab_widgets.session import Session

MOST_LEAVES = 6  # in one plot
_NOTHING = Measurement("", "")  # highlights no row


def nothing_measured(session: Session) -> Markup:
    what = "This leaf" if session.is_leaf else "This branch"
    if session.can_measure:
        return tag("p.fl-empty", f"{what} is not measured yet. Press Measure, or click a leaf.")
    return tag("p.fl-empty", f"{what} was not recorded, and no device here runs {session.target}.")


class Distributions(Panel):
    """The selected leaf among the fastest and beside the baselines, then its samples over time."""

    def draw(self) -> Markup:
        session = self.session
        chosen, peers = session.measurement, session.baselines
        leaves = [each for each in session.measurements if each.samples][:MOST_LEAVES]
        if chosen and not any(each is chosen for each in leaves):
            leaves = [*leaves[: MOST_LEAVES - 1], chosen]
        shown = sorted([*leaves, *peers[:3]], key=lambda each: each.rank)
        return joined(
            [
                tag("p", displays.verdict(session.graph, session.target, chosen, peers)),
                None if chosen else nothing_measured(session),
                picture(figures.distributions(shown, highlight=chosen or _NOTHING)) if shown else None,
                self._details(chosen) if chosen else note(recordings.provenance(shown)),
            ]
        )

    def _details(self, chosen: Measurement) -> Markup:
        if not chosen.samples:
            return tag("p.fl-bad", f"{chosen.status}: {chosen.reason}")
        is_stale = self.session.results.is_stale(self.session.plan)
        return joined(
            [
                note(displays.conditions(chosen), " Its source has changed since." if is_stale else None),
                tag("h4", "Samples over time"),
                picture(figures.history(chosen)),
            ]
        )


class Analysis(Panel):
    """The roofline, and each knob's effect."""

    def draw(self) -> Markup:
        session = self.session
        leaves, chosen = session.measurements, session.measurement
        shown = [*leaves[:40], *session.baselines, *([chosen] if chosen else [])]
        effects = note("Measure two leaves or more to see what each knob does.")
        if sum(bool(each.samples) for each in leaves) > 1:
            effects = joined(
                [
                    note("A dot for each leaf that has the value. Other knobs are not held."),
                    picture(figures.knob_effects(leaves)),
                ]
            )
        roofline = figures.roofline(session.graph, session.target, shown, highlight=chosen)
        origin = note(recordings.provenance(shown))
        return joined(
            [tag("h4", "Roofline"), picture(roofline), tag("h4", "Each knob's effect"), effects, origin]
        )


class Sweeps(Panel):
    """One size or knob varied, with the rest held."""

    watches = ("selection", "revision", "swept", "status")
    along = typed = ""
    _shown: Sweep | None = None

    def draw(self) -> Markup:
        plan = self.session.plan
        choices = experiments.sweepable(plan)
        if not choices:
            return note("This graph has no size in its name and no knob to vary.")
        sweep = self.session.swept
        if sweep and sweep is not self._shown and sweep.along in choices:  # a script may have started it
            self._shown, self.along, self.typed = sweep, sweep.along, _listed(sweep.steps)
        self.along = self.along if self.along in choices else choices[0]
        form = tag(
            "form.fl-bar",
            dropdown("along", choices, self.along, "What to vary"),
            tag(
                "input",
                value=self.typed or _listed(experiments.default_steps(plan, self.along)),
                data_key=f"steps:{self.along}",
                aria_label="Values",
                spellcheck="false",
            ),
            tag("button", "Sweep", data_key="sweep"),
            data_action="sweep",
        )
        return joined([form, self._outcome()])

    def _outcome(self) -> Markup:
        sweep = self.session.swept
        if sweep is None:
            return note("Vary one size or knob of the selected leaf, with the rest held, to find cliffs.")
        done = list(zip(sweep.steps, sweep.ours, sweep.baselines, strict=False))
        series = {"forklab": [ours.median_us for _, ours, _ in done]}
        series["fastest baseline"] = [peer.median_us if peer else None for _, _, peer in done]
        rows = (
            (
                tag("span.fl-mono", str(step) or "''"),
                duration(ours.rank) if ours.samples else tag("span.fl-bad", f"{ours.status}: {ours.reason}"),
                f"{duration(peer.rank)} ({peer.name})" if peer else "",
                f"{peer.rank / ours.rank:.2f}x" if peer and ours.samples else "",
            )
            for step, ours, peer in done
        )
        flags = dict.fromkeys(flag for each in sweep.ours for flag in each.flags)
        chart = figures.lines(sweep.steps, series, along=sweep.along)
        return joined(
            [
                note("; ".join([sweep.title, *flags])),
                picture(chart),
                table([sweep.along, "forklab", "baseline", "speed-up"], rows),
            ]
        )

    def on_along(self, along: str) -> None:
        self.along, self.typed = along, ""

    def on_sweep(self, text: str) -> None:
        self.typed = text
        self.session.sweep(self.along, [each.strip("'\"") for each in text.replace(",", " ").split()])


def _listed(steps: Sequence[KnobValue]) -> str:
    return ", ".join(str(each) or "''" for each in steps)
