"""`ChainSite`: checks and plans each new shape of a chain."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from jitgemm.dispatch.gemm.site import get_gemm_site
from jitgemm.dispatch.hash_table import (
    TableEntry,
)
from jitgemm.dispatch.request import ABSENT, Request, Status
from jitgemm.dispatch.sites import Shapes, Site, SitePolicy, get_copy_site, get_layouts
from jitgemm.jit.sizes import ceil_div
from jitgemm.kernels.context import Operand
from jitgemm.kernels.key import KernelKey
from jitgemm.operations.chain.builder import EncodedChain, choose_blocking
from jitgemm.operations.chain.direct_einsum import MAX_DIRECT_RANK, DirectEinsum
from jitgemm.operations.chain.driver import ChainParameters, run_chain
from jitgemm.planner.contraction import BLOCK_INDEX, Contraction, Step, make_tensor
from jitgemm.planner.contraction_order import Optimize, find_path
from jitgemm.spec.dtypes import get_accumulator_dtype, get_real_dtype
from jitgemm.spec.shapes import (
    Layout,
    Shape,
    check_allocatable,
    check_no_self_overlap,
    check_out,
    get_contiguous_strides,
)
from jitgemm.spec.subscripts import Subscripts, bind_label_sizes, classify_labels
from jitgemm.targets import CpuTarget

CHAIN_ADDEND = 3  # a chain's operands are: two inputs, `out`, `c`, and any further inputs

_serial_numbers = itertools.count(1)
_chains_by_entry: dict[int, EncodedChain] = {}


class ChainKey(NamedTuple):
    """A chain without its shapes and strides."""

    target: CpuTarget
    subscripts: Subscripts
    input_dtypes: tuple[np.dtype, ...]
    result: np.dtype
    out: np.dtype
    c: np.dtype | None
    optimize: Optimize
    is_matrix_chain: bool
    infer_shape: Callable[[Shapes], Shape]  # checks the shapes of all operands


class ChainSite(Site):
    def __init__(self, key: ChainKey, policy: SitePolicy) -> None:
        super().__init__(run_chain, policy, max(len(key.input_dtypes), 2) + 2, key.result, key.out)
        self.key = key
        self.set_parameters(ChainParameters(next(_serial_numbers), self._map_direct_einsum() or DirectEinsum()))

    def load_all_kernels(self) -> None:
        super().load_all_kernels()
        key = self.key
        work_dtype = get_accumulator_dtype(self.key.result)
        dtypes = {*key.input_dtypes, *(np.dtype(x.type) for x in key.input_dtypes), work_dtype}
        for a, b in itertools.product(dtypes, repeat=2):
            outputs = {(key.result, key.out), (work_dtype, key.result), (work_dtype, work_dtype)}
            for (result, out), c in itertools.product(outputs, {None, key.c}):
                get_gemm_site(KernelKey(key.target, a, b, result, out, c), self.policy).load_all_kernels()
        if work_dtype.kind == "c" and not key.is_matrix_chain:  # sums over a label run on real numbers
            real = get_real_dtype(work_dtype)
            for a in map(get_real_dtype, dtypes):
                get_gemm_site(KernelKey(key.target, a, a, real, real), self.policy).load_all_kernels()
        copies = [(x, np.dtype(x.type)) for x in dtypes] + [(key.out, key.out), (key.result, key.out)]
        for source, result in copies + [(x, key.result) for x in dtypes if len(key.input_dtypes) == 1]:
            get_copy_site(key.target, source, result)

    def resolve_status(self, request: Request) -> None:
        if request.status != Status.MISSING_CHAIN:
            return super().resolve_status(request)
        chain = _chains_by_entry[request.plan] = build_chain(self.key, self.policy, tuple(get_layouts(request)))
        TableEntry.from_address(request.plan).value = ctypes.addressof(chain.struct)

    def _map_direct_einsum(self) -> DirectEinsum | None:
        key = self.key
        (inputs, output) = self.key.subscripts
        if len(inputs) != 2 or key.c is not None or any(len(set(labels)) < len(labels) for labels in inputs):
            return None
        batch, m, n, k, is_swapped = classify_labels(*inputs, output)
        order = (1, 0) if is_swapped else (0, 1)
        a, b = (inputs[index] for index in order)
        if max(len(m), len(n), len(k)) > 1 or not all(x in a and x in b for x in k) or len(batch) + 2 > MAX_DIRECT_RANK:
            return None
        gemm_key = KernelKey(key.target, key.input_dtypes[order[0]], key.input_dtypes[order[1]], key.result, key.out)
        self.subsites.append(get_gemm_site(gemm_key, self.policy))
        direct = DirectEinsum(self.subsites[0].address, len(batch) + 2, len(output))
        operands = zip(direct.maps, (*order, Operand.OUT), (a, b, output), ((m, k), (k, n), (m, n)), strict=True)
        for axis_map, operand, labels, matrix in operands:
            axis_map.operand = operand
            for axis, label in enumerate([*batch, *(group[0] if group else "" for group in matrix)]):
                axis_map.axes[axis] = labels.index(label) if label in labels else ABSENT
        return direct


@lru_cache(1024)
def build_chain(key: ChainKey, policy: SitePolicy, layouts: tuple[Layout | None, ...]) -> EncodedChain:
    """Check the shapes, and plan the steps. `layouts` are by operand."""
    subscripts = key.subscripts
    out_layout = layouts[Operand.OUT]
    c_layout = layouts[CHAIN_ADDEND]
    inputs = {index: x for index, x in enumerate(layouts) if x is not None and index not in (Operand.OUT, CHAIN_ADDEND)}
    shape = key.infer_shape([layout and layout.shape for layout in layouts])
    sizes = bind_label_sizes(subscripts, [x.shape for x in inputs.values()])
    if out_layout is None:
        check_allocatable(shape, key.out)
        out_layout = Layout(shape, get_contiguous_strides(shape, key.out.itemsize), key.out.itemsize)
    check_out(out_layout.shape, shape)
    check_no_self_overlap(out_layout)

    tensors = list(map(make_tensor, key.input_dtypes, subscripts.inputs, inputs.values(), inputs))
    out = make_tensor(key.out, subscripts.output, out_layout, Operand.OUT)
    c = None
    if c_layout is not None and key.c is not None:
        c = make_tensor(key.c, subscripts.output[len(shape) - len(c_layout.shape) :], c_layout, CHAIN_ADDEND)
    path = find_path(
        Subscripts(tuple(tuple(x.strides) for x in tensors), tuple(out.strides)),
        sizes,
        key.optimize,
        key.is_matrix_chain,
    )
    contraction = Contraction(tensors, out, c, key.result, sizes, path)
    if blocking := choose_blocking(contraction, out):
        label, block_size = blocking
        block_sizes = sizes | {label: block_size, BLOCK_INDEX: ceil_div(sizes[label], block_size)}
        contraction = Contraction(tensors, out, c, key.result, block_sizes, path, label)

    def get_site(step: Step) -> Site:
        a, result = step.a.tensor.dtype, step.out.tensor.dtype
        if step.b is None:
            return get_copy_site(key.target, a, result)
        return get_gemm_site(
            KernelKey(key.target, a, step.b.tensor.dtype, step.dtype, result, step.c and key.c), policy
        )

    return EncodedChain(contraction, shape, blocking, sizes, get_site)
