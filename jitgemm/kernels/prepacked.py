"""The layout of a prepacked B, and all code that depends on it apart from the microkernel's loads.

Each matrix is a sequence of panels of equal width. A panel has the shape (K / k_pack, width, k_pack).
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import numpy as np

from jitgemm.codegen.params import CopyParams
from jitgemm.jit.compiler import jitable
from jitgemm.jit.pointers import cast_to_struct, get_address, stack_allocate
from jitgemm.jit.sizes import ceil_div
from jitgemm.kernels.context import KernelSlot, Operand, call_kernel
from jitgemm.kernels.descriptor import GemmDescriptor, TaskState, get_context
from jitgemm.spec.shapes import Shape, get_matrices_shape
from jitgemm.targets import CACHE_LINE_BYTES


@dataclass(frozen=True)
class PanelFormat:
    """What machine code needs to know about a prepacked B. Arrays of matrices have the shape (matrix count, K, N)."""

    dtype: np.dtype
    k_pack: int
    is_small: bool = False  # int8 within ±SMALL_B_LIMIT, which targets without VNNI multiply faster

    def get_strides(self, width: int) -> tuple[int, int]:
        """Return the bytes per element of K, and per column, within a panel."""
        return width * self.dtype.itemsize, self.k_pack * self.dtype.itemsize

    def write_panels(self, width: int, *arrays: np.ndarray) -> np.ndarray:
        """Return an array whose first two axes are the matrix and the panel."""
        (matrices,) = arrays
        matrix_count, k, n = matrices.shape
        panels = allocate_panels(
            (matrix_count, ceil_div(n, width), ceil_div(k, self.k_pack), width, self.k_pack), self.dtype
        )
        for panel, values in _iterate_matching_slices(panels, matrices):
            panel[...] = values.view(np.uint8) != 0 if self.dtype.kind == "b" else values
        return panels

    def read_values(self, panels: np.ndarray, k: int, n: int) -> np.ndarray:
        matrices = np.empty((len(panels), k, n), self.dtype)
        for panel, values in _iterate_matching_slices(panels, matrices):
            values[...] = panel
        return matrices

    def serialize(self, panels: np.ndarray, shape: Shape) -> tuple[object, ...]:
        """Return the arguments of `_restore_packed`."""
        values = self.read_values(panels, *get_matrices_shape(shape)[1:])
        return 1, self.dtype.name, shape, to_little_endian(values).tobytes()


def to_little_endian(values: np.ndarray) -> np.ndarray:
    return values if np.little_endian else values.byteswap()


def allocate_panels(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Return aligned zeros with a margin at each end, because a vector load may overhang a panel."""
    memory = np.zeros(prod(shape) * dtype.itemsize + 3 * CACHE_LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, memory, CACHE_LINE_BYTES + -memory.ctypes.data % CACHE_LINE_BYTES)


def _iterate_matching_slices(panels: np.ndarray, matrices: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    _, panel_count, _, width, k_pack = panels.shape
    for index in range(panel_count):
        for step in range(k_pack):
            values = matrices[:, step::k_pack, index * width : (index + 1) * width]
            yield panels[:, index, : values.shape[1], : values.shape[2], step], values


@jitable
def get_panel_address(gemm: GemmDescriptor, task: TaskState) -> int:
    """The address, at the task's position in K, of the panel that contains its first column."""
    panels = gemm.prepacked_b
    k_offset = task.k_offset * gemm.k_axis.strides[Operand.B]
    matrix_address = task.origins[Operand.B] - task.first_col * gemm.n_axis.strides[Operand.B]
    return matrix_address + task.first_col // panels.width * panels.stride + k_offset


@jitable
def unpack_rows(task_address: int) -> int:
    """Copy a block that was prepacked for another arithmetic to plain rows in scratch."""
    task = cast_to_struct(TaskState, task_address)
    copy = stack_allocate(CopyParams)
    gemm = cast_to_struct(GemmDescriptor, task.descriptor)
    params = task.params
    rows = task.unpacked_b
    context = get_context(gemm)
    panels = gemm.prepacked_b
    panel_address = params.b.address
    col = 0
    itemsize, k_pack = context.prepacked.unpacked_itemsize, context.prepacked.k_pack
    rows.address = task.scratch_address + gemm.scratch.unpack_offset
    rows.row_stride = params.n * itemsize
    rows.col_stride = itemsize
    while col < params.n:
        panel_col = (task.first_col + col) % panels.width
        col_count = min(panels.width - panel_col, params.n - col)
        copy.batch_size = (params.k + k_pack - 1) // k_pack
        copy.row_count = k_pack
        copy.col_count = col_count
        copy.source.address = panel_address + panel_col * k_pack * itemsize
        copy.source.batch_stride = k_pack * gemm.k_axis.strides[Operand.B]
        copy.source.row_stride = itemsize
        copy.source.col_stride = k_pack * itemsize
        copy.target = rows
        copy.copy_function = context.kernel_table[KernelSlot.RAW_COPY_B]
        copy.target.address = rows.address + col * itemsize
        copy.target.batch_stride = k_pack * rows.row_stride
        call_kernel(context, KernelSlot.COPY_DISPATCH, get_address(copy))
        panel_address = panel_address + panels.stride
        col = col + col_count
    return 0
