"""`forklab run`"""

import forklab as fl
from forklab.cli import common


def main(arguments: list[str]) -> int:
    parser = common.parser_for("run")
    common.add_graph_arguments(parser)
    parser.add_argument("--bench", action="store_true", help="time the plan and its peers, once verified")
    common.add_peers_argument(parser, "all but the two that compile")
    parser.add_argument("--warm", action="store_true", help="time with the data in the cache")
    parser.add_argument("--device", help="an index or a label from `forklab devices`")
    parser.add_argument("--seed", type=int, help="of the random inputs (default: a new one)")
    parser.add_argument("--in-process", action="store_true", help="use no worker, so that profilers see it")
    options = parser.parse_args(arguments)
    if not options.bench and (options.peers or options.warm):
        parser.error("--peers and --warm need --bench")

    from forklab import backends
    from forklab.measure import Meter, peers_for

    graph = common.graph_of(options)
    plan = fl.compile(graph, options.target, common.pins_of(options))
    device = backends.find_device(plan.target, options.device)
    print(plan, flush=True)
    with Meter(device.label, isolated=not options.in_process) as meter:
        if options.bench:
            peers = peers_for(graph, plan.target, compiled=False) if options.peers is None else options.peers
            timing = fl.Timing(rotating=0 if options.warm else None)
            results = fl.compare(plan, peers, timing, device=meter, seed=options.seed)
        else:
            results = [fl.verify(plan, device=meter, seed=options.seed)]
    ours = results[0]
    if not ours.ok:
        raise fl.MeasureError(f"{ours.status}: {ours.reason}")
    print(f"verified on {device} with seed {ours.seed}: its worst error is {ours.error:.0%} of the tolerance")
    if options.bench:
        print(f"\n{timing.mode} cache:")
        common.print_measurements(results)
    return 0
