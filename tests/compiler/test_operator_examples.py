"""The operator API down to binaries: the examples, and the recipes as the manual has them."""

import re
import runpy
import sys
from pathlib import Path

import pytest

import forklab as fl
from forklab import operators
from forklab.operators import Context, registry

pytestmark = pytest.mark.needs("clang-22", "ld.lld-22")

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def _registries_restored(monkeypatch):
    monkeypatch.setattr(registry, "_operators", dict(registry._operators))
    monkeypatch.setattr(registry, "_types", {})


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("mha.py --chip MLSS_GFX942", "MHA on gfx942.*supported by attention.*loadable.* 0 spilled"),
        ("gqa.py", "relocatable.*workspace.*relocatable"),
        ("convolution.py", "case 1x1.*case MxN.*case dilated.*case depthwise"),
        ("custom_type.py", r"query_length +1024 +512"),
        ("devices.py", "the best"),
    ],
)
def test_an_example_runs(command, expected, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", command.split())
    runpy.run_path(ROOT / "examples" / sys.argv[0], run_name="__main__")
    assert re.search(expected, capsys.readouterr().out, re.DOTALL)


def test_the_manual_and_its_recipes_run():
    blocks = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs" / "operators.md").read_text("utf-8"), re.DOTALL
    )
    try:
        exec("\n".join(blocks), {"__name__": "manual"})
        assert operators.operators()[-1].name == "RMSNORM"
    finally:
        for name in ("small_heads", "conv_strided"):
            fl.unregister(name)


@pytest.mark.parametrize("chip", ["gfx1100", "sm_90"])
def test_binaries_are_loadable_or_relocatable_and_describe_their_launch(chip):
    context = Context(chip, "QGEMM", "MVN")
    context["QGEMM"].set(m=1)
    for (loadable,), (relocatable,) in zip(
        context.binaries(), context.binaries(relocatable=True), strict=True
    ):
        assert loadable.image.startswith(b"\x7fELF") and loadable.image != relocatable.image
        assert (loadable.launch, loadable.registers) == (relocatable.launch, relocatable.registers)
        assert loadable.registers > 0 and loadable.spilled_bytes == 0 and loadable.launch.blocks > 0
        assert [(each.memory, each.index) for each in loadable.arguments][-1] == ("output", 0)
