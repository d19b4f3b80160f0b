"""The processor that kernels are built for: this one, or a narrower one that it can stand in for."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

from forklab import env

# What an x86 processor with vectors of at most this many bits lacks.
_BEYOND = {256: ("avx512", "avx10", "evex"), 128: ("avx", "evex", "fma", "f16c", "xop", "vaes", "vpclmul")}


@dataclass(frozen=True)
class Host:
    triple: str
    model: str  # as LLVM names it
    features: tuple[str, ...]  # each starts with + or -

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def lanes(self) -> int:
        """How many f32 values fill a vector register."""
        return 16 if "+avx512f" in self.features else 8 if "+avx" in self.features else 4

    @property
    def registers(self) -> int:
        return 32 if self.is_arm or self.lanes == 16 else 16

    @property
    def converts_f16(self) -> bool:
        return self.is_arm or "+f16c" in self.features

    def machine(self) -> Any:
        """LLVM's code generator for it."""
        import llvmlite.binding as llvm

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        features = ",".join(self.features)
        return llvm.Target.from_triple(self.triple).create_target_machine(self.model, features, 3, jit=True)


def host() -> Host:
    return _host(env.cpu_vector_bits())


@cache
def _host(widest: int) -> Host:
    import llvmlite.binding as llvm

    absent = _BEYOND.get(widest, ())
    found = sorted(llvm.get_host_cpu_features().items())
    features = [("+" if present and not name.startswith(absent) else "-") + name for name, present in found]
    return Host(llvm.get_process_triple(), llvm.get_host_cpu_name(), tuple(features))
