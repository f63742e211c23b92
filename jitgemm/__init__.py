"""Batched matrix multiplication, written in Python and compiled by Numba.

Each public name is imported on first use, so that a script loads only the parts that it calls.
"""

from importlib import import_module as _import_module

from jitgemm.import_hooks import call_after_import as _call_after_import

TYPE_CHECKING = False  # `typing` takes long to import
if TYPE_CHECKING:
    from jitgemm import linalg as linalg
    from jitgemm import onnx as onnx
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
    from jitgemm.api.vectorize import VectorizedFunction, vectorize
    from jitgemm.interop.numpy.patch import patch_numpy, unpatch_numpy
    from jitgemm.operands.packed import Packed
    from jitgemm.operands.packing import pack, pack_quantized
    from jitgemm.operands.pickling import _restore_packed as _restore_packed
    from jitgemm.runtime.threads import get_num_threads, set_num_threads
    from jitgemm.spec.product import Product

__version__ = "0.3.0"

__all__ = [
    "Packed",
    "Plan",
    "Product",
    "VectorizedFunction",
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
    "vectorize",
]

_NAMES_BY_MODULE = {
    "api.attention": ["attention"],
    "api.describe": ["describe"],
    "api.einsum": ["einsum"],
    "api.indexed": ["gather_matmul", "grouped_matmul"],
    "api.matmul": ["batch_matmul", "gemm"],
    "api.multi_dot": ["multi_dot"],
    "api.plan": ["Plan", "plan", "_restore_plan"],
    "api.precompile": ["precompile"],
    "api.quantized": ["matmul_integer", "qlinear_matmul"],
    "api.tensordot": ["tensordot"],
    "api.vector_products": ["matvec", "vecdot", "vecmat"],
    "api.vectorize": ["VectorizedFunction", "vectorize"],
    "interop.numpy.patch": ["patch_numpy", "unpatch_numpy"],
    "operands.packed": ["Packed"],
    "operands.packing": ["pack", "pack_quantized"],
    "operands.pickling": ["_restore_packed"],
    "runtime.threads": ["get_num_threads", "set_num_threads"],
    "spec.product": ["Product"],
}
_MODULES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
_SUBPACKAGES = ["linalg", "onnx"]


def __dir__() -> list[str]:
    return [*__all__, *_SUBPACKAGES, "__version__"]


if not TYPE_CHECKING:  # a type checker would accept every name

    def __getattr__(name: str) -> object:
        if name not in _MODULES and name not in _SUBPACKAGES:
            raise AttributeError(f"module 'jitgemm' has no attribute {name!r}")
        _import_module("numpy")  # first, because under `jitgemm run` its import ends by importing the modules below
        import_lazily = _import_module("jitgemm.jit.lock").import_lazily
        if name in _SUBPACKAGES:
            return import_lazily(f"jitgemm.{name}")
        value = getattr(import_lazily(f"jitgemm.{_MODULES[name]}"), name)
        import_lazily("jitgemm.interop.torch_compile").exclude_from_tracing(value)
        globals()[name] = value
        return value


def _import_public_names() -> None:
    for name in __all__:
        getattr(_import_module(__name__), name)


_call_after_import("numba", lambda: _import_module("jitgemm.interop.numba.overloads").register_overloads())
_call_after_import("threadpoolctl", lambda: _import_module("jitgemm.interop.threadpool"))
_call_after_import("torch._dynamo", _import_public_names)  # a traced function would trace their import
