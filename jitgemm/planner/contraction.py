"""Lowers an einsum to a list of batched products and copies on strided views. This part of the planner is Python."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np

from jitgemm.planner.contraction_order import Path
from jitgemm.spec.dtypes import get_accumulator_dtype, get_real_dtype
from jitgemm.spec.shapes import Layout, get_contiguous_strides
from jitgemm.spec.subscripts import Labels, classify_labels

ONES = -1  # `Tensor.source` of a broadcast constant
BLOCK_INDEX = "block index"  # the label that numbers the partial sums, if the blocked label is summed
_COMPONENT = "complex component"  # the label of the real and the imaginary part
_MIN_RUN_LENGTH = 48  # rows or columns that are enough to fill the tiles
_MIN_REUSE = 16  # uses of each element that pay for a copy


@dataclass(frozen=True, eq=False)
class Tensor:
    dtype: np.dtype
    strides: Mapping[str, int]  # by label; a label that is missing broadcasts
    source: int | None = None  # the index of an operand of the call, ONES, or None for an intermediate
    base: Tensor | None = None  # the tensor whose memory this one views

    @property
    def storage(self) -> Tensor:
        return self.base or self

    @property
    def labels(self) -> list[str]:
        """In memory order, outermost first."""
        return sorted(self.strides, key=lambda label: -abs(self.strides[label]))


class View(NamedTuple):
    """An operand of a step. Each axis is a group of labels that stride as one; an empty group has size 1."""

    tensor: Tensor
    axes: Sequence[Sequence[str]]


class Step(NamedTuple):
    """`out = a @ b + c` in the arithmetic of `dtype`, or without `b` a copy of `a`."""

    a: View
    b: View | None
    out: View
    c: View | None
    dtype: np.dtype


def make_tensor(dtype: np.dtype, labels: Labels, layout: Layout, source: int) -> Tensor:
    """A repeated label takes the diagonal. An axis of size 1 broadcasts, as if it were not there."""
    strides: dict[str, int] = {}
    for label, size, stride in zip(labels, layout.shape, layout.strides, strict=True):
        if size != 1:
            strides[label] = strides.get(label, 0) + stride
    return Tensor(dtype, strides, source)


def _view_components(x: Tensor) -> Tensor:
    """View a complex tensor as a real one."""
    dtype = get_real_dtype(x.dtype)
    return Tensor(dtype, {**x.strides, _COMPONENT: dtype.itemsize}, x.source, x) if x.dtype.kind == "c" else x


class Contraction:
    """The steps for `out = einsum(inputs) + c`. The arithmetic has the dtype `result`, widened if it is a half type."""

    def __init__(
        self,
        inputs: Sequence[Tensor],
        out: Tensor,
        c: Tensor | None,
        result: np.dtype,
        sizes: Mapping[str, int],
        path: Path,
        blocked_label: str | None = None,
    ) -> None:
        self.sizes = {**sizes, _COMPONENT: 2}
        self.steps = list[Step]()
        self._blocked_label = blocked_label
        self._result = result
        self._work_dtype = get_accumulator_dtype(result)
        if empty_label := next((label for label, size in sizes.items() if size == 0), None):
            zero_terms = Tensor(result, {empty_label: 0}, ONES)  # not 0 times another operand, which may be infinite
            self._store_product(zero_terms, zero_terms, out, c)
            return
        terms = list(inputs)
        for indices in path:
            group = [terms[i] for i in indices]
            terms = [x for i, x in enumerate(terms) if i not in indices]
            if len(group) > 1:
                x, y = group
                needed = {label for tensor in (*terms, out) for label in tensor.strides}
                x, y = self._sum_labels(x, {*needed, *y.strides}), self._sum_labels(y, {*needed, *x.strides})
                if not terms:
                    self._store_product(x, y, out, c)
                    return
                group = [self._multiply_to_intermediate(x, y, needed)]
            terms += group
        total = self._sum_labels(terms[0], set(out.strides))
        self._store_copy(total, out)

    def get_size(self, labels: Iterable[str]) -> int:
        return prod(self.sizes[label] for label in labels)

    def _allocate(self, labels: Sequence[str], dtype: np.dtype) -> Tensor:
        strides = get_contiguous_strides(tuple(self.sizes[label] for label in labels), dtype.itemsize)
        return Tensor(dtype, dict(zip(labels, strides, strict=True)))

    def _sum_labels(self, x: Tensor, needed: set[str]) -> Tensor:
        """Sum over the labels that are not needed, as products with ones."""
        for label in sorted(x.strides.keys() - needed, key=lambda label: (-self.sizes[label], label)):
            dtype = self._work_dtype if x.dtype.kind == "c" else get_real_dtype(self._work_dtype)
            total = self._allocate([z for z in x.labels if z != label], dtype)
            terms = _view_components(x)  # a product with a complex 1 would turn an infinity into a NaN
            ones = Tensor(terms.dtype, {label: 0}, ONES)
            self._multiply(terms, ones, _view_components(total), None, get_real_dtype(dtype))
            x = total
        return x

    def _multiply_to_intermediate(self, x: Tensor, y: Tensor, needed: set[str]) -> Tensor:
        """The result has the memory order of the larger operand, with the other's labels in the place of K."""
        larger, smaller = (x, y) if self.get_size(x.strides) > self.get_size(y.strides) else (y, x)
        labels = larger.labels
        position = next((index for index, label in enumerate(labels) if label not in needed), 0)
        labels[position:position] = [label for label in smaller.labels if label not in larger.strides]
        result = self._allocate([label for label in labels if label in needed], self._work_dtype)
        self._multiply(x, y, result, None, self._work_dtype)
        return result

    def _store_product(self, x: Tensor, y: Tensor, out: Tensor, c: Tensor | None) -> None:
        has_wide_operand = self._work_dtype != self._result and None in (x.source, y.source)
        if not has_wide_operand or out.dtype == self._result:
            self._multiply(x, y, out, c, self._work_dtype if has_wide_operand else self._result)
        else:  # round to the half type before widening into `out`
            rounded = self._allocate(out.labels, self._result)
            self._multiply(x, y, rounded, c, self._work_dtype)
            self._copy(rounded, out)

    def _store_copy(self, x: Tensor, out: Tensor) -> None:
        if self._result not in (x.dtype, out.dtype):
            x = self._copy(x, self._allocate(out.labels, self._result))
        self._copy(x, out)

    def _copy(self, source: Tensor, target: Tensor) -> Tensor:
        """The copy kernel transposes the last two axes, so they are the innermost one of each side."""
        labels = [label for label in target.labels if target.strides[label]]
        axes: list[list[str]] = []
        for label in labels:
            can_merge = axes and label != self._blocked_label  # its last block is shorter than its stride implies
            if can_merge and all(
                x.strides.get(axes[-1][-1], 0) == self.sizes[label] * x.strides.get(label, 0) for x in (source, target)
            ):
                axes[-1].append(label)
            else:
                axes.append([label])
        if len(axes) > 2:
            axes.insert(-1, axes.pop(min(range(len(axes) - 1), key=lambda i: abs(source.strides.get(axes[i][-1], 0)))))
        axes = [[]] * (3 - len(axes)) + axes
        self.steps.append(Step(View(source, axes), None, View(target, axes), None, target.dtype))
        return target

    def _multiply(self, x: Tensor, y: Tensor, out: Tensor, c: Tensor | None, dtype: np.dtype) -> None:
        """Every label must be in at least two of `x`, `y` and `out`, unless it broadcasts."""
        is_summing_blocks = self._blocked_label in {*x.strides, *y.strides} - out.strides.keys()
        if is_summing_blocks and BLOCK_INDEX not in out.strides:
            partial_sums = self._allocate([BLOCK_INDEX, *out.labels], dtype := get_accumulator_dtype(dtype))
            self._multiply(x, y, partial_sums, None, dtype)
            self._multiply(partial_sums, Tensor(dtype, {BLOCK_INDEX: 0}, ONES), out, c, dtype)
            return
        order = [label for label in out.labels if label != BLOCK_INDEX]
        batch, m, n, _, is_swapped = classify_labels(x.strides, y.strides, order)
        a, b = (y, x) if is_swapped else (x, y)
        larger = max(a, b, key=lambda tensor: self.get_size(tensor.strides))
        k = [label for label in larger.labels if label not in out.strides]
        k.sort(key=lambda label: label != self._blocked_label)  # outermost, because its last block is shorter
        if self._needs_copy(a, k, m, n):
            a = self._copy_operand(a, batch + m + k, k)
        if self._needs_copy(b, k, n, m):
            b = self._copy_operand(b, batch + k + n, k)
        target = out
        has_short_runs = not is_summing_blocks and (self._has_short_runs(out, m) or self._has_short_runs(out, n))
        if has_short_runs and self.get_size(k) >= _MIN_REUSE:
            target = self._allocate(batch + m + n, out.dtype)
        # The other labels of M and N join the batch, and the planner folds them back where their strides allow it.
        m, n = m[-1:], n[-1:]
        outer = [[label] for label in target.labels if label not in (*m, *n, BLOCK_INDEX)]
        addend = None if c is None else View(c, [*outer, m, n])
        self.steps.append(
            Step(View(a, [*outer, m, k]), View(b, [*outer, k, n]), View(target, [*outer, m, n]), addend, dtype)
        )
        if target is not out:
            self._copy(target, out)

    def _copy_operand(self, x: Tensor, labels: list[str], k: list[str]) -> Tensor:
        """A label with a zero stride stays broadcast, unless it belongs to K."""
        copy = self._allocate([z for z in labels if x.strides.get(z) or z in k], np.dtype(x.dtype.type))
        return self._copy(x, Tensor(copy.dtype, {**dict.fromkeys(x.strides, 0), **copy.strides}))

    def _get_run_length(self, x: Tensor, labels: list[str]) -> int:
        """The size of the innermost labels that stride as one axis."""
        length = 1
        for label in reversed(labels):
            if x.strides.get(label, 0) != length * x.strides.get(labels[-1], 0):
                break
            length *= self.sizes[label]
        return length

    def _has_short_runs(self, x: Tensor, labels: list[str]) -> bool:
        return self._get_run_length(x, labels) < min(self.get_size(labels), _MIN_RUN_LENGTH)

    def _needs_copy(self, x: Tensor, k: list[str], own: list[str], other: list[str]) -> bool:
        is_k_one_axis = self._get_run_length(x, k) == self.get_size(k)
        return not is_k_one_axis or (self.get_size(other) >= _MIN_REUSE and self._has_short_runs(x, own))
