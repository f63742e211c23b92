"""Chooses the blocked label of a contraction, assigns scratch to its intermediates, and encodes it as a `Chain`."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Mapping
from math import prod

import numpy as np

from jitgemm.dispatch.request import ABSENT, ArrayView
from jitgemm.dispatch.sites import Site
from jitgemm.jit.sizes import ceil_div, round_up
from jitgemm.operations.chain.driver import Buffer, Chain, ChainOperand, ChainStep
from jitgemm.planner.contraction import BLOCK_INDEX, ONES, Contraction, Step, Tensor, View
from jitgemm.spec.shapes import Shape

_BLOCK_BYTES = 64 << 10  # of the intermediates of one block; measured on a Zen 3
_MIN_BLOCK_COUNT = 4
_MIN_BLOCK_TO_PARTIAL_SUM_RATIO = 32  # in bytes
_PRODUCTS_PER_CYCLE = 8


def _iterate_views(step: Step) -> Iterable[View]:
    return (view for view in (step.a, step.b, step.out, step.c) if view is not None)


def _count_bytes(tensor: Tensor, sizes: Mapping[str, int]) -> int:
    return prod(sizes[label] for label, stride in tensor.strides.items() if stride) * tensor.dtype.itemsize


def choose_blocking(contraction: Contraction, out: Tensor) -> tuple[str, int] | None:
    """Return the label and the block size that minimize the memory of the intermediates, if blocking is faster."""
    sizes = contraction.sizes
    candidates = list[tuple[int, int, str, int]]()
    intermediates = [step.out.tensor for step in contraction.steps if step.out.tensor.source is None]
    for label in dict.fromkeys([*out.labels, *sizes]) if intermediates else ():
        blocked_bytes = sum(_count_bytes(x, sizes) for x in intermediates if label in x.strides)
        shared_bytes = sum(_count_bytes(x, sizes) for x in intermediates if label not in x.strides)
        # Each block reads these operands whole, so it must be large enough to amortize that.
        reread_bytes = sum(
            _count_bytes(view.tensor, sizes)
            for step in contraction.steps
            for view in _iterate_views(step)
            if label in step.out.tensor.strides and label not in view.tensor.strides
        )
        partial_sum_bytes = sum(  # of each block, if the label is summed
            _count_bytes(step.out.tensor, sizes)
            for step in contraction.steps
            if label in step.a.tensor.strides and label not in step.out.tensor.strides
        )
        block_bytes = max(_BLOCK_BYTES, reread_bytes // 2, _MIN_BLOCK_TO_PARTIAL_SUM_RATIO * partial_sum_bytes)
        block_size = max(1, block_bytes * sizes[label] // max(blocked_bytes, 1))
        is_innermost = any(x.labels[-1:] == [label] for step in contraction.steps for x, _ in _iterate_views(step))
        block_size = round_up(block_size, 64 if is_innermost else 8 if block_size >= 32 else 1)
        if blocked_bytes and sizes[label] >= _MIN_BLOCK_COUNT * block_size:
            memory = shared_bytes + blocked_bytes * block_size // sizes[label]
            memory += partial_sum_bytes * sizes[label] // block_size
            candidates.append((max(memory, 4 * _BLOCK_BYTES), len(candidates), label, block_size))
    return min(candidates)[2:] if candidates else None


class EncodedChain:
    """Owns the memory that `struct` refers to."""

    def __init__(
        self,
        contraction: Contraction,
        shape: Shape,
        blocking: tuple[str, int] | None,
        sizes: Mapping[str, int],
        get_site: Callable[[Step], Site],
    ) -> None:
        """`contraction` is planned for one full block. `sizes` are those of the whole operation."""
        self._arrays: list[np.ndarray] = []
        self._label, self._block_size = blocking or ("", 1)
        self._sizes = contraction.sizes
        label_size = sizes.get(self._label, 0)
        self._last_block_sizes = {**self._sizes, self._label: (label_size - 1) % self._block_size + 1}
        steps = contraction.steps if 0 not in shape else []
        blocked_stop = max((index + 1 for index, step in enumerate(steps) if self._is_blocked(step)), default=0)
        steps = sorted(steps[:blocked_stop], key=self._is_blocked) + steps[blocked_stop:]
        self._offsets = dict[Tensor, int]()
        self._buffer_sizes = {Buffer.SHARED: 0, Buffer.PRIVATE: 0}
        self._assign_offsets(steps)
        self._steps = (ChainStep * len(steps))()
        self._sites = list(map(get_site, steps))
        for encoded, step, site in zip(self._steps, steps, self._sites, strict=True):
            encoded.site = site.address
            encoded.operand_count = site.struct.operand_count
            for operand, view in enumerate((step.a, step.b, step.out, None, step.c)):
                encoded.operands[operand] = self._encode_view(view)
        product_count = sum(
            prod(sizes.get(x, 1) for x in {*step.a.tensor.strides, *step.out.tensor.strides}) for step in steps
        )
        self.struct = Chain(
            steps=ctypes.addressof(self._steps),
            blocked_start=blocked_stop - sum(map(self._is_blocked, steps)),
            blocked_stop=blocked_stop,
            step_count=len(steps),
            block_count=ceil_div(label_size, self._block_size),
            shared_bytes=self._buffer_sizes[Buffer.SHARED],
            private_bytes=self._buffer_sizes[Buffer.PRIVATE],
            cycles=min(product_count // _PRODUCTS_PER_CYCLE, 1 << 60),
            result_ndim=len(shape),
            result_shape=self._store(np.array(shape, np.int64)),
        )

    def _is_blocked(self, step: Step) -> bool:
        return not step.out.tensor.strides.keys().isdisjoint((self._label, BLOCK_INDEX))

    def _get_buffer(self, tensor: Tensor) -> Buffer:
        return Buffer.PRIVATE if self._label in tensor.strides else Buffer.SHARED

    def _assign_offsets(self, steps: list[Step]) -> None:
        """A region is reused after its only reader, unless that reader runs again for the next block."""
        free_regions: list[tuple[int, Buffer, int]] = []
        region_sizes = {}
        for step in steps:
            if (tensor := step.out.tensor.storage).source is None:
                size = round_up(_count_bytes(tensor, self._sizes), 64) + 64
                buffer = self._get_buffer(tensor)
                if size >= 1 << 60:
                    raise MemoryError(f"an intermediate of {size} bytes is too large")
                if region := min((x for x in free_regions if x[0] >= size and x[1] == buffer), default=None):
                    free_regions.remove(region)
                else:
                    region = size, buffer, self._buffer_sizes[buffer]
                    self._buffer_sizes[buffer] += size
                self._offsets[tensor] = region[2]
                region_sizes[tensor] = region
            for view in (step.a, step.b):
                is_last_read = view is not None and self._is_blocked(step) == (self._label in view.tensor.strides)
                if view is not None and is_last_read and view.tensor.storage in region_sizes:
                    free_regions.append(region_sizes.pop(view.tensor.storage))

    def _store(self, array: np.ndarray) -> int:
        self._arrays.append(array)
        return array.ctypes.data

    def _encode_view(self, view: View | None) -> ChainOperand:
        if view is None:
            return ChainOperand(source=Buffer.CONSTANT, view=ArrayView(ndim=ABSENT))
        tensor = view.tensor
        strides = view.tensor.strides
        shapes = [
            [prod(sizes[x] for x in axis) for axis in view.axes] for sizes in (self._sizes, self._last_block_sizes)
        ]
        words = [*shapes, [strides.get(axis[-1], 0) if axis else 0 for axis in view.axes]]
        shape_address = self._store(np.array(words, np.int64))
        row_bytes = 8 * len(view.axes)
        block_stride = self._block_size * strides.get(self._label, 0)
        if tensor.source is None:
            source = int(self._get_buffer(tensor))
            data = self._offsets[tensor.storage]
            block_stride = strides.get(BLOCK_INDEX, 0)
        elif tensor.source == ONES:
            source = Buffer.CONSTANT
            data = self._store(np.ones(1, tensor.dtype))
        else:
            source = tensor.source
            data = 0
        return ChainOperand(
            source=source,
            block_stride=block_stride,
            last_block_shape=shape_address + row_bytes,
            view=ArrayView(data, len(view.axes), tensor.dtype.itemsize, shape_address, shape_address + 2 * row_bytes),
        )
