"""The devices that one study measures on: all of one model, here or on a Ray cluster."""

from __future__ import annotations

import queue
from collections.abc import Sequence
from typing import Protocol

from forklab import backends
from forklab.errors import DeviceError
from forklab.measure import Measurement, Meter, StoppedError
from forklab.measure.api import meter_for
from forklab.measure.meter import Job
from forklab.targets import Target
from forklab.tune.store import Setting


class Member(Protocol):
    def run(self, job: Job) -> list[Measurement]: ...


class MemberLostError(DeviceError):
    """A remote device has gone, through no fault of the kernel that it was given."""


class Fleet:
    def __init__(self, target: Target, name: str, members: Sequence[Member]) -> None:
        self.target, self.members = target, list(members)
        self.setting = Setting(name, backends.compiler(target))
        self._is_closed = False
        self._idle: queue.SimpleQueue[Member | None] = queue.SimpleQueue()
        for member in members:
            self._idle.put(member)

    @staticmethod
    def local(target: Target, wanted: Sequence[int | str | Meter] | None) -> Fleet:
        """The meter of each wanted device, or of each that is like the first. They outlive the study."""
        present = backends.devices_for(target) or [backends.find_device(target)]  # which raises
        wanted = wanted or [each.index for each in present if each.name == present[0].name]
        meters = list(dict.fromkeys(meter_for(target, each) for each in wanted))
        first, *others = (backends.find_device(target, each.device) for each in meters)
        if unlike := [each for each in others if each.name != first.name]:
            raise DeviceError(f"times from {first} and {unlike[0]} cannot be compared: tune on each in turn")
        return Fleet(target, first.name, meters)

    def __len__(self) -> int:
        return len(self.members)

    def run(self, job: Job) -> list[Measurement]:
        """The whole job on the next free device, and on another if that one is lost."""
        while member := self._idle.get():
            try:
                if self._is_closed:
                    raise StoppedError("the study has ended")
                return member.run(job)
            except MemberLostError:
                self.members.remove(member)
                member = None
            finally:
                if member or not self.members:
                    self._idle.put(member)
        self._idle.put(None)  # for the other threads that wait
        raise MemberLostError("every device of the study is lost; what was measured is in the store")

    def close(self) -> None:
        """Jobs that have not begun are refused."""
        self._is_closed = True
