"""`forklab goldens`"""

from forklab.cli.common import parser_for, print_table
from forklab.errors import StoreError


def main(arguments: list[str]) -> int:
    parser = parser_for("goldens")
    actions = parser.add_subparsers(dest="action", required=True)
    export = actions.add_parser("export", help="add the winners of this machine's searches to FILE")
    export.add_argument("file")
    actions.add_parser("import", help="let compiles on this machine use FILE").add_argument("file")
    replay = actions.add_parser("replay", help="rebuild, verify and time each golden")
    replay.add_argument("file", nargs="?", help="(default: the installed goldens for the devices here)")
    replay.add_argument("--device", help="an index or a label from `forklab devices`")
    options = parser.parse_args(arguments)

    from forklab.tune import export_goldens, import_goldens, replay_goldens

    if options.action != "replay":
        goldens = (export_goldens if options.action == "export" else import_goldens)(options.file)
        print_table(
            ("golden", "device", "recorded us"),
            ((each.name, each.device, each.median_us) for each in goldens),
        )
        return 0
    results = list(replay_goldens(options.file, device=options.device))
    if not results:
        raise StoreError("there is no golden to replay: `forklab tune --golden FILE` makes one")
    print_table(
        ("golden", "recorded us", "now us", "status"),
        ((now.name, golden.median_us, now.median_us, now.reason or now.status) for golden, now in results),
    )
    return int(not all(now.ok for _, now in results))
