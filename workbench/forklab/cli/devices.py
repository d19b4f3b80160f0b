"""`forklab devices`"""

from __future__ import annotations

from typing import TYPE_CHECKING

from forklab.cli.common import parser_for, print_table

if TYPE_CHECKING:
    from forklab.targets import Target


def main(arguments: list[str]) -> int:
    parser = parser_for("devices")
    parser.add_argument("--targets", action="store_true", help="list every target, present or not")
    options = parser.parse_args(arguments)

    from forklab import backends, targets

    if options.targets:
        rows = ((each.name, each.card, _features(each)) for each in targets.TARGETS.values())
        print_table(("target", "modelled on", "features"), rows)
        return 0
    best = backends.find_device(backends.default_target())
    print_table(
        ("device", "name", "target", "GiB", "driver", "features"),
        (
            (
                each.label + " (best)" * (each is best),
                each.name,
                each.target.name,
                each.memory_bytes / 2**30,
                each.driver,
                _features(each.target),
            )
            for each in backends.devices()
        ),
    )
    return 0


def _features(target: Target) -> str:
    if target.backend == "cpu":
        return f"{target.units} cores"
    operands: dict[str, dict[str, None]] = {}
    for each in target.instructions:
        operands.setdefault(each.name, {})[each.operand.name] = None
    features = [f"{target.units} units of {target.lanes} lanes", f"{target.shared_bytes >> 10} KiB shared"]
    features += [f"{name} ({' '.join(dtypes)})" for name, dtypes in operands.items()]
    features += [each for each in target.transports if each != "smem"]
    features += [f"clusters of {target.largest_cluster}"] * (target.largest_cluster > 1)
    return ", ".join(features)
