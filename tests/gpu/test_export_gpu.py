"""An exported plan is launched from its files, by a program that cannot import forklab."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import forklab as fl
from forklab import backends
from forklab.export import export

LAUNCHER = Path(__file__).parents[2] / "examples" / "launch_exported.py"
WITHOUT_FORKLAB = (
    "import runpy, sys; sys.modules['forklab'] = None; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
)


@pytest.mark.parametrize(
    ("name", "pins"),
    [
        ("gemm.f16.1024x1024x1024", "STAGE=d4/smem-tma,CLUSTER=2x1"),
        ("gemm.f16.16x16x4096", "REDUCE=g4a"),
        ("swiglu_block.f16.32x1024x3072", None),
    ],
)
def test_the_launcher_computes_the_graph(name, pins, tmp_path):
    target = backends.default_target()
    if target.backend != "cuda" or ("tma" in str(pins) and "smem-tma" not in target.transports):
        pytest.skip("needs an NVIDIA GPU that has these features")
    graph = fl.workload(name)
    export(fl.compile(graph, pins=pins), tmp_path)
    arrays = fl.random_inputs(graph)
    paths = [tmp_path / f"{number}.bin" for number in range(len(arrays) + 1)]
    for array, path in zip(arrays, paths, strict=False):
        array.tofile(path)
    subprocess.run([sys.executable, "-c", WITHOUT_FORKLAB, LAUNCHER, tmp_path, *paths], check=True)
    (expected,) = fl.reference(graph, arrays)
    np.testing.assert_allclose(np.fromfile(paths[-1], np.float16), expected.reshape(-1), rtol=1e-2, atol=1e-2)
