"""Reading JSON that a user supplies, so that every fault in it becomes a GraphError with its place."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from forklab.errors import GraphError

MAX_FILE_BYTES = 32 * 2**20


def read_text(path: str | os.PathLike[str]) -> str:
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise GraphError(f"cannot be read: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise GraphError(f"the file is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
    return content.decode(json.detect_encoding(content))  # UTF-8 or UTF-16, with or without a byte-order mark


def parse_object(text: str | bytes) -> dict[str, Any]:
    try:
        document = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
    except RecursionError:
        raise GraphError("the JSON is nested too deeply") from None
    except (ValueError, TypeError) as error:
        raise GraphError(f"not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise GraphError(f"expected a JSON object, not {type(document).__name__}")
    return document


@contextmanager
def malformed_as_error(place: str) -> Iterator[None]:
    """Names `place` in errors, and reports a missing or mistyped field as the document's fault."""
    try:
        yield
    except GraphError as error:
        raise type(error)(f"{place}: {error}") from None
    except KeyError as error:
        raise GraphError(f"{place}: {error} is missing") from None
    except (TypeError, ValueError, IndexError, AttributeError, ArithmeticError) as error:
        raise GraphError(f"{place} is malformed: {error}") from None
