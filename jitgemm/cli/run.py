"""Run a Python script or module with NumPy's matrix products on jitgemm's kernels."""

from __future__ import annotations

import argparse
import ctypes
import os
import signal
import subprocess
import sys
from pathlib import Path

_STARTUP_DIRECTORY = Path(__file__).with_name("startup")
_FLAGS_THAT_SKIP_STARTUP = ("-E", "-I", "-S")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] (SCRIPT | -m MODULE) [ARGS ...]"
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument("argv", nargs=argparse.REMAINDER, metavar="ARGS", help="the program and its arguments")


def run(args: argparse.Namespace) -> int:
    """Replace this process by `python`, which imports `startup/sitecustomize.py` before it runs the program."""
    if not args.argv:
        raise ValueError("expected a script, or -m and a module name")
    if not args.is_module and args.argv[0] != "-":
        os.stat(args.argv[0])
    command = [sys.executable, *_get_interpreter_flags(), *["-m"] * args.is_module, *args.argv]
    search_path = [str(_STARTUP_DIRECTORY), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(search_path)}
    if sys.platform == "win32":  # `execve` would return to the shell before the program ends
        signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C reaches the program too
        # `sys.exit` takes a signed 32-bit status, and that of Ctrl-C or of a crash has its top bit set.
        return ctypes.c_int32(subprocess.call(command, env=environment)).value
    os.execve(sys.executable, command, environment)


def _get_interpreter_flags() -> list[str]:
    """Return this interpreter's flags, except those under which `python` would not import `sitecustomize`."""
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    flags = [flag for flag in flags if flag not in _FLAGS_THAT_SKIP_STARTUP]
    flags += ["-s", "-P"] * sys.flags.isolated
    flags += ["-u"] * ("-u" in sys.orig_argv[: -len(sys.argv)])
    # `subprocess` forwards only some of the -X options.
    return flags + [f"-X{name}" if value is True else f"-X{name}={value}" for name, value in sys._xoptions.items()]
