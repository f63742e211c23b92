"""GroupedMatMul: each token times the weight matrices that it selects."""

from __future__ import annotations

from math import prod

import numpy as np

from jitgemm.api.indexed import grouped_matmul
from jitgemm.dispatch.dispatch_cache import DispatchCache
from jitgemm.onnx.ops.base import BoundFunction, Operands, Result, Translation, check_out
from jitgemm.spec.dtypes import get_accumulator_dtype
from jitgemm.spec.shapes import Shape

_RANKS = 2, 3, 2  # of the tokens, the weights and the group indices


class GroupedMatMul(Translation):
    """The selections are sorted by group, so that each weight matrix is read once."""

    bias_index = 3
    shape_indices = (0, 1, 2)

    def bind(self, cache: DispatchCache, operands: Operands, is_prepacked: bool) -> BoundFunction:
        node = self.node
        transpose_b = self.transpose_b and not is_prepacked
        for index, rank in enumerate(_RANKS):
            node.check_rank(index, operands[index].shape, rank)
        dtype = np.dtype(operands[0].dtype.type)
        acc_dtype = dtype if operands[3] is None else get_accumulator_dtype(dtype)  # round once, after the bias

        def run_matmul(x: Operands, out: np.ndarray | None) -> Result:
            tokens, weights, group_indices, bias = x
            group_count = weights.shape[0]
            n = weights.shape[1 if transpose_b else 2]
            selection_count = group_indices.shape[1]
            groups = group_indices.ravel()
            node.check_shape(2, group_indices, (len(tokens), selection_count))
            node.check_shape(3, bias, (group_count, n))
            if groups.size and not 0 <= groups.min() <= groups.max() < group_count:
                raise ValueError(
                    f"{node.format_input(2)} ranges from {groups.min()} to {groups.max()}, "
                    f"but there are {group_count} groups"
                )
            shape = (*group_indices.shape, n)
            check_out(out, shape, dtype)
            order = np.argsort(groups, kind="stable")
            rows, selections = np.divmod(order, max(selection_count, 1))
            group_sizes = np.bincount(groups, minlength=group_count)
            products = grouped_matmul(
                tokens[rows], weights, group_sizes, transpose_b=transpose_b, dtype=acc_dtype, _cache=cache
            )
            if bias is not None:
                products += bias[groups[order]].astype(acc_dtype, copy=False)
            result = np.empty(shape, dtype) if out is None else out
            result[rows, selections] = products.astype(dtype, copy=False)
            return result

        return run_matmul

    def infer_cost(self, *shapes: Shape) -> tuple[list[Shape | None], int]:
        for index, rank in enumerate(_RANKS):
            self.node.check_rank(index, shapes[index], rank)
        (m, k), weights_shape, indices_shape = shapes
        if (m, k) != (indices_shape[0], weights_shape[2 if self.transpose_b else 1]):
            raise ValueError(f"the tokens, weights and group indices have the incompatible shapes {shapes}")
        shape = (*indices_shape, weights_shape[1 if self.transpose_b else 2])
        return [shape], prod(shape) * (2 * k + self.has_bias_input())
