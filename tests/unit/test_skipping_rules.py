"""The rules of conftest.py, tried on a small suite of their own."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SUITE = {
    "unit/test_tool.py": "import pytest\n@pytest.mark.needs('no-such-program')\ndef test(): pass",
    "unit/test_module.py": "import pytest\npytest.importorskip('no_such_module')",
    "gpu/test_card.py": "import pytest\ndef test(): pytest.skip('no card')",
}


@pytest.mark.parametrize(("ci", "outcome"), [("", "3 skipped"), ("true", "1 skipped, 2 errors")])
def test_only_gpu_tests_may_skip_in_ci(tmp_path, ci, outcome):
    shutil.copy(Path(__file__).parents[1] / "conftest.py", tmp_path)
    for name, text in SUITE.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    environment = os.environ | {"CI": ci, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "--continue-on-collection-errors", "--disable-warnings"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    assert (
        ", ".join(re.findall(r"\d+ (?:skipped|errors?|passed|failed)", done.stdout.splitlines()[-1]))
        == outcome
    )
