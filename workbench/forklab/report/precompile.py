"""Compiles the torch.compile peers on all cores at once, so that timing finds them cached on disk."""

from __future__ import annotations

import os
import queue
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np

from forklab import backends, logs, targets
from forklab.backends.device import Device
from forklab.errors import ForklabError
from forklab.graph import Graph, from_json, to_json
from forklab.graph.data import array_shape, numpy_dtype
from forklab.measure.buffers import Buffers
from forklab.measure.contestants import make_peer
from forklab.measure.worker import Worker, heartbeat

SLOW_PEERS = ("max-autotune", "compile")  # the slowest first, so that no core is left with it at the end
_PATIENCE_SECONDS = 900
_BYTES_PER_PROCESS = 4 << 30  # of the device: a context, a graph's tensors and the autotuner's copies
log = logs.logger(__name__)


def precompile(tasks: Sequence[tuple[Graph, str]], device: Device) -> None:
    """A peer that fails here is only not cached: timing builds it again, and reports why it fails."""
    pending: queue.SimpleQueue[tuple[Graph, str] | None] = queue.SimpleQueue()
    count = min(len(tasks), targets.target("cpu").units, max(1, device.memory_bytes // _BYTES_PER_PROCESS))
    for task in [*sorted(tasks, key=lambda task: SLOW_PEERS.index(task[1])), *[None] * count]:
        pending.put(task)

    def drain(worker: Worker) -> None:
        while worker.is_alive and (task := pending.get()):
            try:
                worker.call(_compile_peer, to_json(task[0]), task[1], device.target, device.label)
            except ForklabError as error:
                log.warning("could not precompile %s for %s: %s", task[1], task[0].name, error)

    # The workers close first, so that an interrupt does not wait for them.
    with ThreadPoolExecutor(count) as pool, ExitStack() as stack:
        list(pool.map(drain, [stack.enter_context(closing(Worker())) for _ in range(count)]))


def _compile_peer(text: str, peer: str, target: targets.Target, label: str) -> None:
    heartbeat(peer, _PATIENCE_SECONDS)
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # every core has a process already
    device, graph = backends.find_device(target, label), from_json(text)
    zeros = [np.zeros(array_shape(each), numpy_dtype(each.dtype)) for each in graph.inputs]
    try:
        make_peer(peer, graph, Buffers(graph, device, zeros))
    except Exception as error:  # PyTorch can raise anything, and the worker is still good for the next
        raise ForklabError(str(error)) from None
