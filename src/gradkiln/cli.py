"""The `gradkiln` command. Each subcommand's module has an `add_command(subparsers)`.

That function adds a parser and sets its default `run` to a function of the parsed arguments, which may return an
exit status. Every such module is imported on each run, so it must import heavy packages only when it needs them.
"""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence

from gradkiln import __version__

__all__ = ["main"]

_COMMANDS: list[str] = [
    # One line each.
    "gradkiln.training.demo",
    "gradkiln.doctor",
    "gradkiln.inspection",
    "gradkiln.formats.c_export.command",
]


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line and return its exit status. Bad input ends in one line of explanation, not a traceback."""
    parser = argparse.ArgumentParser(prog="gradkiln", description="Train, convert and export gradkiln models.")
    parser.add_argument("--version", action="version", version=f"gradkiln {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in _COMMANDS:
        importlib.import_module(module).add_command(subparsers)
    arguments = parser.parse_args(argv)
    try:
        return arguments.run(arguments) or 0
    except (FloatingPointError, ImportError, NotImplementedError, OSError, ValueError) as error:
        print(f"gradkiln: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
