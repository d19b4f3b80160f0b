"""What every test shares: a home of its own, no pins from the shell, and the rules for skipping."""

import os
import shutil
import tempfile
from functools import cache

import pytest

from forklab import env

IN_CI = bool(os.environ.get("CI"))
KEPT_VARIABLES = {"FORKLAB_CPU_VECTOR_BITS", "FORKLAB_GLOBAL_TEST_SEED"}


def pytest_configure(config):
    # Before collection, so that imports and worker processes cannot reach the user's store either.
    patch = pytest.MonkeyPatch()
    for name in set(os.environ) - KEPT_VARIABLES:
        if name.startswith("FORKLAB_"):
            patch.delenv(name)
    home = tempfile.mkdtemp(prefix="forklab-tests-")
    patch.setenv("FORKLAB_HOME", home)
    patch.setenv("MPLBACKEND", "Agg")
    config.add_cleanup(patch.undo)
    config.add_cleanup(lambda: shutil.rmtree(home, ignore_errors=True))


@pytest.fixture
def fresh_home(tmp_path, monkeypatch):
    """An empty FORKLAB_HOME. Other tests share one, and so its cache of binaries."""
    home = tmp_path / "forklab-home"
    monkeypatch.setenv("FORKLAB_HOME", str(home))
    return home


@pytest.fixture
def seed():
    """The seed of the randomised tests."""
    chosen = env.global_test_seed()
    print(f"FORKLAB_GLOBAL_TEST_SEED={chosen}")  # shown when a test fails
    return chosen


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "gpu":
            item.add_marker(pytest.mark.gpu)
        if item.path.parent.name == "browser":
            item.add_marker(pytest.mark.needs("chromium"))


@cache
def _has_gpu():
    from forklab import backends

    return backends.default_target().backend != "cpu"


def _is_present(tool):
    return os.environ.get(tool[1:]) if tool.startswith("$") else shutil.which(tool)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not _has_gpu():
        pytest.skip("needs a GPU")
    missing = [tool for mark in item.iter_markers("needs") for tool in mark.args if not _is_present(tool)]
    if missing:
        pytest.skip(f"needs {', '.join(missing)}")


def _refuse_skip(report):
    """CI installs every tool, so a skip there would hide a broken install."""
    if IN_CI and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"only GPU tests may skip in CI: {report.longrepr[-1]}"


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    if not item.get_closest_marker("gpu"):
        _refuse_skip(report)
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    report = yield
    if collector.path.parent.name != "gpu":
        _refuse_skip(report)
    return report
