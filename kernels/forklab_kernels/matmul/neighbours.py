"""What neighbouring blocks share. The L2 cache answers once when a group of them ask for a line together.

An idle H100 deals consecutive blocks to one group of multiprocessors, so the order of tiles sets the traffic
even in a single wave. Clusters go to each group in turn, and blocks that start early wherever there is room.
"""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache

from forklab.knobs.schedule import Raster
from forklab.tile import Grid, ceil_div
from forklab_kernels.schedule import Schedule, even_parts

GROUP = 16  # multiprocessors


def is_dealt_in_order(schedule: Schedule) -> bool:
    """It is known only of the chips that have clusters."""
    clustered = schedule.cluster.size > 1 or schedule.reduce.combine == "c"
    return schedule.target.largest_cluster > 1 and not clustered


def in_order(grid: Grid, raster: Raster, tiles: float) -> dict[str, float]:
    """Of the loads of the "m" and "n" operands by this many consecutive tiles, the shares that differ."""
    across, along = (grid.columns, grid.rows) if raster.side == "n" else (grid.rows, grid.columns)
    tiles, band = min(tiles, across * along), min(raster.group, across)
    band_on_average = across / ceil_div(across, band)
    bands = 1 + (tiles - 1) / (band * along)
    shares = min(band * bands, across, tiles), min(1 + (tiles - 1) / band_on_average, along)
    return {
        side: count / tiles for side, count in zip("nm" if raster.side == "n" else "mn", shares, strict=True)
    }


def scattered(grid: Grid, schedule: Schedule, tiles: float) -> dict[str, float]:
    """The same, where the group's blocks or clusters lie anywhere among the tiles in progress."""
    cluster = schedule.cluster
    clusters = replace(
        grid, rows=ceil_div(grid.rows, cluster.rows), columns=ceil_div(grid.columns, cluster.columns)
    )
    wave = schedule.target.units / (cluster.size * schedule.reduce.blocks)
    drawn = max(tiles / cluster.size, 1)
    sharers = {"m": cluster.columns, "n": cluster.rows}
    spans = {side: share * wave for side, share in in_order(clusters, schedule.raster, wave).items()}
    return {
        side: span * (1 - (1 - 1 / span) ** drawn) / drawn / sharers[side] for side, span in spans.items()
    }


def distinct_shares(grid: Grid, schedule: Schedule, blocks: int) -> dict[str, float]:
    """For each operand, how much of what a group's blocks load has to be sent to it."""
    reduce, target = schedule.reduce, schedule.target
    if schedule.raster.form == "streamk" or not grid.rows * grid.columns:
        return {"m": 1, "n": 1}
    tiles = max(GROUP * min(blocks / target.units, 1) / reduce.blocks, 1)
    # PAD's copies leave room for every block that starts early.
    if is_dealt_in_order(schedule) and (not schedule.is_on("PDL") or schedule.is_on("PAD")):
        return in_order(grid, schedule.raster, tiles)
    return scattered(grid, schedule, tiles)


@lru_cache(maxsize=1024)
def compact_orders(grid: Grid, height: int, width: int) -> list[Raster]:
    """The best grouping of such tiles along each side, if it loads clearly less than the plain order."""

    def loaded(raster: Raster) -> float:
        shares = in_order(grid, raster, GROUP)
        return shares["m"] * height + shares["n"] * width

    best = (
        min((Raster("", side, group) for group in even_parts(count, (2, 3, 4, 6, 8))), key=loaded)
        for side, count in (("m", grid.rows), ("n", grid.columns))
    )
    return sorted((each for each in best if loaded(each) < 0.95 * loaded(Raster())), key=loaded)
