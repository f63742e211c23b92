"""The key under which the plan of a request is cached: its flags, shapes and strides."""

from __future__ import annotations

from jitgemm.dispatch.hash_table import (
    MAX_KEY_WORDS,
    TableKey,
    finish_key,
)
from jitgemm.dispatch.request import Request, get_size, get_stride
from jitgemm.dispatch.specialization.state import get_specialization_state
from jitgemm.jit.compiler import jitable
from jitgemm.jit.intrinsics import always_inline, load_acquire
from jitgemm.jit.pointers import get_address, get_field_address

_STACK_REGION_BITS = 19  # the stacks of two threads are at least 512 KiB apart


@jitable
def compute_request_key(key: TableKey, request: Request, owner: int) -> None:
    """`owner` identifies the dtypes. The hash also depends on the thread, so that threads seldom share an entry."""
    always_inline()
    words = key.words
    words[0] = owner
    words[1] = request.flags | request.thread_limit << 32
    words[2] = load_acquire(get_field_address(get_specialization_state(), "generation"))
    words[3] = request.prepacked_b.width
    words[4] = request.prepacked_b.stride
    count = 5
    for operand in range(request.operand_count):
        view = request.operands[operand]
        if count + 2 * max(view.ndim, 0) >= MAX_KEY_WORDS:
            count = 0
            break
        words[count] = view.ndim
        count += 1
        for axis in range(view.ndim):
            words[count] = get_size(view, axis)
            words[count + 1] = get_stride(view, axis)
            count += 2
    finish_key(key, count, get_address(key) >> _STACK_REGION_BITS)
