"""From a graph to a plan: engines, partitioning, the fork tree, pins and selection policies."""

from forklab.engines.config import EngineConfig, EngineDetails
from forklab.engines.engine import Engine
from forklab.engines.partition import Site
from forklab.engines.plan import Kernel, Plan, compile, rank_engines
from forklab.engines.policy import Policy, Suggestion
from forklab.engines.region import Region
from forklab.engines.registry import register, unregister
from forklab.engines.rules import save_rules
from forklab.engines.schedules import Schedules
from forklab.engines.tree import Fork, forks

__all__ = [
    "Engine",
    "EngineConfig",
    "EngineDetails",
    "Fork",
    "Kernel",
    "Plan",
    "Policy",
    "Region",
    "Schedules",
    "Site",
    "Suggestion",
    "compile",
    "forks",
    "rank_engines",
    "register",
    "save_rules",
    "unregister",
]
