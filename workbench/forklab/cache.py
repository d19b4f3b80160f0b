"""What is slow to make and safe to lose, kept in folders of `FORKLAB_HOME`."""

from __future__ import annotations

import hashlib
import json
import os
import threading
from collections.abc import Callable
from contextlib import suppress

from forklab import env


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


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()
