"""`forklab tune`"""

from pathlib import Path

import forklab as fl
from forklab.cli.common import add_graph_arguments, graph_of, parser_for, pins_of


def main(arguments: list[str]) -> int:
    parser = parser_for("tune")
    parser.epilog = "An interrupt keeps what was measured, and the same command continues from it."
    add_graph_arguments(parser)
    parser.add_argument("--seconds", type=float, default=10, help="the time budget (default: %(default)s)")
    parser.add_argument("--strategy", default="guided", help="guided (the default), random or exhaustive")
    parser.add_argument(
        "--devices", metavar="A,B,...", help="indices or labels; with --ray, how many to take"
    )
    parser.add_argument("--ray", metavar="ADDRESS", help="measure on this Ray cluster")
    parser.add_argument("--seed", type=int, default=0, help="of the search")
    parser.add_argument("--restart", action="store_true", help="read neither the store nor the goldens")
    parser.add_argument("--golden", type=Path, metavar="FILE", help="add the winner to this golden file")
    parser.add_argument("--rules", type=Path, metavar="FILE", help="write the winner as a rule file")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="write every candidate's result")
    options = parser.parse_args(arguments)
    devices = options.devices and options.devices.split(",")
    if options.ray and devices:
        if not options.devices.isdecimal():
            parser.error("with --ray, --devices is a count")
        devices = int(options.devices)

    from forklab.report.table import write_records
    from forklab.tune import save_golden, tune

    study = tune(
        graph_of(options),
        options.target,
        pins_of(options),
        seconds=options.seconds,
        strategy=options.strategy,
        devices=devices,
        ray=options.ray,
        seed=options.seed,
        resume=not options.restart,
    )
    print(study)
    print(f"{study.rate:.1f} binaries built, verified and timed per second")
    if options.csv:
        frame = study.to_frame().drop(columns="samples")
        frame["flags"] = frame["flags"].str.join("; ")
        write_records(frame.astype(object).fillna("").to_dict("records"), options.csv)
    if study.interrupted or study.measurement is None:
        raise KeyboardInterrupt
    if options.golden:
        save_golden(study.best, study.measurement, options.golden)
    if options.rules:
        fl.save_rules(options.rules, study)
    return 0
