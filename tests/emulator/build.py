"""Compiles the runtime, once, and each kernel for the host. Both are cached by content."""

import functools
import hashlib
import os
import re
import subprocess
import tempfile
from pathlib import Path

from forklab.backends.code import TensorMap

from . import amd, ptx
from .ptx import EmulationError, require

RUNTIME = Path(__file__).parent / "runtime"
CACHE = Path(tempfile.gettempdir()) / f"forklab-emulator-{os.getuid()}"
COMPILER = ["clang++-22", "-std=c++17", "-fuse-ld=lld", "-w", "-march=native", "-fno-strict-aliasing"]
RUNTIME_FLAGS = ["-O2", "-U_FORTIFY_SOURCE", "-fno-omit-frame-pointer", "-fno-exceptions", "-rdynamic"]
KERNEL_FLAGS = [
    *("-shared", "-fPIC", "-nostdlib", "-fno-exceptions", "-gline-tables-only", "-gdwarf-4"),
    "-ftrivial-auto-var-init=pattern",  # a register that was never set holds NaN
    *("-fsanitize=thread", "-fno-sanitize-thread-func-entry-exit", "-fno-sanitize-thread-atomics"),
    *("-mllvm", "-tsan-instrument-read-before-write"),
]


@functools.cache
def _runtime_text():
    return "".join(path.read_text() for path in sorted(RUNTIME.iterdir()))


def _compile(text, flags):
    CACHE.mkdir(mode=0o700, exist_ok=True)
    result = CACHE / hashlib.sha256(repr((_runtime_text(), text, flags)).encode()).hexdigest()[:24]
    if not result.exists():
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            command = [*COMPILER, *flags, f"-I{RUNTIME}", "-xc++", "-", "-o", f"{folder}/built"]
            done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
            if done.returncode:
                raise EmulationError(f"the host compiler refused the source:\n{done.stderr[:3000]}")
            Path(folder, "built").rename(result)
    return result


def runtime():
    return _compile(
        "".join(f'#include "{path.name}"\n' for path in sorted(RUNTIME.glob("*.cpp"))), RUNTIME_FLAGS
    )


def kernel(source, target):
    text = source.text
    declaration = r"extern\s+(?:__shared__|__attribute__\(\(shared)[^;]*?(\w+)\s*\[\s*\][^;]*;"
    header = f"#define EMULATE_{source.language.upper()}\n#define EMULATE_LANES {target.lanes}\n"
    header += '#include "device.h"\n'
    for name in set(re.findall(declaration, text)):
        header += f"static unsigned char*& {name} = emu::shared_memory;\n"
    text = re.sub(declaration, "", text)
    if source.language == "cuda":
        text = ptx.translate(text)
    else:
        header += amd.define_builtins(text, target)
    bound = re.search(r"(?:__launch_bounds__\(|amdgpu_flat_work_group_size\(\d+,\s*)(\d+)", text)
    require(not bound or source.launch.threads <= int(bound[1]), "more threads than the launch bounds allow")
    arguments = ", ".join(
        f"emu::{'ByValue' if isinstance(each, TensorMap) else 'Pointer'}{{arguments[{position}]}}"
        for position, each in enumerate(source.arguments)
    )
    entry = f'extern "C" void emu_entry(void** arguments) {{ {source.name}({arguments}); }}'
    return _compile(f'{header}#line 1 "kernel"\n{text}\n#line 1 "entry"\n{entry}\n', KERNEL_FLAGS)


def with_source_lines(report, library, source):
    """The runtime's report, with each code offset replaced by the line of the source that it came from."""
    offsets = sorted(set(re.findall(r" @([0-9a-f]+)", report)))
    found = subprocess.run(
        ["addr2line", "-e", library, *offsets], input="", capture_output=True, text=True, check=True
    )
    lines = source.text.splitlines()
    places = {}
    for offset, place in zip(offsets, found.stdout.splitlines(), strict=True):
        if match := re.search(r"\bkernel:([1-9]\d*)", place):
            places[offset] = f"\n    line {match[1]}: {lines[int(match[1]) - 1].strip()[:160]}"
    return re.sub(r" @([0-9a-f]+)", lambda match: places.get(match[1], ""), report)
