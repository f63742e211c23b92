"""The compiled half of specialization: it finds specialized macrokernels, and counts the time that earns one."""

from __future__ import annotations

import ctypes
from typing import Annotated

from jitgemm.codegen.params import NO_DIAGONAL, MacrokernelParams
from jitgemm.dispatch.gemm.binding import ResultLayout
from jitgemm.jit.compiler import jitable
from jitgemm.jit.globals import define_global
from jitgemm.jit.intrinsics import always_inline, load_acquire, load_word
from jitgemm.jit.structs import Struct, get_address, get_field_address
from jitgemm.kernels.descriptor import GemmDescriptor

SPECIALIZED_SLOT_COUNT = 1024  # at most half are used
SIGNATURE_SLOT_COUNT = 4096
NEVER = 1 << 62
IS_CLAIMED, IS_READY = 1, 2  # values of `SpecializationState.pending_state`


class SpecializationKey(Struct):
    """The constants of a specialized macrokernel. Fields of `params` that vary between calls are 0."""

    context: int
    macrokernel_slot: int
    has_k_blocks: bool
    gathers_b: bool
    params: MacrokernelParams
    hash: int


_KEY_WORD_COUNT = ctypes.sizeof(SpecializationKey) // 8


class PlannedGemm(Struct):
    signature: int  # hashes the sizes and strides of one matrix product; 0 if specialization is not profitable
    counts_time: bool
    key: SpecializationKey  # only of a plan for a specialized macrokernel
    result: ResultLayout
    gemm: GemmDescriptor  # undefined if the result is empty


class SpecializedKernel(Struct):
    function: int  # written last; 0 marks a free slot
    key: SpecializationKey


class SignatureStatistics(Struct):
    signature: int
    elapsed_nanoseconds: int  # threads update it without synchronization, so it may be too low
    threshold_nanoseconds: int
    may_be_specialized: bool  # stays set when another signature takes the slot


class SpecializationState(Struct):
    generation: int  # incremented to invalidate all cached plans
    initial_threshold_nanoseconds: int
    pending_state: int
    pending: PlannedGemm  # a plan that has earned its macrokernel, until a Python caller compiles it
    statistics: Annotated[list[SignatureStatistics], SIGNATURE_SLOT_COUNT]
    kernels: Annotated[list[SpecializedKernel], SPECIALIZED_SLOT_COUNT]  # open addressing, never deleted


SPECIALIZATION, get_specialization_state = define_global("jitgemm_specialization", SpecializationState)


@jitable
def mix_hash(hash_value: int, word: int) -> int:
    """Only the high bits of the result are well mixed; `reduce_hash` takes them."""
    always_inline()
    return (hash_value ^ word) * 0x2545F4914F6CDD1D


@jitable
def reduce_hash(hash_value: int, slot_count: int) -> int:
    """`slot_count` is a power of two, at most 2**24."""
    always_inline()
    return hash_value >> 40 & slot_count - 1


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
    gemm, key, params = plan.gemm, plan.key, plan.key.params
    key.context, key.macrokernel_slot, key.params, key.hash = gemm.context, gemm.macrokernel_slot, gemm.params, 0
    key.has_k_blocks, params.diagonal = params.k < gemm.k_axis.size, 0 if gemm.is_symmetric else NO_DIAGONAL
    key.gathers_b = gemm.gathers_b
    params.batch_size, params.max_batch_tiles, params.a_indices.address, params.b_indices.address = 0, 0, 0, 0
    params.a.address, params.b.address, params.acc.address, params.addend.address = 0, 0, 0, 0
    params.a.batch_stride, params.b.batch_stride, params.acc.batch_stride, params.addend.batch_stride = 0, 0, 0, 0
    for index in range(_KEY_WORD_COUNT - 1):
        key.hash = mix_hash(key.hash, load_word(get_address(key) + 8 * index))
    slot, kernels = reduce_hash(key.hash, SPECIALIZED_SLOT_COUNT), get_specialization_state().kernels
    while load_acquire(get_field_address(kernels[slot], "function")):
        if are_words_equal(get_address(key), get_address(kernels[slot].key), _KEY_WORD_COUNT):
            return kernels[slot].function
        slot = (slot + 1) % SPECIALIZED_SLOT_COUNT
    return 0


@jitable
def are_words_equal(first_address: int, second_address: int, word_count: int) -> bool:
    always_inline()
    difference = 0
    for index in range(word_count):
        difference |= load_word(first_address + 8 * index) ^ load_word(second_address + 8 * index)
    return difference == 0


@jitable
def is_specialization_pending() -> bool:
    always_inline()
    return load_acquire(get_field_address(get_specialization_state(), "pending_state")) & IS_READY != 0
