"""Pins: how they are written, where they come from, and how alike two values are."""

from __future__ import annotations

import difflib
import itertools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache

from forklab import env, logs
from forklab.errors import KnobError, PinError
from forklab.knobs.knob import Choices, Knob, KnobValue, Written, suggestion

_SETTING = re.compile(r"""[\s,]*([^=,\s]+)\s*=[ \t]*(?:'([^']*)'|"([^"]*)"|([^,'"\n]*))[ \t\r]*(?:[,\n]|$)""")


@dataclass(frozen=True)
class Pin:
    kernel: str  # '' for a bare pin
    key: str
    value: KnobValue
    source: str = "the pins argument"

    def __str__(self) -> str:
        return label(qualify(self.kernel, self.key), self.value)


def qualify(kernel: str, key: str) -> str:
    return f"{kernel}:{key}" if kernel else key


def label(key: str, value: object) -> str:
    """`STAGE=d2/smem` or `RASTER=''`, as `parse_pins` reads it."""
    text = str(value)
    if re.fullmatch(r"""[^,'"\s]+""", text):
        return f"{key}={text}"
    return f'{key}="{text}"' if "'" in text else f"{key}='{text}'"


def format_pins(pins: Choices) -> str:
    """The text for `FORKLAB_KNOBS`."""
    return ",".join(label(key, value) for key, value in pins.items() if value is not None)


def parse_pins(text: str) -> dict[str, str]:
    """Reads `WORK=w2x2,k_linear:STAGE=d2/smem,RASTER=''`."""
    pins: dict[str, str] = {}
    text = text.rstrip(", \t\r\n")
    position = 0
    while position < len(text):
        match = _SETTING.match(text, position)
        if match is None:
            raise PinError(
                f"cannot read the pin {text[position:][:80]!r}: write KNOB=value, joined by commas"
            )
        key, value = match[1], Written(match[2] or match[3] or (match[4] or "").strip())
        if pins.setdefault(key, value) != value:
            raise PinError(f"{key} is pinned twice, to {pins[key]!r} and to {value!r}")
        position = match.end()
    return pins


def format_in_use(knobs: Mapping[str, KnobValue | None]) -> str:
    """Without the knobs that are unused or undecided."""
    return format_pins({key: value for key, value in knobs.items() if value not in ("", None)})


def as_choices(pins: Choices | str | None) -> Choices:
    """A `pins` argument, which may be text, as a mapping."""
    if not isinstance(pins, Mapping | str | None):
        raise PinError(f"pins must be a dict or text such as 'STAGE=d2/smem', not a {type(pins).__name__}")
    return parse_pins(pins) if isinstance(pins, str) else pins or {}


def knob_of(key: str, schema: Mapping[str, Knob]) -> Knob:
    """The knob that an unqualified key names."""
    name, has_step, step = key.partition("@")
    if name not in schema:
        raise KnobError(f"unknown knob {name!r}; {suggestion(name, schema)}")
    knob = schema[name]
    if has_step and step not in knob.steps:
        forms = " or ".join([name, *(f"{name}@{each}" for each in knob.steps)])
        raise KnobError(f"{key} names no step of a kernel; write {forms}")
    return knob


def read_pins(given: Choices | str | None, schema: Mapping[str, Knob], environment: bool) -> list[Pin]:
    """Every pin, checked and canonical, the strongest first. Within a source, a qualified pin is stronger."""
    found: dict[str, Pin] = {}
    for source, settings in _sources(given, schema, environment):
        try:
            written = as_choices(settings)
            for full_key in sorted(written, key=lambda each: ":" not in str(each)):
                if written[full_key] is not None and full_key not in found:
                    found[full_key] = _pin(str(full_key), written[full_key], schema, source)
        except KnobError as error:
            raise PinError(f"{error} (in {source})", rule=str(error)) from None
    return list(found.values())


def _sources(
    given: Choices | str | None, schema: Mapping[str, Knob], environment: bool
) -> Iterator[tuple[str, Choices | str | None]]:
    yield Pin.source, given
    if environment:
        keys = [*schema, *(f"{knob.name}@{step}" for knob in schema.values() for step in knob.steps)]
        for key in keys:
            if (text := env.knob(key)) is not None:
                yield env.knob_variable(key), {key: Written(text.strip().strip("'\""))}
        _warn_of_misspellings([env.knob_variable(key) for key in keys])
        yield "FORKLAB_KNOBS", env.knobs()


def _warn_of_misspellings(known: list[str]) -> None:
    for name in env.variables():
        if name not in known and (meant := difflib.get_close_matches(name, known, n=1, cutoff=0.9)):
            logs.warn(f"{name} pins nothing; did you mean {meant[0]}?")


def _pin(full_key: str, value: object, schema: Mapping[str, Knob], source: str) -> Pin:
    kernel, _, key = full_key.rpartition(":")
    knob = knob_of(key, schema)
    if kernel and is_global(key):
        raise KnobError(f"{key} holds for a whole plan, so it takes no kernel's name")
    checked = knob.check(value)
    if knob.deprecated and checked != knob.default:
        logs.warn(f"the knob {knob.name} is deprecated: {knob.description}")
    return Pin(kernel, key, checked, source)


def is_global(key: str) -> bool:
    return key.startswith("global.")


@lru_cache(maxsize=4096)
def kind(value: KnobValue) -> frozenset[str]:
    """A value's words without their counts: `w2x2` is of the kind of `w8x1`, and `t256` of another."""
    words = value.split("/") if isinstance(value, str) and value else []
    return frozenset(re.sub(r"\d+(x\d+)*", "", word) for word in words)


@lru_cache(maxsize=65536)
def distance(first: KnobValue, second: KnobValue) -> float:
    """How unlike two values are: the doublings between their counts, and more for each word not shared."""
    pairs = itertools.zip_longest(_counts(first), _counts(second), fillvalue=0.5)
    doublings = sum(abs(math.log2((one + 0.1) / (other + 0.1))) for one, other in pairs)
    return (first != second) + doublings + 2 * len(kind(first) ^ kind(second))


def _counts(value: KnobValue) -> list[float]:
    return [float(each) for each in re.findall(r"\d+", value)] if isinstance(value, str) else [abs(value)]
