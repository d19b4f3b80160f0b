"""hipDNN's engine details and engine configs. Their JSON is the one that `flatc` writes for its schemas."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from forklab.engines import flatbuffer, registry
from forklab.engines.engine import Engine, name_id
from forklab.engines.flatbuffer import Document
from forklab.engines.plan import Plan, compile
from forklab.errors import EngineError, GraphError, KnobError
from forklab.graph import Graph
from forklab.graph.documents import malformed_as_error, parse_object
from forklab.knobs import Choices, Knob, KnobValue
from forklab.knobs.builtin import BUILTIN, FUSE, GLOBAL_KNOBS
from forklab.knobs.knob import family, suggestion
from forklab.targets import Target

_PREFIXES = {int: "Int", float: "Float", str: "String"}
_WIDEST = {int: (-(2**63), 2**63 - 1), float: (-sys.float_info.max, sys.float_info.max)}


class _Record:
    """Reading and writing, for a record that can turn into a document of the table `TABLE` and back."""

    TABLE: ClassVar[str]

    def _document(self) -> Document:
        raise NotImplementedError

    @classmethod
    def _from_document(cls, document: Document) -> Self:
        raise NotImplementedError

    def to_json(self) -> str:
        return json.dumps(self._document(), indent=2)

    def to_flatbuffer(self) -> bytes:
        return flatbuffer.pack(self.TABLE, self._document())

    @classmethod
    def from_json(cls, text: str) -> Self:
        with _reading(f"the JSON of an {cls.TABLE}"):
            return cls._from_document(flatbuffer.completed(cls.TABLE, parse_object(text)))

    @classmethod
    def from_flatbuffer(cls, data: bytes) -> Self:
        with _reading(f"the FlatBuffer of an {cls.TABLE}"):
            return cls._from_document(flatbuffer.completed(cls.TABLE, flatbuffer.unpack(cls.TABLE, data)))


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        with malformed_as_error(what):
            yield
    except GraphError as error:
        raise EngineError(str(error)) from None


@dataclass(frozen=True)
class EngineDetails(_Record):
    """An engine's id and knobs, as far as hipDNN's layout can hold them."""

    TABLE: ClassVar = "EngineDetails"

    engine_id: int
    knobs: Sequence[Knob]

    @classmethod
    def of(cls, engine: Engine | str | int) -> EngineDetails:
        """The details of an engine, given itself, its name or its id. The global knobs work for all."""
        found = engine if isinstance(engine, Engine) else registry.engine(engine)
        return cls.from_json(cls(found.id, list(dict.fromkeys([*found.knobs, *GLOBAL_KNOBS]))).to_json())

    def default_config(self) -> EngineConfig:
        """Schedule knobs are left to the policies: their default, '', means unused."""
        own = [each for each in self.knobs if each.name not in BUILTIN or BUILTIN[each.name] in GLOBAL_KNOBS]
        return EngineConfig(self.engine_id, {knob.name: knob.default for knob in own})

    def _document(self) -> Document:
        return {"engine_id": self.engine_id, "knobs": [_knob_document(knob) for knob in self.knobs]}

    @classmethod
    def _from_document(cls, document: Document) -> Self:
        return cls(document["engine_id"], tuple(map(_knob, document["knobs"])))


@dataclass(init=False)
class EngineConfig(_Record):
    """An engine and some settings. Nothing is validated until `compile`."""

    TABLE: ClassVar = "EngineConfig"

    engine_id: int
    knobs: dict[str, KnobValue]

    def __init__(self, engine: Engine | str | int, knobs: Choices | None = None) -> None:
        name = engine.name if isinstance(engine, Engine) else engine
        self.engine_id = name_id(name) if isinstance(name, str) else name
        self.knobs = dict(knobs or {})
        self._given = name  # for an error that can suggest a name

    def compile(self, graph: Graph, target: str | Target | None = None) -> Plan:
        """Pins the engine and the settings. A plugin's knob that is not set takes its default."""
        engine = registry.engine(self._given)
        known = [knob.name for knob in (*engine.knobs, FUSE, *GLOBAL_KNOBS)]
        for key in self.knobs:
            if family(key) not in known:
                raise KnobError(f"{engine.name} has no knob {key!r}; {suggestion(key, known)}")
        defaults = {knob.name: knob.default for knob in engine.knobs if knob.name not in BUILTIN}
        return compile(graph, target, {**defaults, **self.knobs, "ENGINE": engine.name})

    def _document(self) -> Document:
        settings = [{"knob_id": key, **_value_document("value", value)} for key, value in self.knobs.items()]
        return {"engine_id": self.engine_id, "knobs": settings}

    @classmethod
    def _from_document(cls, document: Document) -> Self:
        knobs = {each["knob_id"]: each["value"]["value"] for each in document["knobs"]}
        if len(knobs) < len(document["knobs"]):
            raise ValueError("a knob is set twice")
        return cls(document["engine_id"], knobs)


def _value_document(field: str, value: KnobValue) -> Document:
    kind = next((each for each in _PREFIXES if isinstance(value, each)), None)
    if kind is None:
        raise KnobError(f"a knob's value is an int, a float or a string, not {value!r}")
    return {f"{field}_type": f"{_PREFIXES[kind]}Value", field: {"value": kind(value)}}


def _knob_document(knob: Knob) -> Document:
    constraint: Document
    if knob.type is str:
        constraint = {"max_length": knob.max_length or 0, "valid_values": list(knob.values)}
    else:
        low, high = (min(knob.values), max(knob.values)) if knob.values else (knob.minimum, knob.maximum)
        lowest, highest = _WIDEST[knob.type]
        constraint = {
            "min_value": knob.type(lowest if low is None else low),
            "max_value": knob.type(highest if high is None else high),
        }
        constraint |= {"step": knob.step, "valid_values": list(knob.values)} if knob.type is int else {}
    document = {"knob_id": knob.name, "description": knob.description}
    document |= _value_document("default_value", knob.default)
    kind = f"{_PREFIXES[knob.type]}Constraint"
    return document | {"constraint_type": kind, "constraint": constraint, "deprecated": knob.deprecated}


def _knob(document: Mapping[str, Any]) -> Knob:
    default, constraint = document["default_value"]["value"], document.get("constraint", {})
    if constraint and document["constraint_type"] != f"{_PREFIXES[type(default)]}Constraint":
        raise ValueError(f"the constraint of {document['knob_id']} is not of the type of its default")
    limits: dict[str, Any] = {"values": tuple(constraint.get("valid_values", ()))}
    if "min_value" in constraint and not limits["values"]:
        lowest, highest = _WIDEST[type(default)]
        low, high, step = constraint["min_value"], constraint["max_value"], constraint.get("step", 1)
        limits["minimum"] = None if low <= lowest and step == 1 else low
        limits |= {"maximum": None if high >= highest else high, "step": step}
    limits["max_length"] = constraint.get("max_length") or None
    return Knob(
        document["knob_id"], default, document["description"], deprecated=document["deprecated"], **limits
    )
