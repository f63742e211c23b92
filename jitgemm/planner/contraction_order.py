"""The order in which an einsum contracts its operands, from opt_einsum."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from jitgemm.jit.lock import import_lazily
from jitgemm.spec.subscripts import Subscripts

Path: TypeAlias = tuple[tuple[int, ...], ...]  # NumPy's convention: operands are removed, and their result appended
Optimize: TypeAlias = Path | None  # an explicit order, or None to search for one

_MAX_EXACT_OPERANDS = 10  # the exact search takes exponential time, except on a matrix chain
_SEARCH_NAMES = ("greedy", "optimal")


def parse_optimize(optimize: Any, operand_count: int) -> Optimize:
    """Take any value of `np.einsum`'s `optimize`. Every search is the same one, and a memory limit is not needed."""
    if optimize is None or isinstance(optimize, bool):
        return None
    if isinstance(optimize, list | tuple) and optimize and optimize[0] == "einsum_path":
        return _parse_path(optimize[1:], operand_count)
    name = optimize[0] if isinstance(optimize, list | tuple) and len(optimize) == 2 else optimize
    if not isinstance(name, str):
        raise TypeError(
            f"optimize must be a bool, 'greedy', 'optimal' or a path from np.einsum_path, not {optimize!r:.100}"
        )
    if name not in _SEARCH_NAMES:
        raise ValueError(f"optimize is {name!r:.100}, but the known names are 'greedy' and 'optimal'")
    return None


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
    """Return a path whose steps have at most two operands. The order within a larger step of `optimize` is searched.

    From left to right, such a step could form an outer product, which NumPy's single loop nest never stores.
    """
    terms = [frozenset(labels) for labels in subscripts.inputs]
    names = list(range(len(terms)))  # of the remaining operands, as indices into `terms`
    path = []

    def contract(group: list[int]) -> int:
        path.append(tuple(map(names.index, group)))
        names[:] = [name for name in names if name not in group]
        terms.append(get_kept_labels(group))
        names.append(len(terms) - 1)
        return names[-1]

    def get_kept_labels(group: list[int]) -> frozenset[str]:
        needed = set(subscripts.output).union(*(terms[name] for name in names if name not in group))
        return frozenset(label for name in group for label in terms[name] if label in needed)

    for step in optimize or [range(len(terms))]:
        group = [names[index] for index in step]
        for indices in _search_path([terms[name] for name in group], get_kept_labels(group), sizes, is_matrix_chain):
            result = contract([group[index] for index in indices])
            group = [name for index, name in enumerate(group) if index not in indices] + [result]
    return tuple(path)


def _search_path(
    inputs: list[frozenset[str]], output: frozenset[str], sizes: Mapping[str, int], is_matrix_chain: bool
) -> Iterable[Sequence[int]]:
    if len(inputs) <= 2:
        return [range(len(inputs))]
    paths = import_lazily("opt_einsum.paths")
    is_exact = is_matrix_chain or len(inputs) <= _MAX_EXACT_OPERANDS
    search = paths.dynamic_programming if is_exact else paths.greedy
    # On a size of 0, the search raises or never ends.
    return search(inputs, output, {label: max(size, 1) for label, size in sizes.items()})
