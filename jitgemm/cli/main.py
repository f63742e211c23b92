"""Batched matrix multiplication, written in Python and compiled by Numba."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from jitgemm import __version__
from jitgemm.cli import bench, cost, info, precompile, run

COMMANDS = {"info": info, "bench": bench, "cost": cost, "run": run, "precompile": precompile}
_EXIT_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="jitgemm", description=__doc__)
    parser.add_argument("--version", action="version", version=f"jitgemm {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    args = parser.parse_args(argv)
    try:
        return COMMANDS[args.command].run(args)
    except (ValueError, TypeError, OSError, MemoryError) as error:
        print(f"jitgemm {args.command}: error:", *str(error).split(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
