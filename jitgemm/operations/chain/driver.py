"""Runs a chain of products and copies: an einsum or a `multi_dot`.

The steps that involve the blocked label run block by block, so that their intermediates stay in the cache.
"""

from __future__ import annotations

import ctypes
from enum import IntEnum
from typing import Annotated

from jitgemm.dispatch.hash_table import (
    TableEntry,
    TableKey,
    acquire_entry,
    define_table,
    has_key,
    release_entry,
    store_key,
)
from jitgemm.dispatch.request import ArrayView, CallSite, Request, Status, begin_work, call_handler
from jitgemm.dispatch.request_key import compute_request_key
from jitgemm.dispatch.subrequest import report_failure, run_subrequest
from jitgemm.jit.compiler import jitable
from jitgemm.jit.pointers import cast_to_struct, get_address, stack_allocate
from jitgemm.jit.structs import Struct
from jitgemm.kernels.context import Operand
from jitgemm.operations.chain.direct_einsum import NOT_DIRECT, DirectEinsum, try_direct_einsum
from jitgemm.runtime.parallel import Worker, choose_thread_count, claim_tasks, parallel_for
from jitgemm.runtime.scratch import ScratchSlot, acquire_scratch, release_scratch
from jitgemm.runtime.state import MAX_THREADS

_ENTRY_COUNT = 512
_SHARED_SLOT = ScratchSlot.INTERMEDIATES + MAX_THREADS - 1
_MIN_BLOCKS_PER_THREAD = 4  # with fewer, the blocks run in turn and each step uses all threads


class Buffer(IntEnum):
    """Values of `ChainOperand.source` other than the index of an operand of the request."""

    CONSTANT = -1  # `view.data` is an address
    SHARED = -2  # scratch for the intermediates that do not have the blocked label
    PRIVATE = -3  # a worker's scratch, for one block


class ChainOperand(Struct):
    source: int
    block_stride: int
    last_block_shape: int  # address
    view: ArrayView  # `data` is an offset into the source


class ChainStep(Struct):
    site: int
    operand_count: int
    operands: Annotated[list[ChainOperand], Operand.C + 1]


class Chain(Struct):
    steps: int  # address of the ChainSteps
    blocked_start: int  # steps in [blocked_start, blocked_stop) run for each block, and the others once
    blocked_stop: int
    step_count: int
    block_count: int
    shared_bytes: int
    private_bytes: int
    cycles: int
    result_ndim: int
    result_shape: int


class ChainParameters(Struct):
    """`CallSite.parameters`."""

    serial_number: int  # identifies the site, whose address may be reused
    direct: DirectEinsum


class _ChainRun(Struct):
    request: int
    chain: int
    shared_buffer: int
    threads_per_step: int


# A value is the address of a Chain. The handler sets it, and keeps the chain alive until it replaces it.
_, _get_cache = define_table("jitgemm_chain_cache", TableEntry, _ENTRY_COUNT)
_STEP_BYTES = ctypes.sizeof(ChainStep)


@jitable
def run_chain(request_address: int) -> int:
    request = cast_to_struct(Request, request_address)
    key = stack_allocate(TableKey)
    parameters = cast_to_struct(ChainParameters, cast_to_struct(CallSite, request.site).parameters)
    status = try_direct_einsum(request, parameters.direct) if parameters.direct.site else NOT_DIRECT
    if status != NOT_DIRECT:
        return status
    compute_request_key(key, request, parameters.serial_number)
    entry = acquire_entry(_get_cache(), key)
    is_ready = 1
    if not has_key(entry, key):
        entry.key.word_count, request.plan = 0, get_address(entry)
        is_ready = call_handler(request, Status.MISSING_CHAIN)
        if is_ready > 0:
            store_key(entry, key)
    status = _execute_chain(request, entry.value) if is_ready > 0 else Status.PYTHON_ERROR
    release_entry(entry)
    return status


@jitable
def _execute_chain(request: Request, chain_address: int) -> int:
    chain = cast_to_struct(Chain, chain_address)
    run = stack_allocate(_ChainRun)
    thread_count = choose_thread_count(chain.cycles, request.thread_limit)
    request.result_ndim, request.result_shape = chain.result_ndim, chain.result_shape
    request.status = begin_work(request, chain.cycles, thread_count)
    if request.status != Status.DONE:
        return request.status
    run.request = get_address(request)
    run.chain = chain_address
    run.threads_per_step = request.thread_limit
    run.shared_buffer = acquire_scratch(_SHARED_SLOT, chain.shared_bytes) if chain.shared_bytes else 0
    if chain.shared_bytes and run.shared_buffer == 0:
        return Status.OUT_OF_MEMORY
    _run_steps(run, 0, chain.blocked_start, 0, 0, 0)
    if chain.block_count >= _MIN_BLOCKS_PER_THREAD * thread_count:
        run.threads_per_step = 1
    else:
        thread_count = 1
    if chain.block_count:
        parallel_for(_run_blocks, get_address(run), chain.block_count, thread_count, chain.cycles)
    run.threads_per_step = request.thread_limit
    _run_steps(run, chain.blocked_stop, chain.step_count, 0, 0, 0)
    if run.shared_buffer:
        release_scratch(_SHARED_SLOT, run.shared_buffer)
    return request.status


@jitable
def _run_blocks(worker_address: int) -> int:
    worker = cast_to_struct(Worker, worker_address)
    run = cast_to_struct(_ChainRun, worker.argument)
    slot = ScratchSlot.INTERMEDIATES + worker.index
    chain = cast_to_struct(Chain, run.chain)
    private_buffer = acquire_scratch(slot, chain.private_bytes)
    if private_buffer == 0:
        report_failure(cast_to_struct(Request, run.request), Status.OUT_OF_MEMORY)
        return 0
    while claim_tasks(worker):
        for block in range(worker.first_task, worker.stop_task):
            _run_steps(run, chain.blocked_start, chain.blocked_stop, block, private_buffer, worker.index)
    release_scratch(slot, private_buffer)
    return 0


@jitable
def _run_steps(
    run: _ChainRun, first_step: int, stop_step: int, block: int, private_buffer: int, worker_index: int
) -> None:
    request = cast_to_struct(Request, run.request)
    chain = cast_to_struct(Chain, run.chain)
    child = stack_allocate(Request)
    for index in range(first_step, stop_step):
        step = cast_to_struct(ChainStep, chain.steps + index * _STEP_BYTES)
        for operand in range(step.operand_count):
            stored = step.operands[operand]
            child.operands[operand] = step.operands[operand].view
            view = child.operands[operand]
            source = stored.source
            view.data += block * stored.block_stride
            if source >= 0:
                view.data += request.operands[source].data
            elif source != Buffer.CONSTANT:
                view.data += run.shared_buffer if source == Buffer.SHARED else private_buffer
            if block == chain.block_count - 1:
                view.shape = stored.last_block_shape
        run_subrequest(request, child, step.site, run.threads_per_step, worker_index)
