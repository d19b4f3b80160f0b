"""hipDNN's knob tables as FlatBuffers. A document is a table as `flatc` spells it in JSON."""

from __future__ import annotations

import struct
from typing import Any

Document = dict[str, Any]

LARGEST_BUFFER = 2**20

# Each table's fields in slot order. A list is a vector. A tuple is a union, which takes two slots.
_VALUE = ("IntValue", "FloatValue", "StringValue")
_CONSTRAINT = ("IntConstraint", "FloatConstraint", "StringConstraint")
_TABLES: dict[str, dict[str, Any]] = {
    "IntValue": {"value": "Int64"},
    "FloatValue": {"value": "Float64"},
    "StringValue": {"value": "String"},
    "IntConstraint": {"min_value": "Int64", "max_value": "Int64", "step": "Int64", "valid_values": ["Int64"]},
    "FloatConstraint": {"min_value": "Float64", "max_value": "Float64"},
    "StringConstraint": {"max_length": "Int32", "valid_values": ["String"]},
    "Knob": {
        "knob_id": "String",
        "description": "String",
        "default_value": _VALUE,
        "constraint": _CONSTRAINT,
        "deprecated": "Bool",
    },
    "KnobSetting": {"knob_id": "String", "value": _VALUE},
    "EngineDetails": {"engine_id": "Int64", "knobs": ["Knob"]},
    "EngineConfig": {"engine_id": "Int64", "knobs": ["KnobSetting"]},
}
_FORMATS = {"Int64": "<q", "Int32": "<i", "Float64": "<d", "Bool": "<?", "Uint8": "<B"}
_TYPES = {"Int64": int, "Int32": int, "Float64": float, "Bool": bool, "String": str}


def completed(kind: Any, value: Any) -> Any:
    """A document with its types checked and its absent fields at their defaults."""
    wanted = list if isinstance(kind, list) else _TYPES.get(kind, dict)
    if type(value) is not wanted and (wanted, type(value)) != (float, int):
        raise TypeError(f"expected {kind}, not {value!r:.40}")
    if wanted is list:
        return [completed(kind[0], each) for each in value]
    if wanted is not dict:
        return wanted(value)
    table = {}
    for name, field in _TABLES[kind].items():
        if not isinstance(field, tuple):
            absent = [] if isinstance(field, list) else 1 if name == "step" else _TYPES[field]()
            table[name] = completed(field, value.get(name, absent))
        elif (member := value.get(f"{name}_type", "NONE")) in field:
            table |= {f"{name}_type": member, name: completed(member, value[name])}
        elif member != "NONE" or name in value:
            raise ValueError(f"{name}_type must be one of {', '.join(field)}")
    return table


def _slots(table: str) -> list[tuple[str, Any]]:
    slots: list[tuple[str, Any]] = []
    for name, field in _TABLES[table].items():
        slots += [(f"{name}_type", "Uint8"), (name, field)] if isinstance(field, tuple) else [(name, field)]
    return slots


def pack(table: str, document: Document) -> bytes:
    import flatbuffers

    builder = flatbuffers.Builder()

    def write(kind: Any, value: Any) -> Any:
        """A scalar as it is, and anything else as its offset."""
        if isinstance(kind, list):
            items, size = (
                [write(kind[0], each) for each in value],
                struct.calcsize(_FORMATS.get(kind[0], "<I")),
            )
            builder.StartVector(size, len(items), size)
            for item in reversed(items):
                getattr(builder, f"Prepend{_stored_as(kind[0])}")(item)
            return builder.EndVector()
        if kind not in _TABLES:
            return builder.CreateString(value) if kind == "String" else value
        fields = []
        for name, field in _slots(kind):
            if field == "Uint8":
                fields.append((field, 1 + _TABLES[kind][name.removesuffix("_type")].index(value[name])))
            else:
                member = value[f"{name}_type"] if isinstance(field, tuple) else field
                fields.append((_stored_as(member), write(member, value[name])))
        builder.StartObject(len(fields))
        for slot, (stored_as, item) in enumerate(fields):
            getattr(builder, f"Prepend{stored_as}Slot")(slot, item, None)
        return builder.EndObject()

    builder.Finish(write(table, document))
    return bytes(builder.Output())


def _stored_as(kind: Any) -> str:
    return kind if isinstance(kind, str) and kind in _FORMATS else "UOffsetTRelative"


def unpack(table: str, data: bytes) -> Document:
    """The library's Python reader checks no bounds, so this one reads the bytes itself."""
    if len(data) > LARGEST_BUFFER:
        raise ValueError(f"it is larger than the limit of {LARGEST_BUFFER >> 20} MiB")
    budget = 8 * len(data)  # offsets can share a target, which would let a small buffer unpack hugely

    def scalar(layout: str, at: int) -> Any:
        nonlocal budget
        budget -= struct.calcsize(layout)
        if not 0 <= at <= len(data) - struct.calcsize(layout) or budget < 0:
            raise ValueError("an offset leads outside the buffer, or too many lead to one place")
        return struct.unpack_from(layout, data, at)[0]

    def read(kind: Any, at: int) -> Any:
        if _stored_as(kind) in _FORMATS:
            return scalar(_FORMATS[kind], at)
        at += scalar("<I", at)
        if kind == "String":
            return scalar(f"{scalar('<I', at)}s", at + 4).decode()
        if isinstance(kind, list):
            size = struct.calcsize(_FORMATS.get(kind[0], "<I"))
            return [read(kind[0], at + 4 + size * each) for each in range(scalar("<I", at))]
        vtable, document = at - scalar("<i", at), {}
        for slot, (name, field) in enumerate(_slots(kind)[: scalar("<H", vtable) // 2 - 2]):
            offset = scalar("<H", vtable + 4 + 2 * slot)
            if offset and field == "Uint8":
                members = ("NONE", *_TABLES[kind][name.removesuffix("_type")])
                document[name] = members[read(field, at + offset)]
            elif offset:
                document[name] = read(
                    document[f"{name}_type"] if isinstance(field, tuple) else field, at + offset
                )
        return document

    document: Document = read(table, 0)
    return document
