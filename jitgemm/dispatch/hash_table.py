"""A fixed-size cache from the shapes and strides of a request to its plan. A miss replaces one entry.

A request owns its entry while it runs, so any other entry may be overwritten and nothing is ever freed.
"""

from __future__ import annotations

from typing import Annotated

from jitgemm.dispatch.request import Request, get_size, get_stride
from jitgemm.dispatch.specialization.state import (
    PlannedGemm,
    are_words_equal,
    get_specialization_state,
    mix_hash,
    reduce_hash,
)
from jitgemm.jit.compiler import jitable
from jitgemm.jit.globals import define_global
from jitgemm.jit.intrinsics import always_inline, atomic_exchange, load_acquire, store_release
from jitgemm.jit.structs import Struct, get_address, get_field_address

_ENTRY_COUNT = 256
_MAX_KEY_WORDS = 96
_STACK_REGION_BITS = 19  # the stacks of two threads are at least 512 KiB apart


class RequestKey(Struct):
    word_count: int  # 0 if the request has too many axes to be cached
    hash: int
    words: Annotated[list[int], _MAX_KEY_WORDS]


class DescriptorCacheEntry(Struct):
    is_acquired: bool
    key: RequestKey
    plan: PlannedGemm


class DescriptorCache(Struct):
    entries: Annotated[list[DescriptorCacheEntry], _ENTRY_COUNT]


DESCRIPTOR_CACHE, _get_cache = define_global("jitgemm_descriptor_cache", DescriptorCache)


@jitable
def compute_request_key(key: RequestKey, request: Request, owner: int) -> None:
    """`owner` identifies the dtypes. The hash also depends on the thread, so that threads seldom share an entry."""
    always_inline()
    words, count = key.words, 5
    words[0], words[1], words[2] = (
        owner,
        request.flags | request.thread_limit << 32,
        load_acquire(get_field_address(get_specialization_state(), "generation")),
    )
    words[3], words[4] = request.prepacked_b.width, request.prepacked_b.stride
    key.word_count, hash_value = 0, owner + words[1] + (get_address(key) >> _STACK_REGION_BITS)
    key.hash = mix_hash(0, hash_value)
    for operand in range(request.operand_count):
        view = request.operands[operand]
        if count + 2 * view.ndim >= _MAX_KEY_WORDS or count == _MAX_KEY_WORDS:
            return
        words[count], count = view.ndim, count + 1
        for axis in range(view.ndim):
            words[count], words[count + 1] = get_size(view, axis), get_stride(view, axis)
            hash_value, count = mix_hash(hash_value, words[count] + (words[count + 1] << 12)), count + 2
    key.word_count, key.hash = count, mix_hash(hash_value, hash_value >> 32)


@jitable
def are_keys_equal(cached: RequestKey, key: RequestKey) -> bool:
    always_inline()
    if key.word_count == 0 or cached.word_count != key.word_count or cached.hash != key.hash:
        return False
    return are_words_equal(get_address(cached.words), get_address(key.words), key.word_count)


@jitable
def store_key(cached: RequestKey, key: RequestKey) -> None:
    cached.word_count, cached.hash = key.word_count, key.hash
    for index in range(key.word_count):
        cached.words[index] = key.words[index]


@jitable
def acquire_entry(key: RequestKey, fallback_entry: DescriptorCacheEntry) -> DescriptorCacheEntry:
    """Return the key's entry, or the emptied `fallback_entry` if another request has it."""
    always_inline()
    entry = _get_cache().entries[reduce_hash(key.hash, _ENTRY_COUNT)]
    if atomic_exchange(get_address(entry), 1):
        fallback_entry.key.word_count = 0
        return fallback_entry
    return entry


@jitable
def release_entry(entry: DescriptorCacheEntry) -> None:
    always_inline()
    store_release(get_address(entry), 0)
