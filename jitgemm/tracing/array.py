"""`Traced`: the array that a vectorized function sees. NumPy's functions reach it through two tables."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn, TypeVar

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from jitgemm.codegen.item_program import ProgramBuilder
from jitgemm.spec.dtypes import get_real_dtype
from jitgemm.spec.shapes import Shape

F = TypeVar("F", bound=Callable[..., Any])

BOOL = np.dtype(bool)
IMPLEMENTATIONS: dict[object, Callable[..., Any]] = {}  # by NumPy's function or ufunc
_STORAGE_REMEDY = "create the array with np.zeros_like(x, shape=...), np.stack or np.array instead"
UNSUPPORTED = "is not supported in a vectorized function: apply it to the whole batch outside"


class TraceError(TypeError):
    """The function does what a trace cannot record."""


def implements(*functions: object) -> Callable[[F], F]:
    def register(implementation: F) -> F:
        IMPLEMENTATIONS.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


class Traced(NDArrayOperatorsMixin):
    """`indices` holds the instruction of each element, as a float, or for a complex dtype as a complex number.

    So NumPy does the indexing, reshaping and stacking, and views share their elements as they do there.
    """

    def __init__(self, builder: ProgramBuilder, dtype: np.dtype, indices: Any) -> None:
        self.builder = builder
        self.dtype = dtype
        self.indices = np.asarray(indices, complex if dtype.kind == "c" else float)

    def with_indices(self, indices: Any) -> Traced:
        return Traced(self.builder, self.dtype, indices)

    @property
    def shape(self) -> Shape:
        return self.indices.shape

    @property
    def ndim(self) -> int:
        return self.indices.ndim

    @property
    def size(self) -> int:
        return self.indices.size

    @property
    def T(self) -> Traced:
        return self.with_indices(self.indices.T)

    @property
    def mT(self) -> Traced:
        return self.with_indices(self.indices.mT)

    @property
    def real(self) -> Traced:
        return Traced(self.builder, get_real_dtype(self.dtype), self.indices.real)

    @property
    def imag(self) -> Traced:
        if self.dtype.kind != "c":
            return self.make_constant(np.zeros(self.shape), self.dtype)
        return Traced(self.builder, get_real_dtype(self.dtype), self.indices.imag)

    def reshape(self, *shape: Any, **options: Any) -> Traced:
        return self.with_indices(self.indices.reshape(*shape, **options))

    def transpose(self, *axes: Any) -> Traced:
        return self.with_indices(self.indices.transpose(*axes))

    def flatten(self, order: Any = "C") -> Traced:
        return self.with_indices(self.indices.flatten(order))

    def astype(self, dtype: DTypeLike, copy: bool = True) -> Traced:
        dtype = np.dtype(dtype)
        if dtype.char not in "?fdFD":
            raise TraceError(f"a traced value cannot become {dtype}: use bool, float32, float64 or a complex type")
        if dtype == self.dtype:
            return self.with_indices(self.indices.copy()) if copy else self
        if dtype == BOOL:
            return self != 0
        if dtype.kind == "c":
            return make_complex(*(x.astype(get_real_dtype(dtype)) for x in (self.real, self.imag)))
        if self.dtype == BOOL:
            return record("select", self, *(self.make_constant(x, dtype) for x in (1, 0)), dtype=dtype)
        return self.real if self.real.dtype == dtype else record("convert", self.real, dtype=dtype)

    def make_constant(self, values: Any, dtype: np.dtype) -> Traced:
        self.builder.check_array_size(np.size(values))
        with np.errstate(over="ignore"):
            array = np.asarray(values).astype(dtype)
        if dtype.kind == "c":
            return make_complex(*(self.make_constant(x, get_real_dtype(dtype)) for x in (array.real, array.imag)))
        literals = [x if dtype == BOOL else x.hex() for x in array.ravel().tolist()]
        indices = [self.builder.append("constant", dtype.char, (), literal) for literal in literals]
        return Traced(self.builder, dtype, np.reshape(indices, array.shape))

    def __getitem__(self, key: Any) -> Traced:
        return self.with_indices(self.indices[_check_key(key)])

    def __setitem__(self, key: Any, value: object) -> None:
        _, source = promote(self, value)
        if source.dtype.kind == "c" and self.dtype.kind != "c":
            raise TraceError("a complex value cannot be stored into a real array: store its .real")
        self.indices[_check_key(key)] = source.astype(self.dtype, copy=False).indices

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[Traced]:
        return map(self.with_indices, self.indices)

    def __repr__(self) -> str:
        return f"Traced(shape={self.shape}, dtype={self.dtype})"

    def __bool__(self) -> NoReturn:
        raise TraceError("a condition on a traced value differs between items: use np.where instead of if or while")

    def __float__(self) -> NoReturn:
        raise TraceError(
            "a traced value cannot become a Python number, as for the math module, or be stored into a plain array "
            f"such as np.zeros(3): use NumPy's functions, and {_STORAGE_REMEDY}"
        )

    __complex__ = __int__ = item = tolist = __float__

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if dtype is not None and np.dtype(dtype).kind != "O":
            self.__float__()
        elements = np.empty(self.size, object)
        for position, index in enumerate(self.indices.flat):
            elements[position] = self.with_indices(index)
        return elements.reshape(self.shape)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **options: Any) -> Any:
        if method != "__call__":
            raise TraceError(f"np.{ufunc.__name__}.{method} is not supported in a vectorized function: write a loop")
        (out,) = options.pop("out", [None])[:1]
        result = self.__array_function__(ufunc, (), inputs, options)
        if out is None or (isinstance(out, Traced) and out.ndim == 0):  # a scalar is immutable
            return result
        out[...] = result
        return out

    def __array_function__(
        self, function: Any, types: object, args: tuple[object, ...], options: dict[str, Any]
    ) -> Any:
        name = f"{getattr(function, '__module__', 'numpy')}.{function.__name__}".replace("numpy.", "np.", 1)
        if function not in IMPLEMENTATIONS:
            raise TraceError(f"{name} {UNSUPPORTED}")
        try:
            return IMPLEMENTATIONS[function](*args, **options)
        except TraceError:
            raise
        except TypeError as error:
            raise TraceError(f"{name} with these arguments {UNSUPPORTED} ({error})") from error

    def __getattr__(self, name: str) -> Any:
        """Methods are NumPy's functions. NumPy also calls a ufunc as a method of each element of an object array."""
        function = None if name.startswith("_") else vars(np).get(name)
        if function is None or not (isinstance(function, np.ufunc) or hasattr(np.ndarray, name)):
            raise AttributeError(f"a traced array has no attribute {name!r}")
        return partial(function, self)


