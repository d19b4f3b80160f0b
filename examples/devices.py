"""The devices present and their features. `forklab devices` prints the same as a table."""

from forklab import backends

best = backends.find_device(backends.default_target())
for device in backends.devices():
    chip = device.target
    print(f"{device}{', the best' if device is best else ''}")
    print(
        f"  {device.memory_bytes >> 20} MiB, {chip.lanes} lanes, {chip.shared_bytes} bytes of shared memory"
    )
    print(f"  matrix instructions: {', '.join(map(str, chip.instructions)) or 'none'}")
