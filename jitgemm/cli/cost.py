"""`jitgemm cost`: the shape, FLOPs and bytes of each product in an ONNX model."""

from __future__ import annotations

import argparse
import json
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from jitgemm.onnx.costs import CostReport


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="an ONNX file; its external weight files may be absent")
    parser.add_argument(
        "--size",
        action="append",
        default=[],
        metavar="NAME=SIZE",
        help="bind a symbolic size (batch=8) or an input's shape (input_ids=8x128); may be repeated",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def run(args: argparse.Namespace) -> int:
    from jitgemm.onnx.costs import build_cost_report, sum_counts

    report = build_cost_report(args.model, dict(map(_parse_size_option, args.size)))
    rows = report.rows
    total = {key: sum_counts([getattr(row, key) for row in rows]) for key in ("flops", "nbytes")}
    if args.json:
        causes = {"unknown_ops": report.unknown_ops, "unbound_sizes": report.unbound_sizes}
        print(json.dumps({"products": [row._asdict() for row in rows], "total": total, **causes}, indent=2))
    else:
        _print_table(report, total)
    return 0


def _parse_size_option(option: str) -> tuple[str, int | tuple[int, ...]]:
    name, _, value = option.rpartition("=")
    sizes = value.split("x")
    if not name or not all(size.isdecimal() for size in sizes):
        raise ValueError(f"--size takes NAME=8 or NAME=8x128, not {option!r}")
    return name, int(value) if len(sizes) == 1 else tuple(map(int, sizes))


def _format_count(count: int | None) -> str:
    return "unknown" if count is None else f"{count:,}"


def _print_table(report: CostReport, total: dict[str, int | None]) -> None:
    rows = report.rows
    table = Table(box=box.SIMPLE, show_footer=True, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("Node", f"Total of {len(rows)}", overflow="fold")
    table.add_column("Op", no_wrap=True)
    table.add_column("Shape", no_wrap=True)
    table.add_column("FLOPs", _format_count(total["flops"]), justify="right", no_wrap=True)
    table.add_column("Bytes", _format_count(total["nbytes"]), justify="right", no_wrap=True)
    for row in rows:
        shape = "unknown" if row.shape is None else "x".join(map(str, row.shape)) or "scalar"
        table.add_row(Text(row.name), row.op_type, shape, _format_count(row.flops), _format_count(row.nbytes))
    console = Console()
    if not console.is_terminal:  # one line for each product, for grep
        console.width = 10_000
    console.print(table)
    unknown_count = sum(row.flops is None for row in rows)
    if unknown_count:
        known_flops = sum(row.flops or 0 for row in rows)
        others = f" The others total {known_flops:,} FLOPs." if unknown_count < len(rows) else ""
        print(f"{unknown_count} of {len(rows)} products are unknown.{others}")
    if unknown_count and report.unbound_sizes:
        print(f"Unbound sizes: {', '.join(report.unbound_sizes)}. Bind them with --size NAME=SIZE.")
    if report.unknown_ops:
        print(f"Unknown ops, which are not counted and may block shape inference: {', '.join(report.unknown_ops)}.")
