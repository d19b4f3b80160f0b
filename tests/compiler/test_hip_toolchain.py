"""Real code objects for every AMD target, from hipRTC and from clang."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest

import forklab as fl
from forklab import backends
from forklab.backends.code import Launch, Source
from forklab.backends.hip import toolchain
from forklab.measure import probes
from forklab.targets import TARGETS

pytestmark = pytest.mark.needs("$ROCM_PATH", "clang-22", "ld.lld-22", "llvm-objdump-22")

AMD = [each for each in TARGETS.values() if each.backend == "hip"]
GFX942 = TARGETS["gfx942"]
# One workload of each family, and whether it must use matrix instructions.
FAMILIES = {
    "gemm_bias_gelu.4096x3072x768": True,
    "attention.b1h16kv8q512k512d128.causal": True,
    "conv_bias_relu.n32c64hw56k64r3d1g1": True,
    "conv_bias_relu.n32c96hw56k96r7d1g96": False,
    "rmsnorm.16384x4096": False,
}


def source_of(body, **options):
    text = f'extern "C" __attribute__((global)) void k(float* x, int* at) {{ {body} }}'
    return Source("k", "hip", text, (), Launch(1), **options)


@pytest.mark.parametrize("target", AMD, ids=str)
def test_default_picks_use_the_matrix_instructions_and_do_not_spill(target):
    x = fl.tensor("x", (1000, 1000), "bf16")
    graphs = {fl.workload(name): uses for name, uses in FAMILIES.items()} | {
        fl.Graph(fl.gelu(x.T) + x): False
    }
    for graph, uses_matrices in graphs.items():
        plan = fl.compile(graph, target=target)
        assert (f"v_{target.instructions[0].name}_f32_16x16x" in plan.ir("asm")) == uses_matrices, plan
        for kernel in plan.kernels:
            assert kernel.binary.registers > 0 and kernel.binary.spilled_bytes == 0, kernel
            (facts,) = toolchain.metadata(kernel.binary.image)["amdhsa.kernels"]
            assert facts[".wavefront_size"] == target.lanes
            assert facts[".max_flat_workgroup_size"] == kernel.source.launch.threads


@pytest.mark.parametrize("target", AMD, ids=str)
def test_every_matrix_instruction_assembles(target):
    for instruction in target.instructions:
        graph = fl.workload(f"gemm.{instruction.operand}.32x32x64")
        listing = fl.compile(graph, target=target, pins="WORK=w1x1,TILE=f1x1,REDUCE=").ir("asm")
        assert f"v_{instruction.name}_{instruction.accumulator}_16x16x{instruction.k}" in listing


def test_hiprtc_builds_what_it_knows_and_clang_the_rest(monkeypatch):
    monkeypatch.setattr(toolchain, "_hiprtc_version", lambda: (6, 3, 1))
    assert toolchain._toolchain.__wrapped__("gfx1201")[0] == "hipRTC 6.3.1"
    assert "clang version" in toolchain._toolchain.__wrapped__("gfx950")[0]
    monkeypatch.undo()
    assert backends.compiler(GFX942).startswith("hipRTC")


def test_with_no_toolchain_the_error_says_what_to_install(tmp_path):
    command = [
        sys.executable,
        "-m",
        "forklab",
        "compile",
        "softmax.8x8",
        "--target",
        "gfx942",
        "--output",
        tmp_path,
    ]
    environment = os.environ | {
        "PATH": str(tmp_path),
        "ROCM_PATH": str(tmp_path),
        "FORKLAB_HOME": str(tmp_path),
    }
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode and "install ROCm 6.0" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("name", ["gfx942", "gfx950"])
def test_rejections_scratch_and_relocatable_code(name):
    target = TARGETS[name]
    with pytest.raises(fl.CompileError, match="undeclared identifier 'nothing'"):
        backends.build(source_of("x[0] = nothing;"), target)
    indexed = "float a[999]; for (int i = 0; i < 999; i++) a[at[i]] = x[i]; x[0] = a[at[0] / 2];"
    assert backends.build(source_of(indexed), target).spilled_bytes >= 4 * 999
    assert backends.build(source_of("x[0] = 1;", relocatable=True), target).image.startswith(b"BC\xc0\xde")


def test_the_entry_point_is_found_by_its_name():
    source = source_of("x[0] = 1;")
    two = replace(source, text='extern "C" __attribute__((global)) void other() {}\n' + source.text)
    assert backends.build(two, GFX942).registers == backends.build(source, GFX942).registers
    with pytest.raises(fl.CompileError, match=r"no extern \"C\" kernel named absent; it has \['k'\]"):
        backends.build(replace(source, name="absent"), GFX942)


def test_a_compiler_that_dies_is_an_error(monkeypatch):
    monkeypatch.setattr(
        toolchain, "_toolchain", lambda arch: ("it", (sys.executable, "-c", "import os; os._exit(9)"))
    )
    with pytest.raises(fl.CompileError, match="it rejected k .status 9"):
        toolchain.build(source_of(""), GFX942)


def test_the_measuring_kernels_build():
    assert "global_load" in backends.disassemble(backends.build(probes.evict_source(GFX942), GFX942), GFX942)
