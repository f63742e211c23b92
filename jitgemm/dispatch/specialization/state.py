"""The compiled half of specialization: it finds specialized macrokernels, and counts the time spent on each shape."""

from __future__ import annotations

import ctypes
from typing import Annotated

from jitgemm.codegen.params import NO_DIAGONAL, MacrokernelParams
from jitgemm.dispatch.gemm.binding import ResultLayout
from jitgemm.dispatch.hash_table import (
    TableEntry,
    TableKey,
    define_table,
    find_value,
    finish_key,
    insert_value,
    mix_hash,
    reduce_hash,
)
from jitgemm.jit.compiler import jitable
from jitgemm.jit.globals import define_global
from jitgemm.jit.intrinsics import always_inline, atomic_add, load_acquire, load_word
from jitgemm.jit.pointers import cast_to_struct, get_address, get_field_address, stack_allocate
from jitgemm.jit.structs import WORD_BYTES, Struct
from jitgemm.kernels.descriptor import GemmDescriptor

_KERNEL_TABLE_CAPACITY = 4096  # so sparse that an insertion always finds an entry
SIGNATURE_SLOT_COUNT = 4096
NEVER = 1 << 62
IS_CLAIMED, IS_READY = 1, 2  # values of `SpecializationState.pending_state`


class SpecializationKey(Struct):
    """The constants of a specialized macrokernel. Fields of `params` that vary between calls are 0."""

    context: int
    macrokernel_slot: int
    has_k_blocks: bool
    params: MacrokernelParams


_KEY_WORD_COUNT = ctypes.sizeof(SpecializationKey) // 8


class PlannedGemm(Struct):
    signature: int  # hashes the sizes and strides of one matrix product; 0 if specialization is not profitable
    counts_time: bool
    key: SpecializationKey  # only of a plan for a specialized macrokernel
    result: ResultLayout
    gemm: GemmDescriptor  # undefined if the result is empty


class SignatureStatistics(Struct):
    signature: int
    elapsed_nanoseconds: int  # threads update it without synchronization, so it may be too low
    threshold_nanoseconds: int
    may_be_specialized: bool  # stays set when another signature takes the slot
    counted_signature: int  # of a product that bypasses the planner, and so is counted instead of timed
    call_count: int


class SpecializationState(Struct):
    generation: int  # incremented to invalidate all cached plans
    initial_threshold_nanoseconds: int
    pending_state: int
    pending: PlannedGemm  # a plan whose time exceeds its threshold, until a Python caller compiles it
    statistics: Annotated[list[SignatureStatistics], SIGNATURE_SLOT_COUNT]


SPECIALIZATION, get_specialization_state = define_global("jitgemm_specialization", SpecializationState)
_, _get_kernel_table = define_table("jitgemm_specialized_kernels", TableEntry, _KERNEL_TABLE_CAPACITY)


@jitable
def get_statistics(signature: int) -> SignatureStatistics:
    return get_specialization_state().statistics[reduce_hash(signature, SIGNATURE_SLOT_COUNT)]


@jitable
def compute_signature(gemm: GemmDescriptor) -> int:
    """The batch size is left out, so that batches of any length add up."""
    signature = mix_hash(mix_hash(gemm.context, gemm.k_axis.size), gemm.kernel_mask >> gemm.macrokernel_slot)
    signature = mix_hash(mix_hash(signature, gemm.params.m), gemm.params.n)
    for operand in range(3):
        signature = mix_hash(mix_hash(signature, gemm.m_axis.strides[operand]), gemm.n_axis.strides[operand])
        signature = mix_hash(signature, gemm.k_axis.strides[operand])
    return signature | 1


@jitable
def find_specialized_macrokernel(plan: PlannedGemm) -> int:
    """Fill `plan.key`, and return the address of the macrokernel that has this key, or 0."""
    gemm = plan.gemm
    key = plan.key
    params = plan.key.params
    key.context = gemm.context
    key.macrokernel_slot = gemm.macrokernel_slot
    key.params = gemm.params
    key.has_k_blocks = params.k < gemm.k_axis.size
    params.diagonal = 0 if gemm.is_symmetric else NO_DIAGONAL
    params.batch_size, params.max_batch_tiles, params.a_indices.address, params.b_indices.address = 0, 0, 0, 0
    params.a.address, params.b.address, params.acc.address, params.addend.address = 0, 0, 0, 0
    params.a.batch_stride, params.b.batch_stride, params.acc.batch_stride, params.addend.batch_stride = 0, 0, 0, 0
    table_key = stack_allocate(TableKey)
    _compute_table_key(table_key, key)
    return find_value(_get_kernel_table(), table_key)


@jitable
def register_specialized_macrokernel(plan_address: int) -> int:
    """Make `gemm.specialized_macrokernel` of a PlannedGemm available to all requests that have its key."""
    plan = cast_to_struct(PlannedGemm, plan_address)
    table_key = stack_allocate(TableKey)
    _compute_table_key(table_key, plan.key)
    insert_value(_get_kernel_table(), table_key, plan.gemm.specialized_macrokernel)
    get_statistics(plan.signature).may_be_specialized = True
    atomic_add(get_field_address(get_specialization_state(), "generation"), 1)
    return 0


@jitable
def _compute_table_key(table_key: TableKey, key: SpecializationKey) -> None:
    for index in range(_KEY_WORD_COUNT):
        table_key.words[index] = load_word(get_address(key) + WORD_BYTES * index)
    finish_key(table_key, _KEY_WORD_COUNT, 0)


@jitable
def is_specialization_pending() -> bool:
    always_inline()
    return load_acquire(get_field_address(get_specialization_state(), "pending_state")) & IS_READY != 0
