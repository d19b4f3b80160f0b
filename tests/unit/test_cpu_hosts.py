"""Code for processors that are not here: it is compiled and read, but not run."""

import importlib
import re
from dataclasses import replace

import llvmlite.binding as llvm
import pytest

import forklab as fl
from forklab import backends
from forklab.backends.cpu.host import Host, host
from forklab.report.bounds import Bound
from forklab.targets import target

AVX2 = ("+avx", "+avx2", "+fma", "+f16c")
# Each with its multiply-add on a whole vector, and how many of them fill its registers.
HOSTS = {
    "AVX-512": (Host("x86_64-unknown-linux-gnu", "sapphirerapids", (*AVX2, "+avx512f")), r"vfmadd.*zmm", 24),
    "Windows": (Host("x86_64-pc-windows-msvc-elf", "haswell", AVX2), r"vfmadd.*ymm", 12),
    "macOS": (Host("arm64-apple-darwin", "apple-m1", ()), r"fmla.*4s", 24),
    "SSE2": (Host("x86_64-unknown-linux-gnu", "x86-64", ()), r"mulps", 12),
}
IN_EVERY_C_LIBRARY = {"memset", "memcpy", "bzero", "floorf"}


@pytest.mark.parametrize("name", HOSTS)
def test_a_matmul_fills_the_vector_registers_and_needs_no_runtime(name, monkeypatch):
    other, multiply, count = HOSTS[name]
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    monkeypatch.setattr(importlib.import_module(Host.__module__), "_host", lambda bits: other)
    chip = replace(target("cpu"), card=name)  # so that no plan is shared with this machine's
    (kernel,) = fl.compile(fl.workload("gemm_bias_gelu.f16.380x384x250"), target=chip).kernels
    assembly = backends.disassemble(kernel.binary, chip)
    blocks = re.split(r"^\.?LBB\w+:|^\s+(?:j|b\.|cb)\w+\s.*", assembly, flags=re.MULTILINE)
    assert count in [len(re.findall(multiply, block)) for block in blocks]
    assert (
        set(re.findall(r"(?:movabsq\s+\$|\sbl\s+_|adrp\s+\w+, _)([A-Za-z_]\w*)", assembly))
        <= IN_EVERY_C_LIBRARY
    )


@pytest.mark.parametrize(
    ("name", "microseconds"), [("gemm.f32.2048x2048x2048", 37_731), ("gemm.f32.1x4096x1024", 202)]
)
def test_the_floor_is_below_what_two_cores_of_a_zen_5_have_taken(name, microseconds):
    cpu = target("cpu")
    assert Bound.of(fl.workload(name), cpu).floor_us * cpu.units < microseconds * 2


def test_a_target_that_is_not_a_name_is_refused():
    with pytest.raises(fl.TargetError, match="the targets are"):
        target(["cpu"])


def test_a_width_that_is_not_one_is_refused(monkeypatch):
    monkeypatch.setenv("FORKLAB_CPU_VECTOR_BITS", "avx2")
    with pytest.raises(fl.ForklabError, match="128, 256 or 512"):
        host()
