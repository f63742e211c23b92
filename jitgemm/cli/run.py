"""Run a Python script or module with NumPy's matrix products on jitgemm's kernels."""

from __future__ import annotations

import argparse
import runpy
import sys
from pathlib import Path

from jitgemm import patch_numpy


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] (SCRIPT | -m MODULE) [ARGS ...]"
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument("argv", nargs=argparse.REMAINDER, metavar="ARGS", help="the program and its arguments")


def run(args: argparse.Namespace) -> int:
    if not args.argv:
        raise ValueError("expected a script, or -m and a module name")
    target = args.argv[0]
    import_directory = Path.cwd() if args.is_module else Path(target).resolve(strict=True).parent
    sys.argv = args.argv
    if not sys.flags.safe_path:
        sys.path[0] = str(import_directory)
    patch_numpy()  # not undone: the program's threads and exit handlers outlive this function
    try:
        if args.is_module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(str(Path(target).absolute()), run_name="__main__")
    except Exception as error:
        _print_traceback(error)
        return 1
    return 0


def _print_traceback(error: Exception) -> None:
    """Report the program's exception as the interpreter would, without the frames of this module and of runpy."""
    traceback = error.__traceback__
    while traceback and traceback.tb_frame.f_globals.get("__name__") in (__name__, runpy.__name__):
        traceback = traceback.tb_next
    sys.excepthook(type(error), error.with_traceback(traceback), traceback)
