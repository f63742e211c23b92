"""The order in which an einsum contracts its operands, from opt_einsum."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from jitgemm.spec.subscripts import Subscripts

Path: TypeAlias = tuple[tuple[int, ...], ...]  # NumPy's convention: operands are removed, and their result appended
Optimize: TypeAlias = bool | Path  # whether to search, or an explicit order

_MAX_EXACT_OPERANDS = 10  # the exact search takes exponential time, except on a matrix chain
_SEARCH_NAMES = ("greedy", "optimal")


def parse_optimize(optimize: Any, operand_count: int) -> Optimize:
    """Take any value of `np.einsum`'s `optimize`. Every search is the same one, and a memory limit is not needed."""
    if optimize is None or isinstance(optimize, bool):
        return bool(optimize)
    if isinstance(optimize, list | tuple) and optimize and optimize[0] == "einsum_path":
        return _parse_path(optimize[1:], operand_count)
    name = optimize[0] if isinstance(optimize, list | tuple) and len(optimize) == 2 else optimize
    if not isinstance(name, str):
        raise TypeError(
            f"optimize must be a bool, 'greedy', 'optimal' or a path from np.einsum_path, not {optimize!r:.100}"
        )
    if name not in _SEARCH_NAMES:
        raise ValueError(f"optimize is {name!r:.100}, but the known names are 'greedy' and 'optimal'")
    return True


def _parse_path(steps: Sequence[Sequence[int]], operand_count: int) -> Path:
    path = tuple(tuple(map(operator.index, step)) for step in steps)
    for step in path:
        if not step or len(set(step)) != len(step) or not all(0 <= index < operand_count for index in step):
            raise ValueError(
                f"the step {step} of the path in optimize does not fit the {operand_count} remaining operands"
            )
        operand_count -= len(step) - 1
    if operand_count != 1:
        raise ValueError(f"the path in optimize leaves {operand_count} operands uncontracted")
    return path


def find_path(subscripts: Subscripts, sizes: Mapping[str, int], optimize: Optimize, is_matrix_chain: bool) -> Path:
    if not isinstance(optimize, bool):
        return optimize
    operand_count = len(subscripts.inputs)
    if not optimize or operand_count <= 2 or 0 in sizes.values():  # on a size of 0, the search raises or never ends
        return (tuple(range(operand_count)),)
    from opt_einsum import paths  # takes 20 ms

    inputs, output = [frozenset(labels) for labels in subscripts.inputs], frozenset(subscripts.output)
    if is_matrix_chain or operand_count <= _MAX_EXACT_OPERANDS:
        return tuple(map(tuple, paths.dynamic_programming(inputs, output, dict(sizes))))
    return tuple(map(tuple, paths.greedy(inputs, output, dict(sizes))))
