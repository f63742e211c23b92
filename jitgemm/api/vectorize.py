"""`vectorize`: a NumPy function of one item, as one parallel kernel whose vector lanes are items."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial, update_wrapper
from operator import attrgetter
from typing import Any

import numpy as np

from jitgemm.api.arguments import as_array_or_lazy, check_out_array, is_lazy
from jitgemm.codegen.item_program import ItemArray, ItemProgram
from jitgemm.dispatch.dispatch_cache import DispatchCache
from jitgemm.dispatch.request import MAX_OPERANDS
from jitgemm.dispatch.sites import SuspectResultError
from jitgemm.jit.lock import COMPILER_LOCK, import_lazily
from jitgemm.operands.convert import as_array, as_out
from jitgemm.operands.labels import check_labels
from jitgemm.operations.vectorized.site import VectorizedSite
from jitgemm.spec.dtypes import get_real_dtype
from jitgemm.spec.shapes import MAX_RANK, Shape
from jitgemm.spec.signature import CoreSignature, bind_core_sizes
from jitgemm.spec.subscripts import make_ellipsis_labels
from jitgemm.tracing.array import find_traced, promote
from jitgemm.tracing.control import map_items
from jitgemm.tracing.trace import trace_function

_PYTHON_NUMBERS = (int, float, complex)


def vectorize(signature: str) -> Callable[[Callable[..., Any]], VectorizedFunction]:
    """A decorator that gives the result of `np.vectorize(function, signature=signature)`, within rounding.

    The function is traced once for each combination of core shapes and dtypes, so it cannot branch on values.
    """
    CoreSignature.parse(signature)
    return partial(VectorizedFunction, signature=signature)


class VectorizedFunction:
    __qualname__: str  # of `function`, if it has one

    def __init__(self, function: Callable[..., Any], signature: str) -> None:
        update_wrapper(self, function, updated=())
        self.function = function
        self.signature = signature
        self.core = CoreSignature.parse(signature)
        terms = self.core.inputs + self.core.results
        if len(terms) >= MAX_OPERANDS or sum(map(len, self.core.inputs)) > MAX_RANK:
            raise ValueError(f"signature may have at most {MAX_OPERANDS - 1} terms and {MAX_RANK} input dimensions")
        self.names = _name_inputs(function, len(self.core.inputs))
        self._absent_results = (None,) * (len(self.core.results) + 1)  # the last is the flags of suspect items
        self._programs: dict[object, ItemProgram] = {}
        self._cache = DispatchCache()
        self.serial_cache = DispatchCache(max_threads=1)  # for Dask's tasks

    def __call__(self, *operands: object, out: Any = None, _cache: DispatchCache | None = None) -> Any:
        """`out` is an array, or a tuple of them for several results."""
        cache = _cache or self._cache
        if out is None:
            try:
                return cache.call(*operands, *self._absent_results, self)
            except SuspectResultError:
                pass
        return self._compute_in_steps(self._convert(operands, as_array), out, cache)

    def __reduce__(self) -> str | tuple[object, ...]:
        """As a decorator it has replaced the plain function, so it is then pickled by name.

        In `__main__` the plain function is renamed instead, because cloudpickle stores such a function by value.
        """
        with suppress(AttributeError, KeyError):
            if attrgetter(self.__qualname__)(sys.modules[self.__module__]) is self:
                if self.__module__ != "__main__":
                    return self.__qualname__
                self.function.__qualname__ = f"{self.__qualname__}.function"
        return VectorizedFunction, (self.function, self.signature)

    def resolve(self, cache: DispatchCache, arguments: Sequence[Any]) -> object:
        """For `DispatchCache.call`: return a site, or else the result."""
        operands = arguments[: -len(self._absent_results)]
        if find_traced(operands) is not None:
            self.core.split_shapes(self.names, [x.shape for x in promote(*operands)])
            return map_items(self.function, operands, list(map(len, self.core.inputs)))
        arrays = self._convert(operands, as_array_or_lazy)
        if any(map(is_lazy, arrays)):
            return import_lazily("jitgemm.interop.dask.vectorized").build_vectorized_graph(self, arrays)
        if any(x is not y for x, y in zip(operands, arrays, strict=True)):
            return cache.call(*arrays, *self._absent_results, self)
        dtypes = [x.dtype for x in arrays]
        self.trace(dtypes, [x.shape for x in arrays])  # before anything compiles
        core_ranks = list(map(len, self.core.inputs + self.core.results))
        return VectorizedSite(partial(self.trace, dtypes), dtypes, core_ranks, cache.policy)

    def trace(self, dtypes: Sequence[np.dtype], shapes: Sequence[Shape]) -> ItemProgram:
        """Check the dtypes and shapes of the inputs, and return their program."""
        _, core_shapes = self.core.split_shapes(self.names, shapes)
        for name, dtype in zip(self.names, dtypes, strict=True):
            if dtype.kind not in "biu" and dtype.char not in "fdFD":
                raise TypeError(f"{name} has dtype {dtype}, but must be float32, float64, complex, an integer or bool")
        precision = get_real_dtype(np.result_type(*dtypes, 0.0))
        kinds = {"b": np.dtype(bool), "c": np.result_type(precision, 1j)}
        inputs = tuple(
            ItemArray(shape, kinds.get(x.kind, precision)) for shape, x in zip(core_shapes, dtypes, strict=True)
        )
        if inputs not in self._programs:
            with COMPILER_LOCK:
                self._programs[inputs] = self._programs.get(inputs) or self._trace_items(inputs, precision)
        return self._programs[inputs]

    def _trace_items(self, inputs: Sequence[ItemArray], precision: np.dtype) -> ItemProgram:
        program = trace_function(self.function, inputs, precision, len(self.core.results) > 1)
        if len(program.results) != len(self.core.results):
            raise ValueError(
                f"the signature has {len(self.core.results)} results, but the function returned {len(program.results)}"
            )
        names = [*self.names, *(f"result {index}" for index in range(len(program.results)))]
        bind_core_sizes(names, self.core.inputs + self.core.results, [x.shape for x in (*inputs, *program.results)])
        return program

    def _convert(self, operands: Sequence[Any], convert: Callable[[str, object], Any]) -> list[Any]:
        """A Python number takes the precision of the arrays."""
        if len(operands) != len(self.names):
            raise TypeError(f"the signature {self.signature} takes {len(self.names)} operands, not {len(operands)}")
        arrays = list(map(convert, self.names, operands))
        batch_labels = make_ellipsis_labels(max(x.ndim for x in arrays))
        check_labels(list(zip(self.names, operands, (batch_labels + term for term in self.core.inputs), strict=True)))
        dtypes = [array.dtype for x, array in zip(operands, arrays, strict=True) if type(x) not in _PYTHON_NUMBERS]
        for index, x in enumerate(operands):
            if type(x) in _PYTHON_NUMBERS and all(dtype.kind in "biufc" for dtype in dtypes):
                precision = get_real_dtype(np.result_type(*dtypes, 0.0))
                arrays[index] = np.asarray(x, np.result_type(precision, x))
        return arrays

    def _compute_in_steps(self, arrays: list[np.ndarray], out: Any, cache: DispatchCache) -> Any:
        """The path for `out` and for suspect items. Nothing is written to `out` if an item raises."""
        shapes = [x.shape for x in arrays]
        program = self.trace([x.dtype for x in arrays], shapes)
        batch_shape, core_shapes = self.core.split_shapes(self.names, shapes)
        given = (None,) * len(program.results) if out is None else out if isinstance(out, tuple) else (out,)
        if len(given) != len(program.results):
            raise ValueError(f"out must be a tuple of {len(program.results)} arrays, one for each result")
        targets = list(map(as_out, given))
        results = []
        for index, (target, result) in enumerate(zip(targets, program.results, strict=True)):
            check_out_array(target, batch_shape + result.shape, result.dtype)
            others = [x for x in (*arrays, *targets[:index], *targets[index + 1 :]) if x is not None]
            overlaps = target is not None and any(np.may_share_memory(target, x) for x in others)
            if target is None or target.dtype != result.dtype or overlaps or program.has_suspects:
                results.append(np.empty(batch_shape + result.shape, result.dtype))
            else:
                results.append(target)
        is_suspect = np.empty(batch_shape, bool) if program.has_suspects else None
        cache.call(*arrays, *results, is_suspect, self)

        if is_suspect is not None and is_suspect.any():
            stacks = [
                np.broadcast_to(x, batch_shape + shape)[is_suspect]
                for x, shape in zip(arrays, core_shapes, strict=True)
            ]
            values = self.compute_with_numpy(
                [x.astype(item.dtype) for x, item in zip(stacks, program.inputs, strict=True)]
            )
            for array, value in zip(results, values, strict=True):
                array[is_suspect] = value
        for array, target in zip(results, targets, strict=True):
            if target is not None and target is not array:
                target[...] = array
        returned = [array[()] if x is None else x for array, x in zip(results, given, strict=True)]
        return tuple(returned) if len(returned) > 1 else returned[0]

    def compute_with_numpy(self, stacks: Sequence[np.ndarray]) -> Sequence[Any]:
        """Return each result for the suspect items, which have one batch axis."""
        results = [self.function(*items) for items in zip(*stacks, strict=True)]
        return list(zip(*results, strict=True)) if len(self.core.results) > 1 else [results]


def _name_inputs(function: Callable[..., object], count: int) -> list[str]:
    with suppress(TypeError, ValueError):  # it has no signature
        parameters = list(inspect.signature(function).parameters.values())[:count]
        if len(parameters) == count and all(x.kind <= x.POSITIONAL_OR_KEYWORD for x in parameters):
            return [x.name for x in parameters]
    return [f"operand {index}" for index in range(count)]


VectorizedFunction.__module__ = "jitgemm"  # stored pickles name it there, wherever it moves
