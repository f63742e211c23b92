"""`AttentionSite`: loads the kernels of `run_attention`."""

from __future__ import annotations

import numpy as np

from jitgemm.codegen.element import Element
from jitgemm.codegen.softmax import Softmax
from jitgemm.dispatch.gemm.site import get_gemm_site
from jitgemm.dispatch.sites import Site, SitePolicy, load_copy
from jitgemm.jit.compiler import KernelSpec, load_function
from jitgemm.kernels.copy import build_copy_dispatch
from jitgemm.kernels.key import KernelKey
from jitgemm.kernels.softmax import build_softmax
from jitgemm.operations.attention.driver import AttentionKernels, AttentionOperand, run_attention
from jitgemm.spec.dtypes import get_accumulator_dtype
from jitgemm.targets import get_active_target


class AttentionSite(Site):
    def __init__(
        self,
        query: np.dtype,
        key: np.dtype,
        value: np.dtype,
        mask: np.dtype | None,
        out: np.dtype,
        policy: SitePolicy,
        is_causal: bool,
        checks_result: bool,
    ) -> None:
        super().__init__(run_attention, policy, len(AttentionOperand), out)
        target = get_active_target()
        acc = get_accumulator_dtype(out)
        self.subsites += [
            get_gemm_site(KernelKey(target, acc, b, acc, acc, c), policy)
            for b, c in ((key, None), (value, None), (value, acc))
        ]
        softmax = Softmax(
            target, Element.from_dtype(acc), None if mask is None else "bool" if mask.kind == "b" else "additive"
        )
        kernels = AttentionKernels(
            *(site.address for site in self.subsites),
            softmax=load_function(KernelSpec(build_softmax, (softmax,))),
            copy_dispatch=load_function(KernelSpec(build_copy_dispatch)),
            copy_query=load_copy(target, query, acc),
            copy_mask=0 if mask is None else load_copy(target, mask, acc),
            copy_out=load_copy(target, acc, out),
            acc_bytes=acc.itemsize,
            is_causal=is_causal,
            checks_result=checks_result,
        )
        self.set_parameters(kernels)
