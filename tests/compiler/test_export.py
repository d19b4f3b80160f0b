"""Exported plans: the files, and that they are enough to compute the graph."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from emulator import run

import forklab as fl
from forklab import dtypes
from forklab.backends.code import Launch, Source, TensorMap
from forklab.export import export
from forklab.tile import Buffer

pytestmark = pytest.mark.needs("clang-22", "clang++-22", "ld.lld-22")


def emulate(folder, arrays):
    """What a launcher would do, from the files alone, with the source in place of the binary."""
    plan = json.loads((folder / "plan.json").read_text())
    workspace = np.full(plan["workspace"]["bytes"], 0xFF, np.uint8)
    workspace[: plan["workspace"]["zeroed_bytes"]] = 0
    memory = {
        "input": [each.reshape(-1).view(np.uint8) for each in arrays],
        "output": [np.full(each["bytes"], 0xFF, np.uint8) for each in plan["outputs"]],
        "workspace": [workspace],
    }
    target = fl.target(plan["target"])
    for kernel in plan["kernels"]:
        arguments, named = [], {}
        for each in kernel["arguments"]:
            name, whole = each["name"], memory[each["memory"]][each["index"]]
            named[name] = whole[each["offset"] :]
            buffer = Buffer(name, "scratch", 0, dtypes.u8, named[name].size)
            if layout := each["tensor_map"]:
                dtype = {1: dtypes.u8, 2: dtypes.f16, 4: dtypes.f32}[layout.pop("element_bytes")]
                arguments.append(TensorMap(name, buffer, dtype, 0, **layout))
            else:
                arguments.append(buffer)
        text = (folder / kernel["source"]).read_text()
        source = Source(kernel["entry"], target.backend, text, tuple(arguments), Launch(**kernel["launch"]))
        run(source, target, named)
    return [memory[each["home"]["memory"]][each["home"]["index"]] for each in plan["outputs"]]


@pytest.mark.parametrize(
    ("target", "pins"), [("gfx1201", "REDUCE=g2a"), ("sm_90", "WORK=w4x1+p1,STAGE=d2/smem-tma,REDUCE=g2k")]
)
def test_the_files_alone_compute_the_graph(target, pins, tmp_path):
    graph = fl.workload("gemm.f16.70x40x512")
    paths = export(fl.compile(graph, target=target, pins=pins), tmp_path / "new folder")
    assert sorted(paths) == sorted((tmp_path / "new folder").iterdir())
    x, w = fl.random_inputs(graph)
    (result,) = emulate(tmp_path / "new folder", (x, w))
    np.testing.assert_allclose(result.view(np.float16).reshape(70, 40), x.astype(float) @ w.T, atol=5e-3)


@pytest.mark.parametrize("target", ["gfx950", "sm_80"])
def test_the_command_writes_source_binary_and_metadata(target, tmp_path):
    command = ["compile", "softmax.8x1000", "--target", target, "--output", tmp_path]
    subprocess.run([sys.executable, "-m", "forklab", *command], check=True, capture_output=True)
    plan = json.loads((tmp_path / "plan.json").read_text())
    (kernel,) = plan["kernels"]
    assert (plan["version"], plan["target"], kernel["spilled_bytes"]) == (1, target, 0)
    assert kernel["registers"] > 0 and (tmp_path / kernel["image"]).read_bytes().startswith(b"\x7fELF")
    again = fl.compile(fl.workload(plan["graph"]), target=target, pins=plan["pins"])
    assert again.kernels[0].source.text == (tmp_path / kernel["source"]).read_text()


DRIVER = """
#include "recording_driver.c"
int cuCtxSetCurrent(u64 context) OK(depth = context == 0xc0)
int cuMemsetD8(void *to, unsigned char byte, size_t size) IN_CONTEXT(memset(to, byte, size))
int cuMemcpyHtoD(void *to, void *from, size_t size) IN_CONTEXT(memcpy(to, from, size))
int cuMemcpyDtoH(void *to, void *from, size_t size) IN_CONTEXT(memcpy(to, from, size))
"""


def test_the_launcher_gets_through_the_real_bindings(tmp_path):
    """The driver here runs nothing, so the output that is checked is the one that only reshapes an input."""
    here = Path(__file__).parent
    command = ["clang-22", "-shared", "-fPIC", "-w", f"-I{here}", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    x, w = fl.tensor("x", (256, 256), "f16"), fl.tensor("w", (256, 256), "f16")
    graph = fl.Graph(fl.linear(x, w), w.reshape(-1))
    export(fl.compile(graph, target="sm_90", pins="STAGE=d4/smem-tma,CLUSTER=2x1"), tmp_path)
    files = [tmp_path / name for name in ("x", "w", "y", "flat")]
    for array, path in zip(fl.random_inputs(graph), files, strict=False):
        array.tofile(path)
    launcher = here.parents[1] / "examples" / "launch_exported.py"
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    subprocess.run([sys.executable, launcher, tmp_path, *files], env=environment, check=True)
    assert files[3].read_bytes() == files[1].read_bytes()


def test_an_output_that_is_a_view_names_its_home_and_names_stay_text(tmp_path):
    x = fl.tensor('../"x"\n', (4, 6))
    export(fl.compile(fl.Graph(x.reshape(24), x * 2), target="sm_80"), tmp_path)
    plan = json.loads((tmp_path / "plan.json").read_text())
    assert plan["inputs"][0]["name"] == x.name
    assert [(each["home"]["memory"], each["home"]["index"]) for each in plan["outputs"]] == [
        ("input", 0),
        ("output", 1),
    ]


def test_what_cannot_be_exported_says_why(tmp_path):
    graph = fl.workload("softmax.8x1000")
    with pytest.raises(fl.CompileError, match="name a GPU target"):
        export(fl.compile(graph, target="cpu"), tmp_path / "cpu")
    (tmp_path / "file").write_text("mine")
    with pytest.raises(fl.CompileError, match="cannot write"):
        export(fl.compile(graph, target="sm_80"), tmp_path / "file")
    assert [each.read_text() for each in tmp_path.iterdir()] == ["mine"]
