"""Verdicts, tables and pages, on reports whose times are made up here."""

import copy
import csv
import random
import re

import pytest

import forklab as fl
from forklab.cli import main
from forklab.report import pages, table
from forklab.report.data import VERSION, Contender, Kernel, Outcome, Report, Settings
from forklab.report.spec import new_row
from forklab.report.verdicts import judge


def contender(name, times, status="converged"):
    common = {"is_peer": name != "forklab", "device": "card", "timing": fl.Timing()}
    samples = [(time,) * 3 if status == "converged" else () for time in times]
    return Contender(name, [fl.Measurement(name, status, samples=each, **common) for each in samples])


def row(name="a", ours=(10, 10.1, 9.9), **peers):
    made = new_row(fl.workload("gemm.8x8x8"), name)
    peers = [contender(peer, times) for peer, times in (peers or {"eager": (20, 20, 20)}).items()]
    kernel = Kernel("k_linear", "matmul", {"WORK": "w2x2"}, "text")
    made.outcome = Outcome("2030-01-01", {"device": "card"}, kernels=[kernel], peers=peers)
    made.outcome.ours = contender("forklab", ours)
    return made


def report(*rows):
    return Report(version=VERSION, title="t", settings=Settings(), rows=list(rows))


def verdict_on(after, **options):
    return fl.report.compare(report(row()), report(after), **options).rows[0]


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        (row(ours=(10.2, 10.1, 10.3)), "reproduced"),
        (row(ours=(11, 11.1, 10.9)), "slower"),
        (row(ours=(9, 9.1, 8.9)), "faster"),
        (row(ours=(8, 10, 13)), "inconclusive"),
        (row(ours=(10.5, 10.6, 10.4)), "inconclusive"),  # on the tolerance itself
        (row(ours=(20,), eager=(20,)), "inconclusive"),  # one round says nothing about noise
        (row(ours=(12, 13.1, 13.9), eager=(24, 26, 28)), "reproduced"),  # the whole card drifted
        (row(ours=(12, 12.1, 11.9), other=(1, 1, 1)), "slower"),  # no peer in common: raw times
    ],
)
def test_verdicts(after, expected):
    assert verdict_on(after).verdict == expected


def test_the_tolerance_is_the_users():
    assert verdict_on(row(ours=(11, 11.1, 10.9)), tolerance=0.2).verdict == "reproduced"
    with pytest.raises(fl.ReportError, match="0.05 for 5%"):
        verdict_on(row(), tolerance=5)


@pytest.mark.parametrize("noise", [0.005, 0.01, 0.05, 0.3])
def test_a_plan_against_itself_is_a_tie_at_least_95_times_in_100(noise):
    draw = random.Random(0)

    def rounds():
        return [draw.lognormvariate(0, noise) for _ in range(3)]

    found = [judge(rounds(), rounds(), 0.05)[0] for _ in range(2000)]
    ties = found.count("reproduced") + found.count("inconclusive") * (noise > 0.01)
    assert ties >= 0.95 * len(found)


def test_unlike_conditions_are_not_comparable():
    other_graph, gated, warm, elsewhere = row(), row(), row(), row()
    other_graph.graph = new_row(fl.workload("gemm.8x8x16")).graph
    gated.outcome.gates = ["TF32"]
    for changed, field, value in ((warm, "timing", fl.Timing(rotating=0)), (elsewhere, "device", "other")):
        vars(changed.outcome.ours.rounds[0])[field] = value
    for changed, word in ((other_graph, "graph"), (gated, "TF32"), (warm, "warm"), (elsewhere, "other")):
        found = verdict_on(changed)
        assert (found.verdict, word in found.notes[0]) == ("not comparable", True)


def test_changed_source_and_environment_are_named():
    after = row()
    after.outcome.kernels[0].source = "other text"
    after.outcome.environment["driver"] = "600"
    comparison = fl.report.compare(report(row()), report(after))
    assert comparison.rows[0].notes == ["source differs"]
    assert comparison.environment == ["driver: none -> 600"]


def test_a_slower_failed_or_missing_row_sets_the_exit_status(tmp_path, capsys):
    wrong, unrun = row(), row()
    wrong.outcome.ours.rounds[1] = fl.Measurement("forklab", "wrong", "element 3 is off")
    unrun.outcome = None
    cases = [
        ("reproduced", row(), 0),
        ("faster", row(ours=(5, 5, 5)), 0),
        ("slower", row(ours=(12, 12, 12)), 1),
        ("failed", wrong, 1),
        ("missing", unrun, 1),
        ("missing", row("b"), 1),
    ]
    report(row()).save(tmp_path / "a.json")
    for word, after, status in cases:
        report(after).save(tmp_path / "b.json")
        assert main(["compare", str(tmp_path / "a.json"), str(tmp_path / "b.json")]) == status
        assert word in capsys.readouterr().out


def test_the_summary_is_over_each_rows_best_peer_and_owns_up_to_gaps():
    fast = row("fast", (10,), eager=(80,), compile=(40,))
    slow = row("slow", (10,), eager=(2.5,))
    slow.outcome.peers.append(contender("compile", (1,), "wrong"))
    slow.versus = "fast"
    failed = row("failed")
    failed.outcome.ours = contender("forklab", (1,), "wrong")
    made = report(fast, slow, failed)
    summary = table.summary(made)
    assert summary["speedup over the best peer"] == "1.00x (2 of 3 rows)"
    assert summary["worst row"] == "0.25x (slow)"
    lines = table.lines(made)
    assert (lines[1].untimed_peers, lines[1].versus_speedup) == ("compile", 1.0)
    assert lines[2].forklab_us is None


def test_names_stay_text_and_pages_need_nothing_else(tmp_path):
    name = '=1+1,"<script>alert(1)</script>$\\frac$'
    made = report(row(name), row("b"))
    made.title = made.rows[0].outcome.kernels[0].source = name
    comparison = fl.report.compare(made, copy.deepcopy(made), made, output=tmp_path / "trend.html")
    trend = (tmp_path / "trend.html").read_text(encoding="utf-8")
    assert trend.count("<img") == 2
    for page in (pages.report_page(made, comparison), trend, made._repr_html_(), comparison._repr_html_()):
        assert "<script" not in page and "&lt;script&gt;" in page
        assert all(link.startswith(("#", "data:")) for link in re.findall(r'(?:src|href)="([^"]*)', page))
    table.write_csv(made, tmp_path / "a.csv")
    with (tmp_path / "a.csv").open(newline="") as file:
        first = next(csv.DictReader(file))
    assert (first["name"], first["speedup"], first["eager_us"]) == (f"'{name}", "2", "20")
