"""Which pins bind which kernels, and what to say when one cannot be realised."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

from forklab.engines.schedules import Schedules
from forklab.errors import EngineError, PinError
from forklab.knobs import KnobValue
from forklab.knobs.knob import family
from forklab.knobs.pins import Pin, distance, kind

MOST_NEAREST = 3


def strongest(pins: Sequence[Pin]) -> list[Pin]:
    """One pin for each key, given pins in order of precedence."""
    winners: dict[str, Pin] = {}
    for pin in pins:
        winners.setdefault(pin.key, pin)
    return list(winners.values())


def under(free: Schedules, pins: Sequence[Pin]) -> Schedules:
    return free.narrowed({pin.key: pin.value for pin in strongest(pins)})


@lru_cache(maxsize=1024)
def applicable(free: Schedules, pins: tuple[Pin, ...]) -> tuple[Pin, ...]:
    """Of the bare pins and those that name a kernel, the ones that bind it.

    A bare pin binds a kernel that has its knob, if the value is legal there or of a kind offered there.
    """
    context = free  # the engine and the gates decide which other knobs and values exist
    kept = []
    for pin in sorted(pins, key=lambda each: _place(free, each)):
        if pin.key == "ENGINE" or _is_gate(free, pin):
            is_shadowed = pin.key in context.pins
            if pin.kernel or is_shadowed or _fits(context, pin):
                kept.append(pin)
                context = context if is_shadowed else under(context, [pin])
        elif pin.kernel or context.takes(pin.key):
            kept.append(pin)
    others = [pin for pin in kept if pin.key not in context.pins]
    if under(context, others).problem():
        foreign = {pin for pin in others if not pin.kernel and not _suits(context, pin)}
        kept = [pin for pin in kept if pin not in foreign]
    return tuple(pin for pin in pins if pin in kept)


def _is_gate(free: Schedules, pin: Pin) -> bool:
    return free.catalog.knobs[family(pin.key)].gate


def _place(free: Schedules, pin: Pin) -> int:
    """The engine first, then the gates, then the order of the schema."""
    if pin.key == "ENGINE" or _is_gate(free, pin):
        return -2 if pin.key == "ENGINE" else -1
    return list(free.catalog.knobs).index(family(pin.key))


def _fits(context: Schedules, pin: Pin) -> bool:
    if pin.key == "ENGINE":
        return any(engine.name == pin.value for engine, _ in context.engines)
    return context.takes(pin.key) and not context.problem({pin.key: pin.value})


def _suits(context: Schedules, pin: Pin) -> bool:
    if not context.problem({pin.key: pin.value}):
        return True
    missing = set(kind(pin.value))
    for value in context.offered(pin.key):
        missing -= kind(value)
        if not missing:
            return True
    return False


def refusal(free: Schedules, name: str, pins: Sequence[Pin]) -> EngineError | PinError:
    """The error for a kernel that has no leaf under these pins. It blames the first pin that leaves none."""
    pins = sorted(strongest(pins), key=lambda each: _place(free, each))
    count = next((n for n in range(1, len(pins) + 1) if under(free, pins[:n]).problem()), 0)
    if not count or not free.engines:
        return EngineError(f"{name} cannot be built for {free.target}: {free.problem()}\n{free.region.graph}")
    culprit, earlier = pins[count - 1], pins[: count - 1]
    rule = under(free, pins[:count]).problem() or ""
    # A value that fits all the other pins is the better advice, but one of them may be wrong too.
    nearest = _nearest(under(free, earlier + pins[count:]), culprit) or _nearest(
        under(free, earlier), culprit
    )
    return pin_error(culprit, name, rule, nearest, earlier)


def pin_error(
    pin: Pin, name: str, rule: str, nearest: Sequence[KnobValue] = (), others: Sequence[Pin] = ()
) -> PinError:
    origin = "" if pin.source == Pin.source else f" (from {pin.source})"
    place = f" on {name}" if name and not pin.kernel else ""
    message = f"{pin}{origin} cannot be realised{place}{company(others)}: {rule}"
    if nearest:
        message += f". Nearest legal values: {', '.join(str(each) or repr(each) for each in nearest)}"
    return PinError(message, rule, pin.key, tuple(nearest))


def company(pins: Sequence[Pin]) -> str:
    spelled = [str(pin) for pin in pins if pin.value != ""]
    return f" with {', '.join(spelled)}" if spelled else ""


def _nearest(context: Schedules, pin: Pin) -> list[KnobValue]:
    if context.problem():
        return []
    default = context.catalog.knobs[family(pin.key)].default
    candidates = dict.fromkeys([*context.offered(pin.key), *_smaller(pin.value)])
    ordered = sorted(candidates, key=lambda value: distance(value, pin.value))
    if _is_gate(context, pin):
        ordered = [default]
    legal = (value for value in ordered if not context.problem({pin.key: value}))
    return list(itertools.islice(legal, MOST_NEAREST))


def _smaller(value: KnobValue) -> Iterator[KnobValue]:
    """The value with one of its counts lowered, since a pin is most often simply too large."""
    for count in re.finditer(r"\d{1,9}", value) if isinstance(value, str) else ():
        for lower in {int(count[0]) - 1, int(count[0]) // 2} - {-1, 0, 1}:
            yield f"{count.string[: count.start()]}{lower}{count.string[count.end() :]}"
