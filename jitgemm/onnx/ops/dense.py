"""MatMul, Gemm and Einsum, and ONNX Runtime's fused forms of the first two."""

from __future__ import annotations

from collections.abc import Callable
from math import prod

import numpy as np

from jitgemm.api.arguments import store_result
from jitgemm.api.einsum import einsum
from jitgemm.api.matmul import batch_matmul, gemm
from jitgemm.dispatch.dispatch_cache import DispatchCache
from jitgemm.onnx.errors import UnsupportedError
from jitgemm.onnx.node import Node
from jitgemm.onnx.ops.base import BoundFunction, Epilogue, Operands, Result, Translation
from jitgemm.spec.dtypes import get_accumulator_dtype
from jitgemm.spec.shapes import Shape
from jitgemm.spec.subscripts import bind_label_sizes, parse_subscripts

# FusedGemm's activations that no kernel has: the names of their parameters, and the function.
_NUMPY_ACTIVATIONS: dict[str, tuple[tuple[str, ...], Callable[..., np.ndarray]]] = {
    "Elu": (("alpha",), lambda x, alpha: np.where(x < 0, alpha * np.expm1(np.minimum(x, 0)), x)),
    "HardSigmoid": (("alpha", "beta"), lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1)),
    "LeakyRelu": (("alpha",), lambda x, alpha: np.where(x < 0, alpha * x, x)),
    "ParametricSoftplus": (("alpha", "beta"), lambda x, alpha, beta: alpha * np.logaddexp(beta * x, 0)),
    "ScaledTanh": (("alpha", "beta"), lambda x, alpha, beta: alpha * np.tanh(beta * x)),
    "Selu": (
        ("alpha", "gamma"),
        lambda x, alpha, gamma: gamma * np.where(x < 0, alpha * np.expm1(np.minimum(x, 0)), x),
    ),
    "Sigmoid": ((), lambda x: np.exp(-np.logaddexp(-x, 0))),
    "Softplus": ((), lambda x: np.logaddexp(x, 0)),
    "Softsign": ((), lambda x: x / (1 + np.abs(x))),
    "Tanh": ((), np.tanh),
    "ThresholdedRelu": (("alpha",), lambda x, alpha: np.where(x > alpha, x, 0)),
}


class MatMul(Translation):
    fuses_alpha = True
    fuses_bias_and_activation = True

    def bind(self, cache: DispatchCache, operands: Operands, is_prepacked: bool) -> BoundFunction:
        transpose_a = self.transpose_a
        transpose_b = self.transpose_b and not is_prepacked
        alpha, bias, activation = self.epilogue
        alpha *= self.node.attributes.get("alpha", 1.0)
        if alpha == 1 and bias is None and activation is None:
            return lambda x, out: batch_matmul(
                x[0], x[1], out, transpose_a=transpose_a, transpose_b=transpose_b, _cache=cache
            )
        return lambda x, out: gemm(
            x[0],
            x[1],
            bias,
            alpha=alpha,
            transpose_a=transpose_a,
            transpose_b=transpose_b,
            activation=activation,
            out=out,
            _cache=cache,
        )


class FusedMatMul(MatMul):
    """`transBatchA` and `transBatchB` move the operand's first axis to the second last position."""

    def __init__(self, node: Node, epilogue: Epilogue) -> None:
        super().__init__(node, epilogue)
        self._transposes_batch = bool(node.attributes["transBatchA"]), bool(node.attributes["transBatchB"])
        self.b_index = None if any(self._transposes_batch) else 1
        self.fuses_alpha = node.attributes["alpha"] == 1  # the product of two scales may overflow

    def _get_permutations(self, a_shape: Shape, b_shape: Shape) -> list[list[int]]:
        rank = len(a_shape)
        if rank < 3 or len(b_shape) != rank:
            raise ValueError(f"transBatch needs equal ranks of at least 3, but the shapes are {a_shape} and {b_shape}")
        return [[*range(1, rank - 1), 0, rank - 1] if flag else [*range(rank)] for flag in self._transposes_batch]

    def bind(self, cache: DispatchCache, operands: Operands, is_prepacked: bool) -> BoundFunction:
        multiply = super().bind(cache, operands, is_prepacked)
        if not any(self._transposes_batch):
            return multiply
        a_axes, b_axes = self._get_permutations(operands[0].shape, operands[1].shape)
        return lambda x, out: multiply((x[0].transpose(a_axes), x[1].transpose(b_axes)), out)

    def infer_cost(self, *shapes: Shape) -> tuple[list[Shape | None], int]:
        if any(self._transposes_batch):
            permutations = self._get_permutations(*shapes)
            shapes = tuple(tuple(shape[i] for i in axes) for shape, axes in zip(shapes, permutations, strict=True))
        return super().infer_cost(*shapes)


