"""`forklab lab`"""

from pathlib import Path

from forklab import lab
from forklab.cli.common import note, parser_for


def main(arguments: list[str]) -> int:
    parser = parser_for("lab")
    parser.epilog = "Other options, such as --no-browser or --port=8899, go to JupyterLab."
    parser.add_argument(
        "--folder",
        type=Path,
        default="forklab-notebooks",
        help="for your copy of the course; no file there is ever replaced (default: %(default)s)",
    )
    parser.add_argument("--copy-only", action="store_true", help="copy the course, and start nothing")
    options, for_jupyter = parser.parse_known_args(arguments)
    if options.copy_only and for_jupyter:
        parser.error(f"unrecognized arguments: {' '.join(for_jupyter)}")
    for path in lab.copy_course(options.folder):
        note(f"kept your {path}; delete it to get the original back")
    note(f"the course is in {options.folder.resolve()}")
    if not options.copy_only:
        lab.serve(options.folder, for_jupyter)
    return 0
