"""An engine that doubles a vector on the CPU, rightly or in one of the ways that kernels go wrong."""

import forklab as fl
from forklab.backends.code import Launch, Source
from forklab.backends.cpu.source import IMPORT
from forklab.tile import Buffer

DOUBLE = "for i in range({size}): store(out, i, 1, load(x, i, 1) * f32(2))"
BODIES = {
    "plain": DOUBLE,
    "twin": DOUBLE + "  # other source, and the same binary",
    "slow": f"for _ in range(3000): pause()\n    {DOUBLE}",
    "half": DOUBLE.replace("{size}", "{size} // 2"),
    "empty": "pass",
    "crash": "store(pointer(word(arguments, 0) - word(arguments, 0) + 64, f32), 0, 1, f32(1))",
    "hang": "while block == 0: pause()",
    "rejected": "no_such_function()",
}
BODY = fl.Knob("doubler.body", "slow", "what the kernel does", values=tuple(BODIES))


class Doubler(fl.Engine):
    name = "doubler"
    knobs = (BODY,)
    remark = ""

    def __init__(self, *offered):
        self.offered = offered

    def caps(self, region, target):
        return 100.0

    def forks(self, region, target):
        return [BODY.name]

    def offers(self, region, target, key, chosen):
        return self.offered

    def build(self, region, target, chosen):
        size = region.graph.outputs[0].size
        lines = [
            f"{IMPORT}  # {self.remark}\ndef k(arguments, local, block):",
            "x, out = pointer(word(arguments, 0), f32), pointer(word(arguments, 1), f32)",
            BODIES[chosen[BODY.name]].format(size=size),
        ]
        buffers = tuple(Buffer(role, role, 0, fl.dtypes.f32, size) for role in ("input", "output"))
        return [Source("k", "python", "\n    ".join(lines), buffers, Launch(1))]


def doubling():
    return fl.Graph(fl.tensor("x", (64,), "f32") * 2, name="doubling")


def plan_that_is(body):
    return fl.compile(doubling(), "cpu", {BODY.name: body})


def only_doubler(monkeypatch, *offered):
    """A search would try the built-in engine's leaves too."""
    monkeypatch.setattr("forklab_kernels.rowwise.engine.PointwiseEngine.caps", lambda *_: "it is set aside")
    return fl.register(Doubler(*offered))
