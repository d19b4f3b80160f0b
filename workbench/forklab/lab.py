"""The workbench itself: a user's own copy of the course, open in JupyterLab."""

from collections.abc import Sequence
from importlib import resources
from pathlib import Path

COPIED = ("*.ipynb", "reports/*.toml")  # recordings are read from the package, so they stay there

_JUPYTER_OPTIONS = (
    "--allow-root",  # GPU containers seldom have another user
    # Left alone, JupyterLab asks the internet for news, updates and extensions.
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
)


def shipped_folder() -> Path:
    """Where the course, the report specs and the recordings are installed."""
    return Path(str(resources.files("forklab_notebooks")))


def copy_course(folder: Path) -> list[Path]:
    """Copy the files that `folder` lacks. Returns those left alone although they differ from ours."""
    shipped = shipped_folder()
    kept = []
    for original in sorted(path for pattern in COPIED for path in shipped.glob(pattern)):
        copy = folder / original.relative_to(shipped)
        copy.parent.mkdir(parents=True, exist_ok=True)
        try:
            with copy.open("xb") as file:
                file.write(original.read_bytes())
        except FileExistsError:
            if copy.read_bytes() != original.read_bytes():
                kept.append(copy)
    return kept


def serve(folder: Path, options: Sequence[str] = ()) -> None:
    """Run JupyterLab, on loopback and with a token as is its default, until it is stopped."""
    from jupyterlab.labapp import LabApp

    first = min(shipped_folder().glob("*.ipynb")).name
    opening = [f"--ServerApp.root_dir={folder.resolve()}", f"--LabApp.default_url=/lab/tree/{first}"]
    LabApp.launch_instance(argv=[*_JUPYTER_OPTIONS, *opening, *options])  # type: ignore[no-untyped-call]
