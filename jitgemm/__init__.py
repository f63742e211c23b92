"""Batched matrix multiplication, written in Python and compiled by Numba."""

from jitgemm import interop as _interop  # noqa: F401  importing it registers the overloads
from jitgemm.api.attention import attention
from jitgemm.api.describe import describe
from jitgemm.api.einsum import einsum
from jitgemm.api.indexed import gather_matmul, grouped_matmul
from jitgemm.api.matmul import batch_matmul, gemm
from jitgemm.api.multi_dot import multi_dot
from jitgemm.api.plan import Plan, plan
from jitgemm.api.plan import _restore_plan as _restore_plan
from jitgemm.api.precompile import precompile
from jitgemm.api.quantized import matmul_integer, qlinear_matmul
from jitgemm.api.tensordot import tensordot
from jitgemm.api.vector_products import matvec, vecdot, vecmat
from jitgemm.interop.numpy.patch import patch_numpy, unpatch_numpy
from jitgemm.interop.torch_compile import exclude_from_tracing as _exclude_from_tracing
from jitgemm.jit.lock import import_lazily as _import_lazily
from jitgemm.operands.packed import Packed
from jitgemm.operands.packing import pack, pack_quantized
from jitgemm.operands.pickling import _restore_packed as _restore_packed
from jitgemm.runtime.threads import get_num_threads, set_num_threads
from jitgemm.spec.product import Product

__version__ = "0.2.0"
__all__ = [
    "Packed",
    "Plan",
    "Product",
    "attention",
    "batch_matmul",
    "describe",
    "einsum",
    "gather_matmul",
    "gemm",
    "get_num_threads",
    "grouped_matmul",
    "matmul_integer",
    "matvec",
    "multi_dot",
    "pack",
    "pack_quantized",
    "patch_numpy",
    "plan",
    "precompile",
    "qlinear_matmul",
    "set_num_threads",
    "tensordot",
    "unpatch_numpy",
    "vecdot",
    "vecmat",
]
_exclude_from_tracing(*(globals()[name] for name in __all__))


def __getattr__(name: str) -> object:
    """`jitgemm.onnx` is imported on first use, because onnx takes long to import."""
    if name != "onnx":
        raise AttributeError(f"module 'jitgemm' has no attribute {name!r}")
    return _import_lazily("jitgemm.onnx")
