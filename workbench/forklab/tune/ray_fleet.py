"""A study's devices on a Ray cluster, one actor each. This only ever joins a cluster; it never starts one."""

from __future__ import annotations

from collections import Counter
from typing import Any

from forklab import backends, logs
from forklab.errors import DeviceError
from forklab.measure import Measurement, Meter
from forklab.measure.meter import Job
from forklab.targets import Target
from forklab.tune.fleet import Fleet, MemberLostError

try:
    import ray
except ImportError as error:
    raise DeviceError("tuning on a cluster needs Ray: install forklab's `ray` extra") from error

START_SECONDS = 60


class _Actor:
    """Measures through a worker process of its own, so a kernel's fault is never taken for a lost actor."""

    def __init__(self) -> None:
        self._meter = Meter()

    def device(self, target: Target) -> str | None:
        return next((each.name for each in backends.devices_for(target)), None)

    def run(self, job: Job) -> list[Measurement]:
        return self._meter.run(job)


class RayMember:
    def __init__(self, actor: Any) -> None:
        self.actor = actor

    def run(self, job: Job) -> list[Measurement]:
        try:
            results: list[Measurement] = ray.get(self.actor.run.remote(job))
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except ray.exceptions.RayError as error:
            logs.warn(f"a Ray worker is lost, and its candidate goes to another ({type(error).__name__})")
            raise MemberLostError(str(error)) from None
        return results

    def close(self) -> None:
        ray.kill(self.actor)


class RayFleet(Fleet):
    def close(self) -> None:
        super().close()
        for member in list(self.members):
            assert isinstance(member, RayMember)
            member.close()


def on_cluster(address: str, target: Target, most: int | None) -> Fleet:
    """An actor for each free GPU, or each free core, of the cluster's commonest model."""
    if not ray.is_initialized():
        if address == "local":  # Ray's word for starting a cluster
            raise DeviceError("forklab only joins a Ray cluster: start one, and give its address or 'auto'")
        try:
            ray.init(address=address)
        except (ConnectionError, ValueError) as error:
            raise DeviceError(f"no Ray cluster answers at {address!r}: {error}") from None
    is_host = target.backend == "cpu"
    free = int(ray.available_resources().get("CPU" if is_host else "GPU", 0))
    kind = ray.remote(num_cpus=int(is_host), num_gpus=int(not is_host))(_Actor)
    members = [RayMember(kind.remote()) for _ in range(min(free, most or free))]
    questions = {member.actor.device.remote(target): member for member in members}
    answered = []
    if questions:
        answered, _ = ray.wait(list(questions), num_returns=len(questions), timeout=START_SECONDS)
    names = {questions[each]: _answer(each) for each in answered}
    # CPU binaries are built for this machine's processor, so only its like can run them.
    usable = [backends.find_device(target).name] if is_host else [name for name in names.values() if name]
    name = Counter(usable).most_common(1)[0][0] if usable else ""
    alike = [member for member in members if names.get(member) == name]
    for member in set(members).difference(alike):
        member.close()
    if not alike:
        raise DeviceError(
            f"the Ray cluster has no free device that runs {target.name} and has forklab installed"
        )
    if len(alike) < len(members):
        logs.warn(
            f"left out {len(members) - len(alike)} of the cluster's devices, which are not a working {name}"
        )
    return RayFleet(target, name, alike)


def _answer(question: Any) -> str | None:
    try:
        name: str | None = ray.get(question)
    except ray.exceptions.RayError:
        return None
    return name
