"""The interface between a node and jitgemm's functions."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from jitgemm.api.arguments import check_out_array
from jitgemm.api.describe import describe
from jitgemm.dispatch.dispatch_cache import DispatchCache
from jitgemm.onnx.node import Node, Outputs
from jitgemm.operands.convert import as_out
from jitgemm.operands.packed import Packed
from jitgemm.operands.packing import pack
from jitgemm.spec.dtypes import Activation
from jitgemm.spec.shapes import Shape

# An array, a `Packed` or None for each input of the schema. Which of them depends on the op and the index.
Operands = Sequence[Any]
Result = np.ndarray | Outputs
# (operands, out). For a node with several outputs, `out` may be a tuple with an array or None for each.
BoundFunction = Callable[[Operands, Any], Result]


class Epilogue(NamedTuple):
    """The nodes that `Evaluator` has fused into a product: `activation(alpha * product + bias)`."""

    alpha: float = 1.0
    bias: np.ndarray | None = None
    activation: Activation | None = None


class Translation(ABC):
    """Implements one op. The constructor validates the attributes."""

    b_index: int | None = 1  # the input that is packed if it is constant, and for which a caller may pass a Packed
    # For a block-quantized op, the inputs from which `pack_weights` builds the operand that replaces the first one.
    encoded_weight_indices: ClassVar[tuple[int, ...]] = ()
    recoverable_indices: tuple[int, ...] = ()  # those of them that `recover_weights` returns
    shape_indices: tuple[int, ...] = (0, 1)  # the inputs whose shapes `infer_cost` needs
    bias_index: ClassVar[int | None] = None  # the optional input that is added to the product
    fuses_alpha = False
    fuses_bias_and_activation = False

    def __init__(self, node: Node, epilogue: Epilogue) -> None:
        self.node = node
        self.epilogue = epilogue
        self.transpose_a = bool(node.attributes.get("transA"))
        self.transpose_b = bool(node.attributes.get("transB"))

    @abstractmethod
    def bind(self, cache: DispatchCache, operands: Operands, is_prepacked: bool) -> BoundFunction:
        """Check the ranks, and return the function for all operands with these dtypes and ranks.

        If `is_prepacked`, the right operand is the result of `pack_weights`, with `transpose_b` already applied.
        """

    def pack_weights(self, weights: Operands) -> Packed:
        return pack(weights[0], transpose_b=self.transpose_b)

    def recover_weights(self, packed: Any) -> Sequence[np.ndarray]:
        """Return inputs from which `pack_weights` builds `packed`, so that an op need not keep them."""
        return ()

    def get_packing_key(self) -> Hashable:
        """Return what the result of `pack_weights` depends on, besides `weights`."""
        return self.transpose_b

    def has_bias_input(self) -> bool:
        return self.bias_index is not None and self.node.has_input(self.bias_index)

    def infer_cost(self, *shapes: Shape) -> tuple[list[Shape | None], int]:
        """Return the shapes of the outputs and the FLOP count, from the shapes of the `shape_indices` inputs."""
        a_shape, b_shape = shapes
        c_shape = () if self.has_bias_input() else None  # its shape does not change the count
        product = describe(a_shape, b_shape, c_shape, transpose_a=self.transpose_a, transpose_b=self.transpose_b)
        return [product.shape], product.flops

    def get_output_type_index(self, output_index: int) -> int | None:
        """Return the index of an input that has the dtype of this output, or None if the dtype is int32."""
        type_variable = self.node.schema.outputs[output_index].type_str
        return next((i for i, x in enumerate(self.node.parameters) if x.type_str == type_variable), None)


def check_out(out: np.ndarray | None, shape: Shape, dtype: np.dtype) -> None:
    if out is not None:
        check_out_array(as_out(out), shape, dtype)