def _check_key(key: Any) -> Any:
    if find_traced(key) is not None:
        raise TraceError("an index must be a constant, but this one is traced: use np.where")
    return key


def find_traced(values: object) -> Traced | None:
    """Return a Traced that is `values` or is nested in it."""
    if isinstance(values, Traced):
        return values
    if isinstance(values, np.ndarray) and values.dtype.kind == "O":
        values = list(values.flat)
    if isinstance(values, slice):
        values = [values.start, values.stop, values.step]
    return (
        next((x for x in map(find_traced, values) if x is not None), None) if isinstance(values, list | tuple) else None
    )


def promote(*values: object, min_kind: str = "b") -> list[Traced]:
    """Return `values` as Traced of one precision. Constants take that of the others. Real values stay real."""
    arrays = [x if isinstance(x, Traced) else _collect_elements(x) for x in values]
    traced = [x for x in arrays if isinstance(x, Traced)]
    builder = traced[0].builder
    if any(x.builder is not builder for x in traced):
        raise TraceError("a traced value was kept from another call of a vectorized function")
    float_dtypes = [get_real_dtype(x.dtype) for x in traced if x.dtype != BOOL]
    real = max(float_dtypes, key=operator.attrgetter("itemsize"), default=builder.precision)
    keeps_bool = min_kind == "b" and all(x.dtype == BOOL for x in arrays)
    results = []
    for x in arrays:
        dtype = BOOL if keeps_bool else np.result_type(real, 1j) if x.dtype.kind == "c" else real
        results.append(x.astype(dtype, copy=False) if isinstance(x, Traced) else traced[0].make_constant(x, dtype))
    return results


def unify(*values: object) -> list[Traced]:
    """`promote` to one dtype."""
    arrays = promote(*values)
    dtype = np.result_type(*(x.dtype for x in arrays))
    return [x.astype(dtype, copy=False) for x in arrays]


def _collect_elements(values: Any) -> Traced | np.ndarray:
    """Convert nested sequences, or an object array, to a Traced if they hold one, and otherwise to an ndarray."""
    if find_traced(values) is None:
        array = np.asarray(float(values) if type(values) is int else values)  # beyond 64 bits it would be an object
        if array.dtype.kind not in "biufc":
            raise TraceError(f"{values!r:.100} cannot take part in the arithmetic of a vectorized function")
        return array
    if isinstance(values, np.ndarray) and values.ndim == 0:
        return values.item()
    rows = unify(*values)
    return rows[0].with_indices([row.indices for row in rows])


def make_complex(real: Traced, imag: Traced) -> Traced:
    return Traced(real.builder, np.result_type(real.dtype, 1j), real.indices + 1j * imag.indices)


def record(opcode: str, *operands: Traced, dtype: np.dtype | None = None) -> Traced:
    """Append one instruction for each element of the broadcast operands, which are real or bool."""
    builder = operands[0].builder
    dtype = operands[-1].dtype if dtype is None else dtype
    broadcast = np.broadcast(*(x.indices for x in operands))
    builder.check_array_size(broadcast.size)
    indices = [builder.append(opcode, dtype.char, tuple(map(int, arguments))) for arguments in broadcast]
    return Traced(builder, dtype, np.array(indices, float).reshape(broadcast.shape))
