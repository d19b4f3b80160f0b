import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import forklab as fl


def test_every_public_name_loads_and_others_do_not():
    assert {"compile", "forks", "tensor", "tune", "PinError"} <= set(dir(fl))
    for name in dir(fl):
        getattr(fl, name)
    with pytest.raises(AttributeError, match="complie"):
        fl.complie  # noqa: B018


def test_graph_is_the_class_where_file_names_ignore_case(monkeypatch):
    """On macOS and Windows, a folder named `Graph` seems to exist."""
    monkeypatch.setattr(Path, "is_dir", lambda path: path.with_name(path.name.lower()).exists())
    monkeypatch.delitem(vars(fl), "Graph", raising=False)
    assert fl.Graph is fl.graph.Graph


def test_a_package_can_also_be_its_main_function():
    import forklab.measure.timing as timing

    assert fl.measure.timing is timing and "plan" in inspect.signature(fl.measure).parameters
    assert fl.engines.Engine is fl.Engine and all(isinstance(each, fl.Engine) for each in fl.engines())


def test_compiling_for_a_gpu_imports_nothing_heavy():
    script = (
        "import sys, forklab as fl; assert 'numpy' not in sys.modules\n"
        "fl.compile(fl.workload('softmax.8x64'), 'sm_90').ir('source')\n"
        "print(*{'numba', 'pandas', 'matplotlib', 'torch', 'IPython'} & set(sys.modules))"
    )
    assert (
        subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout.strip() == b""
    )


def test_only_env_reads_our_variables():
    files = Path(fl.__file__).parent.rglob("*.py")
    readers = [
        each.name for each in files if re.search(r"(environ|getenv).*FORKLAB_", each.read_text("utf-8"))
    ]
    assert readers == ["env.py"]
