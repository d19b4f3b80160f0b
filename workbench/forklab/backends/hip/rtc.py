"""hipRTC as a command: options as arguments, source on standard input, the result on standard output.

With no arguments it prints HIP's version. It has a process to itself because LLVM ends the process on some
inputs, compiles one source at a time, and may need a newer C++ library than the one that NumPy has loaded.
"""

import sys

from rocm.bindings import hip, hiprtc


def main(options: list[str]) -> int:
    if not options:
        print(hip.hipRuntimeGetVersion()[1])  # hiprtcVersion gives that of the interface, which never changes
        return 0
    encoded = [option.encode() for option in options]
    source = sys.stdin.buffer.read()
    _, program = hiprtc.hiprtcCreateProgram(source, b"kernel.hip", 0, [], [])
    (status,) = hiprtc.hiprtcCompileProgram(program, len(encoded), encoded)

    def read(part: str) -> bytearray:
        content = bytearray(getattr(hiprtc, f"hiprtcGet{part}Size")(program)[1])
        if content:
            getattr(hiprtc, f"hiprtcGet{part}")(program, content)
        return content

    sys.stderr.buffer.write(read("ProgramLog").rstrip(b"\0"))
    if not status:
        sys.stdout.buffer.write(read("Bitcode" if "-fgpu-rdc" in options else "Code"))
    return int(status)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
