"""Launches an exported NVIDIA plan from its files alone. It needs cuda-bindings, and not forklab.

    forklab compile gemm.1024x1024x1024 --target sm_90 --output gemm
    python launch_exported.py gemm x.bin w.bin y.bin

The files after the directory hold the raw bytes of the inputs, in order; the rest receive the outputs.
"""

import ctypes
import json
import sys
from pathlib import Path

from cuda.bindings import driver


def call(name, *arguments):
    status, *results = getattr(driver, name)(*arguments)
    if status:
        sys.exit(f"{name} failed: {status.name}")
    return results[0] if results else None


def tensor_map(address, layout):
    swizzle = f"{layout['swizzle_bytes']}B" if layout["swizzle_bytes"] else "NONE"
    return call(
        "cuTensorMapEncodeTiled",
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * layout['element_bytes']}"),
        len(layout["shape"]),
        address,
        [driver.cuuint64_t(size) for size in layout["shape"]],
        [driver.cuuint64_t(stride) for stride in [*layout["byte_strides"], 0]],  # never an empty list
        [driver.cuuint32_t(size) for size in layout["box"]],
        [driver.cuuint32_t(1) for _ in layout["box"]],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )


def launch(kernel, image, address_of):
    """`dependent` only allows an early start, so a plain launch is right for every kernel."""
    geometry = kernel["launch"]
    function = call("cuModuleGetFunction", call("cuModuleLoadData", image), kernel["entry"].encode())
    shared = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    call("cuFuncSetAttribute", function, shared, geometry["shared_bytes"])

    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = geometry["blocks"], 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = geometry["threads"], 1, 1
    config.sharedMemBytes = geometry["shared_bytes"]
    if geometry["cluster"] > 8:
        large = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
        call("cuFuncSetAttribute", function, large, 1)
    if geometry["cluster"] > 1:
        cluster = driver.CUlaunchAttribute()
        cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        sides = cluster.value.clusterDim
        sides.x, sides.y, sides.z = geometry["cluster"], 1, 1
        config.attrs, config.numAttrs = [cluster], 1

    values = []
    for argument in kernel["arguments"]:
        address, layout = address_of(argument), argument["tensor_map"]
        values.append(tensor_map(address, layout) if layout else driver.CUdeviceptr(address))
    pointers = (ctypes.c_void_p * len(values))(*(value.getPtr() for value in values))
    call("cuLaunchKernelEx", config, function, ctypes.addressof(pointers), 0)


def main(directory, *paths):
    plan = json.loads(Path(directory, "plan.json").read_text(encoding="utf-8-sig"))
    if plan["version"] != 1 or not plan["arch"].startswith("sm_"):
        sys.exit("this launcher reads version 1 exports for NVIDIA GPUs")
    inputs, outputs = plan["inputs"], plan["outputs"]
    if len(paths) != len(inputs) + len(outputs):
        sys.exit(f"give {len(inputs)} input files and then {len(outputs)} output files")

    call("cuInit", 0)
    call("cuCtxSetCurrent", call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", 0)))
    memory = {
        kind: [int(call("cuMemAlloc", max(each["bytes"], 1))) for each in parts]
        for kind, parts in (("input", inputs), ("output", outputs), ("workspace", [plan["workspace"]]))
    }

    def address_of(place):
        return memory[place["memory"]][place["index"]] + place["offset"]

    if zeroed := plan["workspace"]["zeroed_bytes"]:
        call("cuMemsetD8", memory["workspace"][0], 0, zeroed)
    for tensor, address, path in zip(inputs, memory["input"], paths, strict=False):
        data = Path(path).read_bytes()
        if len(data) != tensor["bytes"]:
            sys.exit(f"{path} has {len(data)} bytes, and {tensor['name']} takes {tensor['bytes']}")
        call("cuMemcpyHtoD", address, data, len(data))
    for kernel in plan["kernels"]:
        launch(kernel, Path(directory, kernel["image"]).read_bytes(), address_of)
    call("cuCtxSynchronize")
    for tensor, path in zip(outputs, paths[len(inputs) :], strict=True):
        data = bytearray(tensor["bytes"])
        call("cuMemcpyDtoH", data, address_of(tensor["home"]), len(data))
        Path(path).write_bytes(data)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(*sys.argv[1:])
