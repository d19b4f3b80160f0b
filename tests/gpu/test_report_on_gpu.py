import forklab as fl
from forklab import backends
from forklab.report.precompile import precompile


def test_a_report_reruns_with_the_same_source(tmp_path):
    report = fl.report("gemm.512x512x512", tmp_path / "first", peers=["eager"], milliseconds=20)
    assert report.rows[0].median_us and "eager" in report.rows[0].peers
    (verdict,) = fl.report.rerun(tmp_path / "first.json", tmp_path / "second").rows
    assert (verdict.baseline, verdict.notes) == ("eager", []) and verdict.interval


def test_timing_finds_a_precompiled_peer_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    graph, device = fl.workload("softmax.64x1024"), backends.devices()[0]
    precompile([(graph, "compile")], device)
    cached = set(tmp_path.glob("fxgraph/*/*"))
    with fl.measure.Meter(device.label) as meter:
        (result,) = fl.compare([], ["compile"], None, graph=graph, device=meter)
    assert result.ok, result
    assert cached and set(tmp_path.glob("fxgraph/*/*")) == cached
