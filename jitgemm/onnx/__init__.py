"""ONNX's matrix products on jitgemm's kernels: single ops, an evaluator, a backend and a cost report."""

from jitgemm.interop.torch_compile import exclude_from_tracing
from jitgemm.onnx.backend import Backend
from jitgemm.onnx.costs import Cost, cost
from jitgemm.onnx.evaluator import Evaluator
from jitgemm.onnx.op import Op, make_op
from jitgemm.onnx.op import _restore_op as _restore_op

__all__ = ["Backend", "Cost", "Evaluator", "Op", "cost", "make_op"]
exclude_from_tracing(*(globals()[name] for name in __all__))
