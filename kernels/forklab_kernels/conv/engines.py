"""The convolution engines that are matmuls, one for each case."""

from __future__ import annotations

from forklab.engines import Region
from forklab.graph import Tensor
from forklab.targets import Target
from forklab_kernels.conv.implicit import Convolution
from forklab_kernels.formulas import Formulas
from forklab_kernels.matmul.engine import MatmulEngine
from forklab_kernels.matmul.product import Product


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

    def product(self, formulas: Formulas, *, boxed: bool) -> Product:
        return Convolution(formulas, boxed=boxed)

    def caps(self, region: Region, target: Target) -> float | str:
        return declining(region, self.case) or 1.0
