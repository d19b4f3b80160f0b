"""Where engines and policies come from: entry points, plugin directories and `register`."""

from __future__ import annotations

import importlib.metadata
import pickle
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from forklab import env, logs
from forklab.engines.engine import Engine, name_id
from forklab.engines.policy import Policy
from forklab.errors import EngineError, ForklabError, KnobError, PolicyError
from forklab.knobs import Knob
from forklab.knobs.builtin import BUILTIN
from forklab.knobs.knob import suggestion
from forklab.knobs.pins import is_global

ENGINE_API_VERSION = 1
POLICY_API_VERSION = 1

Plugin = Engine | Policy
Registered = TypeVar("Registered", bound=Plugin | type[Engine] | type[Policy])

log = logs.logger(__name__)


@dataclass(frozen=True)
class _Kind:
    """What a plugin module of one kind must define."""

    base: type
    group: str
    listing: str
    version_name: str
    version: int


_ENGINES = _Kind(Engine, "forklab.engines", "ENGINES", "ENGINE_API_VERSION", ENGINE_API_VERSION)
_POLICIES = _Kind(Policy, "forklab.policies", "POLICIES", "POLICY_API_VERSION", POLICY_API_VERSION)
_registered: dict[tuple[bool, str], Plugin] = {}


@dataclass(eq=False)
class Catalog:
    """All that is loaded. Each change makes a new catalog, so caches can be keyed by one."""

    engines: dict[str, Engine] = field(default_factory=dict)
    policies: dict[str, Policy] = field(default_factory=dict)
    knobs: dict[str, Knob] = field(default_factory=BUILTIN.copy)
    problems: dict[str, str] = field(default_factory=dict)  # each plugin that was skipped, and why
    local: list[Plugin] = field(default_factory=list)  # those that another process cannot import
    built_in: list[Plugin] = field(default_factory=list)

    def add(self, *plugins: Plugin) -> None:
        """Adds all of them, or raises and adds none."""
        engines, policies, knobs = dict(self.engines), dict(self.policies), dict(self.knobs)
        for plugin in plugins:
            if isinstance(plugin, Engine):
                _require_free_name(plugin, engines, EngineError)
                engines[plugin.name] = plugin
                _add_knobs(plugin, knobs)
            else:
                _require_free_name(plugin, policies, PolicyError)
                policies[plugin.name] = plugin
        self.engines, self.policies, self.knobs = engines, policies, knobs


def _require_free_name(plugin: Plugin, taken: dict[str, Engine] | dict[str, Policy], error: type) -> None:
    name = getattr(plugin, "name", None)
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][\w.:+-]{0,99}", name, re.ASCII):
        raise error(f"{type(plugin).__name__}.name must be letters, digits and _.:+- but is {name!r}")
    if name in taken:
        raise error(f"the name {name} is already taken, by {type(taken[name]).__module__}")


def _add_knobs(engine: Engine, knobs: dict[str, Knob]) -> None:
    if not isinstance(engine.knobs, tuple | list) or not all(isinstance(each, Knob) for each in engine.knobs):
        raise KnobError(f"the knobs of {engine.name} must be a tuple of Knob")
    names = [knob.name for knob in engine.knobs]
    for knob in engine.knobs:
        if names.count(knob.name) > 1:
            raise KnobError(f"{engine.name} declares the knob {knob.name} twice")
        if knob == BUILTIN.get(knob.name):
            continue
        if is_global(knob.name):
            raise KnobError(f"{engine.name} cannot declare {knob.name}: the namespace global. is reserved")
        if "." not in knob.name:
            raise KnobError(f"the knob {knob.name} needs a namespace, as in {engine.name}.{knob.name}")
        if knobs.setdefault(knob.name, knob) != knob:
            raise KnobError(f"another engine already declares a different knob named {knob.name}")


def _instance(plugin: object, base: type | tuple[type, ...]) -> Plugin:
    if isinstance(plugin, type) and issubclass(plugin, base):
        try:
            plugin = plugin()
        except TypeError as error:
            raise EngineError(str(error)) from None
    if not isinstance(plugin, base) or not isinstance(plugin, Plugin):
        raise EngineError(f"{plugin!r} is not an engine or a policy of the kind expected here")
    return plugin


def _contents(module: ModuleType, kind: _Kind) -> list[Plugin]:
    version = getattr(module, kind.version_name, None)
    if version != kind.version:
        raise EngineError(f"its {kind.version_name} is {version!r}, and this forklab has {kind.version}")
    return [_instance(each, kind.base) for each in getattr(module, kind.listing)]


def _import_file(path: Path, kind: _Kind) -> ModuleType:
    name = f"forklab_plugin_{kind.listing.lower()}_{path.stem}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def _load(found: Catalog, where: str, load: Callable[[], ModuleType], kind: _Kind) -> list[Plugin]:
    try:
        plugins = _contents(load(), kind)
        found.add(*plugins)
    except (Exception, SystemExit) as error:
        _skip(found, where, str(error) if isinstance(error, ForklabError) else repr(error))
        return []
    log.info("loaded %s from %s", ", ".join(each.name for each in plugins), where)
    return plugins


