"""`trace_function`: from a function and the types of its items to an `ItemProgram`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import update_wrapper
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from jitgemm.codegen.item_program import ItemArray, ItemProgram, ProgramBuilder
from jitgemm.jit.lock import COMPILER_LOCK
from jitgemm.tracing import functions, linalg  # noqa: F401  they register their implementations
from jitgemm.tracing.array import BOOL, Traced, TraceError, find_traced, make_complex, promote


def trace_function(
    function: Callable[..., object], inputs: Sequence[ItemArray], precision: np.dtype, has_several_results: bool
) -> ItemProgram:
    builder = ProgramBuilder(precision)
    builder.check_capacity(sum(prod(x.shape) for x in inputs))
    arguments = [_make_input(builder, operand, x) for operand, x in enumerate(inputs)]
    try:
        with _intercept_array_creation():
            returned = function(*arguments)
    except ValueError as error:  # NumPy wraps the error from storing a traced value into an element
        if isinstance(error.__cause__, TraceError):
            raise error.__cause__.with_traceback(error.__traceback__) from None
        raise
    if isinstance(returned, tuple) != has_several_results:
        expected = "a tuple of results" if has_several_results else "one result"
        raise ValueError(f"the signature has {expected}, but the function returned a {type(returned).__name__}")
    neutral = Traced(builder, BOOL, builder.append("constant", "?", (), False))
    results = []
    for value in returned if isinstance(returned, tuple) else [returned]:
        _, result = promote(neutral, value)
        builder.check_array_size(result.size)
        parts = [result.real, result.imag] if result.dtype.kind == "c" else [result]
        values = zip(*(part.indices.astype(int).ravel().tolist() for part in parts), strict=True)
        results.append(ItemArray(result.shape, result.dtype, tuple(values)))
    return builder.finish(inputs, results)


def _make_input(builder: ProgramBuilder, operand: int, array: ItemArray) -> Traced:
    dtype = BOOL if array.dtype == BOOL else builder.precision

    def make_part(component: int) -> Traced:
        indices = [builder.append("input", dtype.char, (), (operand, i, component)) for i in range(prod(array.shape))]
        return Traced(builder, dtype, np.reshape(indices, array.shape))

    return make_complex(make_part(0), make_part(1)) if array.dtype.kind == "c" else make_part(0)


class _ArrayCreator:
    """Stands for `np.array` or `np.asarray`, and gives NumPy's own result for values that are not traced.

    It equals NumPy's function, so a table that is filled or read during a trace, as Numba's overloads are, is valid.
    """

    def __init__(self, create: Callable[..., np.ndarray]) -> None:
        update_wrapper(self, create)
        self.create = create

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.create

    def __hash__(self) -> int:
        return hash(self.create)

    def __call__(self, *args: Any, **options: Any) -> Traced | np.ndarray:
        if not args or find_traced(args[0]) is None:
            return self.create(*args, **options)
        (array,) = promote(args[0])
        dtype: DTypeLike | None = args[1] if len(args) > 1 else options.get("dtype")
        array = array.astype(array.dtype if dtype is None else dtype, copy=self.create.__name__ == "array")
        return array[(None,) * max(options.get("ndmin", 0) - array.ndim, 0) + (...,)]


_ARRAY_CREATORS = {name: _ArrayCreator(getattr(np, name)) for name in ("array", "asarray")}


@contextmanager
def _intercept_array_creation() -> Iterator[None]:
    """`np.array` does not dispatch, and would make an object array, which `np.linalg` rejects and `.real` ignores."""
    with COMPILER_LOCK, ExitStack() as stack:
        for name, creator in _ARRAY_CREATORS.items():
            stack.callback(setattr, np, name, getattr(np, name))
            setattr(np, name, creator)
        yield
