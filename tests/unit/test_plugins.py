import os
import subprocess
import sys

import pytest
from toy_engines import linear, plugins, toys  # noqa: F401

import forklab as fl
from forklab.backends.code import Launch, Source
from forklab.engines import registry
from forklab.engines.engine import name_id
from forklab.knobs import builtin

PLUGIN = """
import forklab as fl
from forklab.backends.code import Launch, Source

BODY = "from a file"

class Mine(fl.Engine):
    name = "{name}"
    knobs = (fl.Knob("{name}.block", 2, values=(1, 2)), fl.knobs.builtin.WORK)
    def forks(self, region, target): return ["{name}.block"]
    def caps(self, region, target): return 5
    def build(self, region, target, chosen): return [Source(region.name, "cuda", BODY, (), Launch(1))]

ENGINE_API_VERSION = {version}
ENGINES = (Mine,)
"""
POLICY = """
import forklab as fl

class Wide(fl.Policy):
    name = "Wide"
    def rank(self, schedules): return [fl.Suggestion({"WORK": "w4x2"}, "it is wide")]

POLICY_API_VERSION = 1
POLICIES = (Wide(),)
"""


def write(path, name="mine", version=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(PLUGIN.format(name=name, version=version))


def engine_named(name, *knobs, text="", **members):
    members = {
        "caps": lambda *_: 2.0,
        "build": lambda self, region, *_: [Source(region.name, "cuda", text, (), Launch(1))],
    } | members
    return type("Mine", (fl.Engine,), {"name": name, "knobs": knobs, **members})


def names():
    return [each.name for each in fl.engines()]


def test_ids_are_hipdnns():
    assert name_id("SelectionHeuristic::Config") == 8780545043193714113
    assert name_id("SelectionHeuristic::StaticOrdering") == -5112828146460458467
    assert name_id("") == 0


@pytest.mark.usefixtures("toys")
def test_a_registered_engine_is_in_the_tree_and_running_its_cell_again_replaces_it():
    block = fl.Knob("mine.block", 64, values=(32, 64))
    fl.register(engine_named("mine", block, text="first"))
    assert fl.engine("mine") is fl.engine(name_id("mine")) and fl.engine("mine").knob_lookup == {
        "mine.block": block
    }
    assert block in fl.knobs()
    mine, tiles = fl.forks(linear(), "sm_89").children
    assert [each.knobs["mine.block"] for each in mine.leaves()] == [64, 32] and tiles.value == "tiles"
    assert next(mine.leaves()).knobs["WORK"] == ""
    assert fl.compile(linear(), "sm_89").kernels[0].source.text == "first"
    fl.register(engine_named("mine", block, text="second"))
    with pytest.raises(fl.KnobError):
        fl.register(engine_named("mine", block, block))
    assert fl.compile(linear(), "sm_89", "mine.block=32").kernels[0].source.text == "second"
    fl.unregister("mine")
    with pytest.raises(fl.EngineError, match="unknown engine"):
        fl.engine("mine")


@pytest.mark.usefixtures("toys")
@pytest.mark.parametrize(
    ("plugin", "words"),
    [
        (engine_named("a", fl.Knob("global.mine", 0)), "reserved"),
        (engine_named("a", fl.Knob("global.deterministic", 1)), "reserved"),
        (engine_named("a", fl.Knob("block", 0)), "needs a namespace"),
        (engine_named("a", fl.Knob("a.b", 0), fl.Knob("a.b", 0)), "twice"),
        (engine_named("a", fl.Knob("other.block", 1)), "already declares"),
        (engine_named("a b"), "name must be"),
        (type("Half", (fl.Engine,), {"name": "half"}), "abstract"),
        (object(), "not an engine or a policy"),
    ],
)
def test_a_malformed_engine_is_refused(plugin, words):
    fl.register(engine_named("other", fl.Knob("other.block", 0), builtin.DETERMINISTIC))
    with pytest.raises(fl.ForklabError, match=words):
        fl.register(plugin)
    assert names() == ["tiles", "rows", "other"]


@pytest.mark.usefixtures("toys")
def test_knobs_of_two_plugins_stay_apart(monkeypatch):
    fl.register(engine_named("a", fl.Knob("a.block", 1, maximum=4)))
    fl.register(engine_named("b", fl.Knob("b.block", 1, maximum=99)))
    monkeypatch.setenv("FORKLAB_B_BLOCK", "50")
    knobs = fl.compile(linear(), "sm_89").knobs
    assert (knobs["ENGINE"], knobs["b.block"], "a.block" in knobs) == ("b", 50, False)


@pytest.mark.usefixtures("toys")
def test_a_deprecated_knob_warns_and_still_works():
    fl.register(engine_named("a", fl.Knob("a.old", 1, "use a.new", values=(1, 2), deprecated=True)))
    assert len(list(fl.forks(linear(), "sm_89", {"ENGINE": "a"}).leaves())) == 1
    with pytest.warns(fl.ForklabWarning, match="a.old is deprecated: use a.new"):
        assert fl.compile(linear(), "sm_89", {"a.old": 2}).knobs["a.old"] == 2


@pytest.mark.usefixtures("toys")
def test_an_engine_that_fails_in_caps_only_declines():
    fl.register(engine_named("a", caps=lambda *_: 1 / 0))
    assert "its caps failed with ZeroDivisionError" in fl.compile(linear(), "sm_89").explain()


@pytest.mark.usefixtures("toys")
def test_atomics_in_an_engines_own_source_are_not_deterministic():
    fl.register(engine_named("a", text="atomicAdd(y, x[0]);"))
    assert fl.compile(linear(), "sm_89").knobs["ENGINE"] == "a"
    assert fl.compile(linear(), "sm_89", {"global.deterministic": 1}).knobs["ENGINE"] == "tiles"
    with pytest.raises(fl.PinError, match="atomics"):
        fl.compile(linear(), "sm_89", {"global.deterministic": 1, "ENGINE": "a"})


@pytest.mark.usefixtures("toys")
def test_the_workspace_limit_prunes_by_an_engines_own_knobs():
    def build(self, region, target, chosen):
        scratch = fl.tile.Buffer("table", "scratch", 0, fl.dtypes.u8, chosen["a.table"])
        return [Source(region.name, "cuda", "", (scratch,), Launch(1))]

    fl.register(engine_named("a", fl.Knob("a.table", 300, values=(100, 200, 300)), build=build))
    root = fl.forks(linear(), "sm_89", {"ENGINE": "a", "global.workspace_size_limit": 200})
    assert [leaf.knobs["a.table"] for leaf in root.leaves()] == [100, 200]


@pytest.mark.usefixtures("toys")
def test_a_directory_loads_its_good_plugins_and_reports_the_rest(tmp_path, monkeypatch):
    write(tmp_path / "engines" / "good.py")
    write(tmp_path / "engines" / "newer.py", "newer", version=2)
    write(tmp_path / "engines" / "same_name.py")
    write(tmp_path / "engines" / "_helper.py", "helper")
    (tmp_path / "engines" / "broken.py").write_text("import no_such_module")
    (tmp_path / "engines" / "policy.py").write_text(POLICY)
    (tmp_path / "wide.py").write_text("\ufeff" + POLICY.replace("\n", "\r\n"), encoding="utf-8", newline="")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FORKLAB_PLUGIN_DIR", "engines")
    monkeypatch.setenv("FORKLAB_HEURISTIC_PLUGIN_DIR", str(tmp_path))
    with pytest.warns(fl.ForklabWarning) as caught:
        assert names() == ["mine", "tiles", "rows"]
    reasons = ["no_such_module", "ENGINE_API_VERSION is 2", "ENGINE_API_VERSION is None", "already taken"]
    assert all(reason in str(each.message) for reason, each in zip(reasons, caught, strict=True))
    assert fl.compile(linear(), "sm_89").knobs["ENGINE"] == "tiles"  # only it has the WORK that Wide asks for


@pytest.mark.usefixtures("toys")
def test_a_missing_directory_is_reported(tmp_path, monkeypatch):
    monkeypatch.setenv("FORKLAB_PLUGIN_DIR", str(tmp_path / "absent"))
    with pytest.warns(fl.ForklabWarning, match="not a directory"):
        assert names() == ["tiles", "rows"]


@pytest.mark.usefixtures("plugins")
def test_an_installed_package_is_found_but_not_one_in_the_current_directory(tmp_path, monkeypatch):
    write(tmp_path / "packaged_engine.py")
    (metadata := tmp_path / "packaged-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: packaged\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[forklab.engines]\nmine = packaged_engine\n")
    write(tmp_path / "hipdnn_plugins" / "engines" / "stray.py", "stray")
    with monkeypatch.context() as here:
        here.chdir(tmp_path)
        here.syspath_prepend("")
        with pytest.warns(fl.ForklabWarning, match="current directory"):
            assert not {"mine", "stray"} & set(names())
        assert "packaged_engine" not in sys.modules
    registry._discovered.cache_clear()
    monkeypatch.syspath_prepend(tmp_path)
    assert {"matmul", "mine"} <= set(names())
    with pytest.raises(fl.EngineError, match="already taken"):
        fl.register(engine_named("matmul"))


@pytest.mark.usefixtures("plugins")
def test_local_engines_reach_another_process_by_value(tmp_path, monkeypatch):
    write(tmp_path / "in_file.py", "in_file")
    monkeypatch.setenv("FORKLAB_PLUGIN_DIR", str(tmp_path))
    cell = {"__name__": "__main__"}
    exec(PLUGIN.format(name="in_cell", version=1).replace("from a file", "from a cell"), cell)
    fl.register(cell["Mine"])
    script = (
        "import sys, forklab as fl; fl.engines.registry.restore(sys.stdin.buffer.read())\n"
        "for name in ('in_file', 'in_cell'):\n"
        "    print(fl.compile(fl.workload('gemm.8x8x8'), 'sm_89', name + '.block=1').kernels[0].source.text)"
    )
    variables = os.environ | {"FORKLAB_PLUGIN_DIR": ""}
    done = subprocess.run(
        [sys.executable, "-c", script],
        input=registry.snapshot(),
        env=variables,
        capture_output=True,
        check=False,
    )
    assert done.stdout.decode().splitlines() == ["from a file", "from a cell"], done.stderr.decode()
