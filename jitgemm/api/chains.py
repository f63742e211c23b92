"""What `einsum` and `multi_dot` share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import ClassVar, Self, TypeVar

import numpy as np

from jitgemm.api.arguments import as_canonical_dtype, unwrap_out
from jitgemm.api.operation import Operands, Operation, ProductSum
from jitgemm.api.scalars import convert_addend
from jitgemm.dispatch.sites import Shapes, Site, SitePolicy
from jitgemm.kernels.context import Operand
from jitgemm.operands.convert import as_out
from jitgemm.operations.chain.site import CHAIN_ADDEND, ChainKey, ChainSite
from jitgemm.planner.contraction_order import Optimize
from jitgemm.spec.dtypes import check_cast, check_epilogue, get_result_dtype, promote_dtypes
from jitgemm.spec.shapes import Shape, check_addend
from jitgemm.spec.subscripts import Labels, Subscripts, bind_label_sizes, name_operands
from jitgemm.targets import get_active_target

T = TypeVar("T")


@dataclass(frozen=True)
class Chain(Operation):
    """The operands are two inputs, `out`, `c` and any further inputs. With a single input, the second is None."""

    is_lazy = True
    is_matrix_chain: ClassVar[bool]

    input_count: int
    dtype: np.dtype | None
    optimize: Optimize

    def get_subscripts(self, ranks: tuple[int, ...]) -> Subscripts:
        raise NotImplementedError

    @property
    def input_indices(self) -> list[int]:
        return [index if index < Operand.OUT else index + 2 for index in range(self.input_count)]

    def select_inputs(self, values: Sequence[T | None]) -> list[T]:
        return [values[index] for index in self.input_indices]  # type: ignore[misc]

    def _arrange(self, inputs: Sequence[T], out: T, c: T, absent: T) -> list[T]:
        first, second, *rest = [*inputs, absent][: max(len(inputs), 2)]
        return [first, second, out, c, *rest]

    def name_operands(self) -> Sequence[str]:
        return self._arrange(name_operands(self.input_count), "out", "c", "")

    def convert_operands(self, operands: Operands, convert: Callable[[str, object], object]) -> None:
        for index, name in zip(self.input_indices, name_operands(self.input_count), strict=True):
            operands[index] = convert(name, operands[index])
        operands[Operand.OUT] = as_out(unwrap_out(operands[Operand.OUT]))

    def canonicalize(self, operands: Operands) -> Self:
        dtype = self.dtype
        if (c := operands[CHAIN_ADDEND]) is not None:
            product_dtype = self.infer_dtype(self._arrange(self.select_inputs(operands), None, None, None))
            operands[CHAIN_ADDEND], dtype = convert_addend(product_dtype, product_dtype, c, dtype, 0)
        return replace(self, dtype=as_canonical_dtype(dtype))

    def parse_subscripts(self, operands: Operands) -> Subscripts:
        return self.get_subscripts(tuple(x.ndim for x in self.select_inputs(operands)))

    def get_labels(self, operands: Operands) -> Sequence[Labels | None]:
        inputs, output = self.parse_subscripts(operands)
        return self._arrange(list[Labels | None](inputs), output, output, None)

    def infer_dtype(self, operands: Operands) -> np.dtype:
        dtypes = [x.dtype for x in self.select_inputs(operands)]
        c = operands[CHAIN_ADDEND]
        if self.dtype is None:
            dtype = reduce(lambda x, y: promote_dtypes(x, y, "operands"), dtypes, dtypes[0])
            dtype = dtype if c is None else get_result_dtype(dtype, dtype, c.dtype)
        else:
            dtype = promote_dtypes(self.dtype, self.dtype, "dtype=, with operands")
            for name, x in zip(self.name_operands(), operands, strict=True):
                if x is not None and name != "out":
                    check_cast(name, x.dtype, "dtype", dtype)
        if c is not None:
            check_epilogue(dtype, None)
        return dtype

    def infer_shape(self, shapes: Shapes) -> Shape:
        input_shapes = self.select_inputs(shapes)
        subscripts = self.get_subscripts(tuple(map(len, input_shapes)))
        sizes = bind_label_sizes(subscripts, input_shapes)
        shape = tuple(sizes[label] for label in subscripts.output)
        check_addend("c", shapes[CHAIN_ADDEND] or (), shape)
        return shape

    def create_site(self, operands: Operands, dtype: np.dtype, policy: SitePolicy) -> Site:
        out = operands[Operand.OUT]
        c = operands[CHAIN_ADDEND]
        key = ChainKey(
            get_active_target(),
            self.parse_subscripts(operands),
            tuple(x.dtype for x in self.select_inputs(operands)),
            dtype,
            dtype if out is None else out.dtype,
            None if c is None else c.dtype,
            self.optimize,
            self.is_matrix_chain,
            self.infer_shape,
        )
        return ChainSite(key, policy)

    def get_product_sum(self, operands: Operands) -> ProductSum:
        return ProductSum(self.input_indices, (), None if operands[CHAIN_ADDEND] is None else CHAIN_ADDEND)
