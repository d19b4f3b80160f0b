"""From a graph to a plan: engines, partitioning, the fork tree, pins and selection policies."""

from forklab.engines.engine import Engine
from forklab.engines.region import Region

__all__ = ["Engine", "Region"]
