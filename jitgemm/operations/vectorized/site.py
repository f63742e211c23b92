"""`VectorizedSite`: compiles the item kernel of each new combination of core shapes."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from math import prod

import numpy as np

from jitgemm.codegen.item_kernel import ItemKernel
from jitgemm.codegen.item_program import ItemProgram
from jitgemm.dispatch.hash_table import TableEntry, allocate_entries
from jitgemm.dispatch.request import Flag, Request, Status
from jitgemm.dispatch.sites import Site, SitePolicy, get_layouts, load_copy
from jitgemm.jit.builder import make_intrinsic
from jitgemm.jit.compiler import KernelSpec, load_function
from jitgemm.jit.lock import cache_forever
from jitgemm.jit.pointers import cast_to_struct
from jitgemm.kernels.copy import build_copy_dispatch
from jitgemm.operations.vectorized.driver import (
    BlockParams,
    BufferedOperand,
    LoadedKernel,
    VectorizedParameters,
    run_vectorized,
)
from jitgemm.spec.shapes import Shape
from jitgemm.targets import get_active_target

_KERNEL_TABLE_CAPACITY = 64
_INSTRUCTIONS_PER_CYCLE = 2
_LOOP_REPEAT_COUNT = 4  # an estimate


class VectorizedSite(Site):
    def __init__(
        self,
        trace: Callable[[Sequence[Shape]], ItemProgram],
        input_dtypes: Sequence[np.dtype],
        core_ranks: Sequence[int],
        policy: SitePolicy,
    ) -> None:
        """`trace` checks the shapes of the inputs. `core_ranks` are those of the inputs and of the results."""
        super().__init__(run_vectorized, policy, len(core_ranks) + 1, np.dtype(bool))
        self.struct.flags |= Flag.OUT_IS_SEPARATE
        self._trace = trace
        self._input_dtypes = tuple(input_dtypes)
        parameters = VectorizedParameters(len(input_dtypes), load_function(KernelSpec(build_copy_dispatch)))
        parameters.core_ranks[: len(core_ranks)] = core_ranks
        self._kernel_entries = allocate_entries(parameters.kernels, TableEntry, _KERNEL_TABLE_CAPACITY)
        self.set_parameters(parameters)

    def resolve_status(self, request: Request) -> None:
        if request.status not in (Status.MISSING_ITEM_KERNEL, Status.INVALID_SHAPES):
            return super().resolve_status(request)
        program = self._trace([layout.shape for layout in get_layouts(request)[: len(self._input_dtypes)] if layout])
        request.plan = ctypes.addressof(_load_kernel(ItemKernel(get_active_target(), program), self._input_dtypes)[0])


def build_block_function(kernel: ItemKernel) -> Callable[[int], int]:
    emit_block = make_intrinsic(kernel.emit_block)

    def run_block(params_address: int) -> int:
        params = cast_to_struct(BlockParams, params_address)
        return emit_block(params.buffer, params.vector_count)

    return run_block


@cache_forever
def _load_kernel(kernel: ItemKernel, input_dtypes: tuple[np.dtype, ...]) -> tuple[LoadedKernel, object]:
    """Also return what the struct refers to."""
    opcodes = [instruction.opcode for instruction in kernel.program.instructions.values()]
    instruction_count = len(opcodes) * (_LOOP_REPEAT_COUNT if "loop" in opcodes else 1)
    element_count = sum(prod(array.shape) for array in kernel.arrays)
    loaded = LoadedKernel(
        function=load_function(KernelSpec(build_block_function, (kernel,))),
        lane_count=kernel.lane_count,
        block_size=kernel.block_size,
        buffer_bytes=kernel.offsets[-1],
        cycles_per_item=instruction_count // (_INSTRUCTIONS_PER_CYCLE * kernel.lane_count) + element_count,
    )
    core_shapes = [np.array(array.shape, np.int64) for array in kernel.arrays]
    for operand, (shape, dtype, _) in enumerate(kernel.arrays):
        loaded.operands[operand] = BufferedOperand(
            offset=kernel.offsets[operand],
            itemsize=dtype.itemsize,
            element_count=prod(shape),
            copy_function=load_copy(
                kernel.target, input_dtypes[operand] if operand < len(input_dtypes) else dtype, dtype
            ),
            core_shape=core_shapes[operand].ctypes.data,
            dtype=id(dtype),
        )
    return loaded, (core_shapes, kernel)
