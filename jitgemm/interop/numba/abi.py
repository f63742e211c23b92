"""The binary interface between a user's compiled function and jitgemm.

The machine code of a `cache=True` function contains these layouts, status codes and flags, and outlives an upgrade.
To change any of them, add a resolver for the new interface and keep supporting this one.
"""

from __future__ import annotations

from typing import Annotated

from jitgemm.jit.structs import Struct

_MAX_RANK = 64

DONE, BAD_SHAPES, NO_MEMORY = range(3)  # the statuses of a request

# The bits of `Request.flags`.
SHAPE_ONLY = 1  # check the shapes, and store the result's in `out.shape`
HAS_C = 2
SCALES = 4  # alpha is not 1, or there is an activation
READS_C = 8  # there is a `c`, and beta is not 0
TRANSPOSE_A = 16
TRANSPOSE_B = 32
NEW_OUT = 64  # in a ChainRequest: `out` is a new C-contiguous array with the shape that SHAPE_ONLY reported


class Array(Struct):
    data: int
    ndim: int
    itemsize: int
    shape: Annotated[list[int], _MAX_RANK]
    strides: Annotated[list[int], _MAX_RANK]  # in bytes


class Scalar(Struct):
    """alpha or beta."""

    real: int  # the bits of a float64
    imag: int
    integer: int  # the value modulo 2**64; set only for an integer result


class Scalars(Struct):
    alpha: Scalar
    beta: Scalar


class Request(Struct):
    """A `batch_matmul`, a `gemm` or a vector product in a function that 0.2.0 compiled."""

    dispatch_table: int  # the address of a DispatchTable
    flags: int
    alpha: Scalar
    beta: Scalar
    a: Array
    b: Array
    c: Array
    out: Array


class ChainRequest(Struct):
    """A call of any function. Its dispatch table fixes the number of inputs, and whether there is a `c`."""

    dispatch_table: int
    flags: int  # SHAPE_ONLY, NEW_OUT or neither
    inputs: int  # the address of one Array per input, and then of one for alpha and beta if they are given
    exception: int  # set with any status but DONE: an owned reference for `ResolutionError`
    c: Array
    out: Array


class DispatchTable(Struct):
    """One per combination of dtypes and options. Only the first field is part of the binary interface."""

    function: int  # takes the address of a Request or of a ChainRequest, and returns a status
    site: int  # the address of a CallSite
