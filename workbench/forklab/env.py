"""The only reader of `FORKLAB_*` variables. Each call reads afresh, so a notebook cell can change them."""

from __future__ import annotations

import os
import re
import secrets
from pathlib import Path

from forklab.errors import ForklabError


def _text(suffix: str) -> str:
    return os.environ.get(f"FORKLAB_{suffix}", "").strip()


def _path(suffix: str) -> Path | None:
    return Path(_text(suffix)).expanduser().absolute() if _text(suffix) else None


def _words(suffix: str) -> list[str]:
    return [word.strip() for word in _text(suffix).split(",") if word.strip()]


def home() -> Path:
    """Where the store and the caches live. The caller creates it."""
    return _path("HOME") or Path.home() / ".forklab"


def knob_variable(key: str) -> str:
    """The variable that pins a knob: `FORKLAB_STAGE`, `FORKLAB_TILE_DD`, `FORKLAB_GLOBAL_DETERMINISTIC`."""
    return "FORKLAB_" + re.sub(r"\W", "_", key).upper()


def knob(key: str) -> str | None:
    """The value pinned by a knob's own variable. Empty is a value; None means that it is not set."""
    return os.environ.get(knob_variable(key))


def variables() -> list[str]:
    """The names of ours that are set."""
    return [name for name in os.environ if name.startswith("FORKLAB_")]


def knobs() -> str:
    return _text("KNOBS")


def engine_plugin_dir() -> Path | None:
    return _path("PLUGIN_DIR")


def policy_plugin_dir() -> Path | None:
    return _path("HEURISTIC_PLUGIN_DIR")


def policy_order() -> list[str]:
    return _words("HEUR_POLICY_ORDER")


def rule_file() -> Path | None:
    return _path("HEUR_CONFIG_PATH")


def fallback_engine_order() -> list[str]:
    return _words("HEUR_FALLBACK_ENGINE_ORDER")


def cpu_vector_bits() -> int:
    """The widest vectors that CPU kernels may use, where the processor has them."""
    text = _text("CPU_VECTOR_BITS") or "512"
    if text not in ("128", "256", "512"):
        raise ForklabError(f"FORKLAB_CPU_VECTOR_BITS is {text!r}: write 128, 256 or 512")
    return int(text)


def bench_shows(columns: str) -> bool:
    """Whether `FORKLAB_BENCH_FREQ`, `_FREQ_ALL` or `_PERF` is on."""
    return _text(f"BENCH_{columns}").lower() not in ("", "0", "false", "off")


def log_level() -> str:
    return _text("LOG_LEVEL").lower() or "off"


def log_file() -> Path | None:
    return _path("LOG_FILE")


def log_graph_dir() -> Path | None:
    return _path("LOG_GRAPH_DIR")


def global_test_seed() -> int:
    """The seed of the tests: 1 unless set; `random` draws a new one at each call."""
    text = _text("GLOBAL_TEST_SEED").lower() or "1"
    if text == "random":
        return secrets.randbits(32)
    if not text.isdecimal():
        raise ForklabError(f"FORKLAB_GLOBAL_TEST_SEED is {text!r}: write a whole number or 'random'")
    return int(text)
