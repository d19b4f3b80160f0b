"""`python -m forklab` is the `forklab` command."""

from forklab.cli import main

if __name__ == "__main__":  # spawned workers import this module too
    raise SystemExit(main())
