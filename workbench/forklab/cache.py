"""What is slow to make and safe to lose, kept in folders of `FORKLAB_HOME`."""

from __future__ import annotations

import hashlib
import json
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from forklab import env

_STARTED_NS = time.time_ns()


def on_disk(folder: str, identity: object, make: Callable[[], bytes]) -> bytes:
    """What `make` gave for this identity before, or gives now. A file that fails its digest is made again."""
    path = env.home() / folder / _digest(json.dumps(identity).encode()).decode()
    with suppress(OSError):
        digest, _, content = path.read_bytes().partition(b"\n")
        if digest == _digest(content):
            return content
    content = make()
    partial = path.with_suffix(f".{os.getpid()}.{threading.get_ident()}")
    with suppress(OSError):  # a read-only or full home costs only the cache
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(_digest(content) + b"\n" + content)
        partial.replace(path)
    return content


@cache
def revision(kind: type) -> str:
    """Changes with any file of the packages that define a class and its bases."""
    stamps = []
    for package in dict.fromkeys(each.__module__.partition(".")[0] for each in kind.__mro__):
        stamps += _stamps(package)
    # After an upgrade under a running notebook, the files no longer say what code this process has.
    is_outdated = any(changed > _STARTED_NS for _, changed, _ in stamps)
    return _digest(json.dumps([stamps, is_outdated and time.time_ns()]).encode()).decode()


@cache
def _stamps(package: str) -> list[tuple[str, int, int]]:
    module = sys.modules[package]
    files = [name for name in [getattr(module, "__file__", None)] if name]
    for root in getattr(module, "__path__", ()):
        for folder, _, names in os.walk(root):
            files += [f"{folder}/{name}" for name in names if name.endswith((".py", ".h"))]
    found = []
    for name in sorted(files):
        with suppress(OSError):  # an editor's lock file is a link to nothing
            status = Path(name).stat()
            found.append((name, status.st_mtime_ns, status.st_size))
    return found


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()
