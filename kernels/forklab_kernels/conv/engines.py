"""The convolution engines that are matmuls, one for each case."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache

from forklab.engines import Region
from forklab.graph import Tensor
from forklab.knobs import Choices, Knob
from forklab.targets import Target
from forklab_kernels.conv.implicit import Convolution, HaloConvolution
from forklab_kernels.formulas import Formulas
from forklab_kernels.matmul.engine import MatmulEngine
from forklab_kernels.matmul.product import Product
from forklab_kernels.schedule import Schedule, require

HALO = Knob(
    "conv.HALO", "", "load a taller tile of the image once for all rows of the filter", values=("", "on")
)


def case_of(anchor: Tensor) -> str:
    _, channels, *taps = anchor.inputs[1].shape
    if channels == 1 and anchor.attrs["groups"] > 1:
        return "depthwise"
    return "1x1" if taps == [1, 1] else "dilated" if max(anchor.attrs["dilation"]) > 1 else "MxN"


def declining(region: Region, case: str) -> str:
    """Why an engine for `case` does not take the region; empty if it does."""
    if [each.op for each in region.anchors] != ["conv2d"]:
        return "the region has no convolution"
    found = case_of(region.anchors[0])
    return "" if found == case else f"this is a {found} convolution, not a {case} one"


class ImplicitEngine(MatmulEngine):
    def __init__(self, case: str) -> None:
        self.case, self.name = case, f"conv_{case.lower()}"
        self.knobs = (*MatmulEngine.knobs, *[HALO] * (case == "MxN"))

    def form(self, schedule: Schedule) -> str:
        """The copy engine moves boxes of pixels, not runs of them."""
        boxed = schedule.work.producers or schedule.stage.transport == "smem-tma" or schedule.store == "tma"
        return "halo" if schedule.is_on(HALO.name) else "boxes" if boxed else ""

    def product(self, formulas: Formulas, form: str) -> Product:
        return HaloConvolution(formulas) if form == "halo" else Convolution(formulas, boxed=bool(form))

    def caps(self, region: Region, target: Target) -> float | str:
        return declining(region, self.case) or 1.0

    def forks(self, region: Region, target: Target) -> Sequence[str]:
        keys = super().forks(region, target)
        return (HALO.name, *keys) if HALO in self.knobs and not halo_refusal(region, target) else keys

    def offers(self, region: Region, target: Target, key: str, chosen: Choices) -> Iterable[str]:
        return ("", "on") if key == HALO.name else super().offers(region, target, key, chosen)

    def check(self, region: Region, target: Target, chosen: Choices) -> None:
        schedule = Schedule.of(target, chosen)
        if schedule.is_on(HALO.name):
            require(not (reason := halo_refusal(region, target)), reason)
            by_engine = schedule.stage.transport == "smem-tma" or not schedule.has("STAGE")
            require(
                by_engine and (schedule.work.producers > 0 or not schedule.has("WORK")), "HALO needs smem-tma"
            )
        super().check(region, target, chosen)


@lru_cache(maxsize=512)
def halo_refusal(region: Region, target: Target) -> str:
    (anchor,) = region.anchors
    _, channels, tall, _ = anchor.inputs[1].shape
    if not target.has_copy_engine:
        return f"HALO needs a copy engine, and {target} has none"
    if set(anchor.attrs["stride"]) != {1} or tall < 2 or channels < 32 or anchor.inputs[0].dtype.bits != 16:
        return "HALO is for 16-bit convolutions with a stride of 1, 2 filter rows and 32 channels or more"
    is_plain = all(map(Formulas(region).array, anchor.inputs[:2]))
    return "" if is_plain else "HALO needs an image and a filter that are read as they are stored"
