"""A study on a real Ray cluster, started here on loopback with CPU workers."""

import math

import pytest
from faulty_engine import BODY, doubling, only_doubler
from toy_engines import plugins  # noqa: F401

import forklab as fl
from forklab.tune import finals


@pytest.fixture
def ray(fresh_home, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))  # where Ray keeps the token that guards the cluster
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # which keeps every service on loopback
    import ray

    assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER
    # With the dashboard and the statistics both off, this process would still ask clouds' metadata addresses.
    monkeypatch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
    ray.init("local", num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=80 << 20)
    try:
        assert [each["NodeManagerAddress"] for each in ray.nodes()] == ["127.0.0.1"]
        yield ray
    finally:
        ray.shutdown()


def test_a_lost_workers_candidates_go_to_the_other(ray, plugins, monkeypatch):  # noqa: F811
    from forklab.tune.ray_fleet import RayMember

    only_doubler(monkeypatch, "slow", "half", "plain")
    brief = fl.Timing(warmup_time=1, measure_time=5, max_measure_time=5)
    monkeypatch.setattr(finals, "final_timing", lambda seconds: brief)
    run, members, killed = RayMember.run, set(), []

    def run_and_lose_one(member, job):
        members.add(member)
        if job.entries and not killed:
            killed.append(member)
            ray.kill(member.actor)
        return run(member, job)

    monkeypatch.setattr(RayMember, "run", run_and_lose_one)
    with pytest.warns(match="Ray worker is lost"):
        study = fl.tune(doubling(), "cpu", seconds=math.inf, ray="auto")
    assert len(members) == 2 and sorted(each.ok for each in study.measurements) == [False, True, True]
    assert study.best.knobs[BODY.name] == "plain" and len(study.finalists) == 2