def _skip(found: Catalog, where: str, reason: str) -> None:
    found.problems[where] = reason
    logs.warn(f"skipped the plugin {where}: {reason}")


def _entry_points(found: Catalog, kind: _Kind) -> Iterator[importlib.metadata.EntryPoint]:
    """Ours come first, so that no plugin can take their names."""
    for entry in sorted(
        importlib.metadata.entry_points(group=kind.group), key=lambda each: not _is_ours(each)
    ):
        # A notebook has its own directory on sys.path, and a downloaded folder may hold package metadata.
        if (
            entry.dist
            and not _is_ours(entry)
            and Path(str(entry.dist.locate_file(""))).absolute() == Path.cwd()
        ):
            _skip(found, entry.value, "it lies in the current directory; install it to use it")
        else:
            yield entry


def _is_ours(entry: importlib.metadata.EntryPoint) -> bool:
    return entry.dist is not None and entry.dist.name == "forklab"


@lru_cache(maxsize=1)
def _discovered(engine_dir: Path | None, policy_dir: Path | None) -> Catalog:
    from forklab.engines.rules import Config
    from forklab.engines.unmeasured import CostModel, StaticOrdering

    found = Catalog()
    found.add(Config(), StaticOrdering(), CostModel())
    for kind, directory in ((_ENGINES, engine_dir), (_POLICIES, policy_dir)):
        for entry in _entry_points(found, kind):
            plugins = _load(found, entry.value, entry.load, kind)
            found.built_in += plugins if _is_ours(entry) else []
        if directory and not directory.is_dir():
            _skip(found, str(directory), "it is not a directory")
        elif directory:
            for path in sorted(directory.glob("[!_.]*.py")):
                found.local += _load(found, str(path), partial(_import_file, path, kind), kind)
    return found


@lru_cache(maxsize=1)
def _with_registered(discovered: Catalog) -> Catalog:
    found = replace(discovered, problems=dict(discovered.problems), local=list(discovered.local))
    for plugin in _registered.values():
        try:
            found.add(plugin)
            found.local.append(plugin)
        except ForklabError as error:
            found.problems[repr(plugin)] = str(error)
    return found


def catalog() -> Catalog:
    return _with_registered(_discovered(env.engine_plugin_dir(), env.policy_plugin_dir()))


def register(plugin: Registered) -> Registered:
    """Adds an engine or a policy, or decorates its class. Running the cell again replaces it."""
    instance = _instance(plugin, (Engine, Policy))
    key = (isinstance(instance, Engine), getattr(instance, "name", ""))
    previous = _registered.pop(key, None)
    _with_registered.cache_clear()
    try:
        catalog().add(instance)
        previous = instance
    finally:
        _registered.update({key: previous} if previous else {})
        _with_registered.cache_clear()
    return plugin


def unregister(name: str) -> None:
    """Removes what `register` added under this name."""
    removed = [_registered.pop(key) for key in ((True, name), (False, name)) if key in _registered]
    if not removed:
        raise EngineError(f"nothing was registered as {name!r}")
    _with_registered.cache_clear()


def engines() -> tuple[Engine, ...]:
    return tuple(catalog().engines.values())


def engine(name_or_id: str | int) -> Engine:
    """The engine with this name or id."""
    known = catalog().engines
    for name, each in known.items():
        if name_or_id in (name, name_id(name)):
            return each
    raise EngineError(f"unknown engine {name_or_id!r}; {suggestion(str(name_or_id), known)}")


def knobs() -> tuple[Knob, ...]:
    """The schema: every knob of forklab and of its plugins."""
    return tuple(catalog().knobs.values())


def snapshot() -> bytes:
    """The plugins that a worker cannot import, by value. This is code, for one's own workers only."""
    return _pickled(catalog())


@lru_cache(maxsize=1)
def _pickled(found: Catalog) -> bytes:
    if not found.local:
        return b""
    import cloudpickle

    for name, module in list(sys.modules.items()):
        if name.startswith("forklab_plugin_"):
            cloudpickle.register_pickle_by_value(module)
    portable = []
    for plugin in found.local:
        try:
            cloudpickle.dumps(plugin)
            portable.append(plugin)
        except (TypeError, pickle.PicklingError) as error:
            logs.warn(f"{plugin.name} cannot be sent to workers, so it cannot be measured there: {error}")
    return bytes(cloudpickle.dumps(portable))


@lru_cache(maxsize=1)  # the same snapshot again changes nothing
def restore(data: bytes) -> None:
    """In a worker: take on the plugins of the parent's `snapshot`."""
    plugins = pickle.loads(data) if data else []
    _registered.clear()
    _registered.update({(isinstance(each, Engine), each.name): each for each in plugins})
    _with_registered.cache_clear()
