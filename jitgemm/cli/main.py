"""Batched matrix multiplication, written in Python and compiled by Numba."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence

from jitgemm import __version__
from jitgemm.cli.compile_notice import enable_compile_notice

COMMANDS = ("info", "bench", "cost", "run", "precompile")  # each is a module of this package
_EXIT_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="jitgemm", description=__doc__)
    parser.add_argument("--version", action="version", version=f"jitgemm {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    argv = sys.argv[1:] if argv is None else argv
    names = argv[:1] if argv and argv[0] in COMMANDS else COMMANDS  # the other commands take long to import
    modules = {name: importlib.import_module(f"jitgemm.cli.{name}") for name in names}
    for name, module in modules.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    args = parser.parse_args(argv)
    enable_compile_notice()
    try:
        return modules[args.command].run(args)
    except (ValueError, TypeError, OSError, MemoryError) as error:
        print(f"jitgemm {args.command}: error:", *str(error).split(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
