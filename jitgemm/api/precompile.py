"""`precompile`: load or compile the generic kernels ahead of the first call."""

from __future__ import annotations

import itertools

import numpy as np
from numpy.typing import DTypeLike

import jitgemm
from jitgemm.api.operation import OPERATIONS
from jitgemm.dispatch.dispatch_cache import DispatchCache
from jitgemm.dispatch.sites import Site
from jitgemm.spec.dtypes import has_kernel


class _LoadingDispatchCache(DispatchCache):
    """The site of one tiny call loads the kernels for all other shapes and strides."""

    def register_site(self, site: Site) -> None:
        site.load_all_kernels()


def precompile(*dtypes: DTypeLike) -> None:
    """Compile, or load from the disk cache, every generic kernel for products whose operands all have one of `dtypes`.

    The default is float32 and float64. A float dtype includes quantized weights that have scales of that dtype and the
    default block size.
    """
    resolved = [np.dtype(dtype) for dtype in dtypes or (np.float32, np.float64)]
    for dtype in resolved:
        if not has_kernel(dtype):
            raise TypeError(f"there is no kernel for dtype {dtype}")
    jitgemm._import_public_names()  # importing a function registers its operation
    for dtype, operation_class in itertools.product(resolved, OPERATIONS):
        operation_class.run_examples(dtype, _LoadingDispatchCache())
