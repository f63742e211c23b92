"""After `precompile`, with JITGEMM_SPECIALIZE=0, no product of those dtypes compiles or loads a kernel."""

import itertools

import numpy as np
import pytest

import jitgemm
from jitgemm.spec.dtypes import is_real_float
from tests.support.cases import make_gemm_cases
from tests.support.dispatcher import assert_no_compilation
from tests.support.operands import make_random_array
from tests.support.process import run_in_subprocess


def call_every_product(rng, dtype):
    for case in make_gemm_cases(dtype).values():
        a, b = case.make_operands(rng, dtype)
        c = jitgemm.batch_matmul(a, b, conjugate_a=True)
        jitgemm.batch_matmul(a, a.mT)
        jitgemm.gemm(a, b, c, alpha=2, out=c)
        jitgemm.gemm(a, b, 3)
        jitgemm.gather_matmul(a, b, [0, 0], [0, -1])
        jitgemm.grouped_matmul(a[0], b, [0] * (len(a) - 1) + [case.m])
        if dtype == "int8":
            jitgemm.matmul_integer(a, b, 1, 2)
            jitgemm.qlinear_matmul(a, 0.1, 1, b, 0.1, 2, 0.5, 3)
            jitgemm.qlinear_matmul(a, 0.1, 1, b, 0.1, 2, bias=np.ones(case.n, np.float32), activation="gelu")
    x = make_random_array(rng, (3, 100, 100), dtype)
    jitgemm.multi_dot([x, x, x[0, 0]])
    jitgemm.multi_dot([x, x, x], x, out=x.copy())
    for subscripts in ("bii->", "bij->jb", "bij,bjk->bik", "bij,bij->b", "bij,ckj->ic", "bij,bjk,bkl->bil"):
        jitgemm.einsum(subscripts, *[x] * (subscripts.count(",") + 1))
    if is_real_float(x.dtype):
        for mask, length in itertools.product([None, x[0, 0], x[0, 0] > 0], [1, 100]):
            jitgemm.attention(x[:, :length], x, x, mask, is_causal=True)
        for bits, m, k in itertools.product([4, 8], [1, 100], [20, 100]):
            jitgemm.gemm(x[0, :m, :k], jitgemm.pack(x[0, :k], bits=bits), x[0, 0], activation="silu")
    for _ in range(500):  # long enough to exceed the threshold for a specialized kernel
        jitgemm.batch_matmul(x, x)


def check_precompile(dtype):
    import numpy as np

    import jitgemm
    from tests.api.test_precompile import assert_no_compilation, call_every_product

    jitgemm.set_num_threads(1)
    jitgemm.precompile(dtype)
    jitgemm.set_num_threads(2)
    with assert_no_compilation():
        call_every_product(np.random.default_rng(0), dtype)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_no_product_compiles(dtype):
    run_in_subprocess(check_precompile, dtype, JITGEMM_SPECIALIZE=0)


@pytest.mark.parametrize("dtype", [object, np.longdouble, "U3"])
def test_dtype_without_kernel_is_rejected_before_compiling(dtype):
    with assert_no_compilation(), pytest.raises(TypeError, match="no kernel for dtype"):
        jitgemm.precompile(np.uint16, dtype)
