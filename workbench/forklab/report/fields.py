"""Reads a spec or a data file into dataclasses, and names the first field that does not fit."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from forklab.errors import ForklabError, ReportError
from forklab.knobs.knob import suggestion

Record = TypeVar("Record")
_WORDS = {str: "text", int: "a whole number", float: "a number", bool: "true or false", list: "a list"}
_hints = cache(get_type_hints)


def read_file(
    path: Path, kind: type[Record], parse: Callable[[str], Any], *, version: int, most_bytes: int
) -> Record:
    """The file as a `kind`, whose `version` field must be the one given."""
    try:
        if path.stat().st_size > most_bytes:
            raise ReportError(f"it is larger than the limit of {most_bytes >> 20} MiB")
        content = parse(path.read_text(encoding="utf-8-sig"))
        if isinstance(content, dict) and content.get("version", version) != version:
            raise ReportError(f"its version is {content['version']!r}; this forklab reads {version}")
        record: Record = typed(kind, content)
    except (OSError, ValueError, OverflowError, RecursionError, ForklabError) as error:
        raise ReportError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    return record


def typed(kind: Any, value: Any, where: str = "") -> Any:
    """`value` as a `kind`: a dataclass, list, dict, union or scalar."""
    options = get_args(kind) if isinstance(kind, UnionType) else (kind,)
    for option in options:
        outer = get_origin(option) or option
        if dataclasses.is_dataclass(option) and isinstance(value, dict):
            return _record(option, value, where)
        if outer in (list, tuple) and isinstance(value, list | tuple):
            item = get_args(option)[0]
            return outer(typed(item, each, f"{where}[{at + 1}]") for at, each in enumerate(value))
        if outer in (dict, Mapping) and isinstance(value, dict):
            return {key: typed(get_args(option)[1], each, f"{where}.{key}") for key, each in value.items()}
        if outer is float and isinstance(value, int | float) and not isinstance(value, bool):
            if math.isfinite(value):
                return float(value)
        elif outer is Any or outer is type(value):
            return value
    wanted = _WORDS.get(get_origin(options[0]) or options[0], "a table")
    raise ReportError(f"{where or 'the file'} must be {wanted}, not {value!r:.60}")


def _record(kind: Any, table: dict[str, Any], where: str) -> Any:
    hints = _hints(kind)
    prefix = f"{where}." if where else ""
    for key in table:
        if key not in hints:
            raise ReportError(f"{prefix}{key} is unknown; {suggestion(key, hints)}")
    for field in dataclasses.fields(kind):
        if field.name not in table and field.default is field.default_factory:  # both are MISSING
            raise ReportError(f"{prefix}{field.name} is missing")
    return kind(**{key: typed(hints[key], value, prefix + key) for key, value in table.items()})
