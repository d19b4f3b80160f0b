"""The search, the store of measurements, and goldens. See docs/tuning.md.

Every compile imports `policies`, and so this file. The names below therefore load on first use.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from forklab.tune.replay import export_goldens as export_goldens
    from forklab.tune.replay import import_goldens as import_goldens
    from forklab.tune.replay import replay_goldens as replay_goldens
    from forklab.tune.replay import save_golden as save_golden
    from forklab.tune.store import Store as Store
    from forklab.tune.study import Study as Study
    from forklab.tune.tuner import tune as tune

_MODULES = {"Store": "store", "Study": "study", "tune": "tuner"}
_MODULES |= dict.fromkeys(("export_goldens", "import_goldens", "replay_goldens", "save_golden"), "replay")


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
