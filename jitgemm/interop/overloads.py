"""The exception that `batch_matmul` and `gemm` raise in a `cache=True` function that 0.2.0 compiled."""

from __future__ import annotations

from typing import Any

from jitgemm.interop.numba.abi import HAS_C, TRANSPOSE_A, TRANSPOSE_B
from jitgemm.spec.shapes import Shape, check_addend, check_out, format_self_overlap_error, infer_gemm_shape


class ShapeError(ValueError):
    """Compiled code cannot format a message, so it raises this with the shapes, and Python's checks format it.

    Users' cached functions refer to it by its module and name.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args if len(args) == 1 else [self._format_message(*args)])  # one argument: unpickling

    @staticmethod
    def _format_message(a: Shape, b: Shape, c: Shape, out: Shape, strides: Shape, flags: int) -> str:
        try:
            shape = infer_gemm_shape(a, b, bool(flags & TRANSPOSE_A), bool(flags & TRANSPOSE_B)).shape
            check_addend("c", c if flags & HAS_C else (), shape)
            check_out(out, shape)
        except ValueError as error:
            return str(error)
        return format_self_overlap_error(out, strides)
