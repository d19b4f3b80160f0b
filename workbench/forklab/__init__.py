"""A workbench for understanding and tuning GPU kernels."""

from __future__ import annotations

import ast
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# The public names, with all of `forklab.graph` and `forklab.errors`. This block is their only list:
# `__getattr__` reads it and imports each on first use, which keeps `import forklab` quick.
if TYPE_CHECKING:
    from forklab.engines import Engine as Engine
    from forklab.engines import EngineConfig as EngineConfig
    from forklab.engines import EngineDetails as EngineDetails
    from forklab.engines import Fork as Fork
    from forklab.engines import Plan as Plan
    from forklab.engines import Policy as Policy
    from forklab.engines import Region as Region
    from forklab.engines import Suggestion as Suggestion
    from forklab.engines import compile as compile
    from forklab.engines import forks as forks
    from forklab.engines import rank_engines as rank_engines
    from forklab.engines import register as register
    from forklab.engines import save_rules as save_rules
    from forklab.engines import unregister as unregister
    from forklab.engines.registry import engine as engine
    from forklab.engines.registry import engines as engines
    from forklab.engines.registry import knobs as knobs
    from forklab.errors import *  # noqa: F403
    from forklab.graph import *  # noqa: F403
    from forklab.knobs import Knob as Knob
    from forklab.logs import get_log_level as get_log_level
    from forklab.logs import set_log_callback as set_log_callback
    from forklab.logs import set_log_level as set_log_level
    from forklab.measure import Measurement as Measurement
    from forklab.measure import Timing as Timing
    from forklab.measure import compare as compare
    from forklab.measure import measure as measure
    from forklab.measure import verify as verify
    from forklab.report import report as report
    from forklab.targets import target as target
    from forklab.tune import Study as Study
    from forklab.tune import tune as tune

_IMPORTS = [
    (alias.asname or alias.name, statement.module or "", alias.name)
    for block in ast.parse(Path(__file__).read_bytes()).body
    if isinstance(block, ast.If)
    for statement in block.body
    if isinstance(statement, ast.ImportFrom)
    for alias in statement.names
]
_ORIGINS = {public: (module, name) for public, module, name in _IMPORTS if public != "*"}
_WHOLE_MODULES = [module for public, module, _ in _IMPORTS if public == "*"]


def _names_of(module_name: str) -> list[str]:
    module = importlib.import_module(module_name)
    return getattr(module, "__all__", [name for name in vars(module) if not name.startswith("_")])


def _load(public: str) -> Any:
    if importlib.util.find_spec(f"forklab.{public}"):  # unlike a path on macOS, it tells Graph from graph
        return importlib.import_module(f"forklab.{public}")
    if public in _ORIGINS:
        module, name = _ORIGINS[public]
        return getattr(importlib.import_module(module), name)
    for module in _WHOLE_MODULES:
        if public in _names_of(module):
            return getattr(sys.modules[module], public)
    raise AttributeError(f"module 'forklab' has no attribute {public!r}")


class _Package(ModuleType):
    def __reduce__(self) -> tuple[Any, ...]:
        """Engines from a cell go to workers with their globals, `fl` among them."""
        return importlib.import_module, (self.__name__,)


class _CallablePackage(_Package):
    """`fl.tune` is both a package and that package's main function."""

    @property
    def __wrapped__(self) -> Any:
        module, name = _ORIGINS[self.__name__.removeprefix("forklab.")]
        return getattr(importlib.import_module(module), name)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.__wrapped__(*arguments, **options)


class _Forklab(_Package):
    def __getattr__(self, name: str) -> Any:
        if not name.isidentifier() or name.startswith("_"):
            raise AttributeError(name)
        setattr(self, name, _load(name))
        return vars(self)[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _ORIGINS and value is sys.modules.get(f"forklab.{name}"):
            value.__class__ = _CallablePackage
        super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*_ORIGINS, *(name for module in _WHOLE_MODULES for name in _names_of(module))})


sys.modules[__name__].__class__ = _Forklab
