"""From a kernel's Python source to machine code: numba types and lowers it, and LLVM does the rest.

This calls numba's stages one by one. `njit` would run passes that a kernel does not need, and would leave
code that only numba can load; an object file loads in milliseconds, without importing numba at all.
"""

from __future__ import annotations

import copy
from functools import cache, partial
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import types
from numba.core.compiler import Flags, run_frontend
from numba.core.compiler_lock import global_compiler_lock
from numba.core.errors import NumbaError
from numba.core.funcdesc import PythonFunctionDescriptor
from numba.core.lowering import Lower
from numba.core.registry import cpu_target
from numba.core.targetconfig import ConfigStack
from numba.core.typed_passes import type_inference_stage

from forklab.backends.code import Source
from forklab.backends.cpu.cores import ENTRY
from forklab.backends.cpu.host import host
from forklab.backends.cpu.memory import KERNEL
from forklab.errors import CompileError

if host().triple.startswith("x86"):
    # In LLVM 22 this pass aborts the process on a masked load whose constant mask covers a whole register.
    llvm.set_option("forklab", "-x86-disable-avoid-SFB")


def optimised(source: Source) -> llvm.ModuleRef:
    namespace: dict[str, Any] = {"__name__": __name__}
    with global_compiler_lock, ConfigStack().enter(Flags()):
        try:
            exec(compile(source.text, f"<{source.name}>", "exec"), namespace)
            lowered = _lower(namespace[source.name])
        except (SyntaxError, NumbaError) as error:
            raise CompileError(f"numba rejected {source.name}: {error}") from error
    machine = host().machine()
    lowered.triple, lowered.data_layout = machine.triple, str(machine.target_data)
    module = llvm.parse_assembly(str(lowered))
    module.verify()
    # The source says what is a vector. Further vectorising would only cost time.
    options = llvm.create_pipeline_tuning_options(2)
    options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = False
    options.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    for function in module.functions:
        if function.is_declaration and function.name.startswith(("_Z", "numba", "NRT", "Py")):
            raise CompileError(f"{source.name} calls {function.name}, which only numba's runtime has")
    return module


@cache
def _remembering_context() -> Any:
    """numba tries every overload of `+` each time it meets one, and kernels ask the same few things."""
    typing = copy.copy(cpu_target.typing_context)
    resolve = cache(partial(cpu_target.typing_context.resolve_function_type, kws={}))
    typing.resolve_function_type = lambda function, arguments, _: resolve(function, tuple(arguments))
    return typing


def _lower(function: Any) -> ir.Module:
    context = cpu_target.target_context.subtarget(enable_nrt=False)
    context.refresh()
    typing = _remembering_context()
    arguments = (types.int64,) * len(KERNEL.args)
    bytecode = run_frontend(function)
    inferred = type_inference_stage(typing, context, bytecode, arguments, types.none)
    descriptor = PythonFunctionDescriptor.from_specialized_function(
        bytecode, inferred.typemap, types.none, inferred.calltypes, context.mangler, True, False, ()
    )
    library = context.codegen().create_library(ENTRY)
    with context.push_code_library(library):
        lowering = Lower(context, library, descriptor, bytecode)
        lowering.lower_normal_function(descriptor)
    lowering.function.linkage = "internal"

    entry = ir.Function(lowering.module, KERNEL, ENTRY)
    entry.attributes.add("nounwind")
    builder = ir.IRBuilder(entry.append_basic_block())
    context.call_conv.call_function(builder, lowering.function, types.none, arguments, entry.args)
    builder.ret_void()
    return lowering.module