class Gemm(Translation):
    bias_index = 2
    fuses_bias_and_activation = True

    def bind(self, cache: DispatchCache, operands: Operands, is_prepacked: bool) -> BoundFunction:
        return self._bind_gemm(cache, operands, is_prepacked, None)

    def _bind_gemm(
        self, cache: DispatchCache, operands: Operands, is_prepacked: bool, dtype: np.dtype | None
    ) -> BoundFunction:
        node = self.node
        _, bias, activation = self.epilogue
        if node.version < 29:
            node.check_rank(0, operands[0].shape, 2)
        node.check_rank(1, operands[1].shape, 2)
        alpha = node.attributes["alpha"]
        beta = node.attributes["beta"] if bias is None else 1.0
        transpose_a = self.transpose_a
        transpose_b = self.transpose_b and not is_prepacked
        needs_full_c = node.attributes.get("broadcast") == 0

        def run_gemm(x: Operands, out: np.ndarray | None) -> Result:
            a, b, c = x
            if needs_full_c and c.shape != (shape := (a.shape[transpose_a], b.shape[not transpose_b])):
                raise ValueError(
                    f"{node.format_input(2)} has shape {c.shape}, but without `broadcast` it must be {shape}"
                )
            c = bias if c is None else c
            return gemm(
                a,
                b,
                c,
                alpha=alpha,
                beta=beta,
                transpose_a=transpose_a,
                transpose_b=transpose_b,
                activation=activation,
                dtype=dtype,
                out=out,
                _cache=cache,
            )

        return run_gemm


class FusedGemm(Gemm):
    fuses_bias_and_activation = False

    def __init__(self, node: Node, epilogue: Epilogue) -> None:
        super().__init__(node, epilogue)
        self._activation = name = node.attributes.get("activation", b"").decode()
        if name not in ("", "Relu", *_NUMPY_ACTIVATIONS):
            raise UnsupportedError(f"activation {name!r} is not one of Relu, {', '.join(_NUMPY_ACTIVATIONS)}")
        expected = [f"activation_{x}" for x in _NUMPY_ACTIVATIONS[name][0]] if name in _NUMPY_ACTIVATIONS else []
        actual = sorted(key for key in node.attributes if key.startswith("activation_"))
        if actual != expected:
            raise ValueError(f"activation {name!r} takes the attributes {expected}, but the node has {actual}")
        self._parameters = [node.attributes[key] for key in expected]
        self.epilogue = Epilogue(activation="relu" if name == "Relu" else None)

    def bind(self, cache: DispatchCache, operands: Operands, is_prepacked: bool) -> BoundFunction:
        if self._activation not in _NUMPY_ACTIVATIONS:
            return super().bind(cache, operands, is_prepacked)
        dtype = np.dtype(operands[0].dtype.type)
        activate = _NUMPY_ACTIVATIONS[self._activation][1]
        if dtype.kind != "f":
            raise TypeError(f"activation {self._activation!r} needs floats, but the inputs have type {dtype}")
        multiply = self._bind_gemm(cache, operands, is_prepacked, get_accumulator_dtype(dtype))
        return lambda x, out: store_result(
            activate(multiply(x, None), *self._parameters).astype(dtype, copy=False), out
        )


class Einsum(Translation):
    b_index = None

    def __init__(self, node: Node, epilogue: Epilogue) -> None:
        super().__init__(node, epilogue)
        self._equation: str = node.attributes["equation"].decode().replace(" ", "")
        self._terms = self._equation.partition("->")[0].split(",")
        if len(self._terms) != len(node.inputs):
            raise ValueError(
                f"{self._equation!r} is for {len(self._terms)} inputs, but the node has {len(node.inputs)}"
            )
        self.shape_indices = tuple(range(len(node.inputs)))

    def bind(self, cache: DispatchCache, operands: Operands, is_prepacked: bool) -> BoundFunction:
        equation = self._equation
        return lambda x, out: einsum(equation, *x, out=out, _cache=cache)

    def infer_cost(self, *shapes: Shape) -> tuple[list[Shape | None], int]:
        subscripts = parse_subscripts(self._equation, tuple(map(len, shapes)))
        sizes = bind_label_sizes(subscripts, shapes)
        return [tuple(sizes[label] for label in subscripts.output)], len(shapes) * prod(sizes.values())
