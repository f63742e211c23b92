"""Show the CPU, the register tiles, the threading layer and the cache directory."""

from __future__ import annotations

import argparse
import json

from rich.console import Console
from rich.table import Column, Table

from jitgemm.bench.system_info import get_register_tile, get_system_info
from jitgemm.interop.numpy.patch import list_patched_functions
from jitgemm.jit.cache import get_cache_directory

_DTYPES = ("float32", "float64", "float16", "bfloat16", "complex64", "complex128", "int8", "int16", "int32", "int64")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def run(args: argparse.Namespace) -> int:
    tiles = {name: "x".join(map(str, get_register_tile(name))) for name in _DTYPES}
    directory = get_cache_directory()
    info: dict[str, object] = {**get_system_info(), "tiles": tiles, "patched": list_patched_functions()}
    info["cache"] = directory and str(directory)
    if args.json:
        print(json.dumps(info, indent=2))
        return 0
    table = Table.grid(Column(style="bold"), Column(overflow="fold"), padding=(0, 2))
    for name, value in info.items():
        table.add_row(name.replace("_", " "), _format_value(value))
    Console(markup=False, emoji=False).print(table)
    return 0


def _format_value(value: object) -> str:
    if value is None:
        return "none"
    if isinstance(value, dict):
        return "\n".join(f"{key:<11}{item}" for key, item in value.items())
    return "\n".join(value) if isinstance(value, list) else str(value)
