"""The constants of a model, and the values that are derived from them once."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np

from jitgemm.operands.packed import Packed


class ConstantStore:
    """Shared by all graphs and functions of a model.

    An array is identified by its `id`, which unlike its name is the same in subgraphs and functions.
    """

    def __init__(self) -> None:
        self.arrays: dict[int, np.ndarray] = {}  # the references keep the ids valid
        self._packed: dict[Hashable, Packed] = {}
        self._folded: dict[Hashable, Sequence[object]] = {}

    def add_arrays(self, values: Iterable[object]) -> None:
        """Values that are not arrays are ignored."""
        self.arrays.update({id(x): x for x in values if isinstance(x, np.ndarray)})

    def get_packed(self, packing_key: Hashable, pack: Callable[..., Packed], weights: Sequence[object]) -> Packed:
        """Return `pack(*weights)`, which is computed once for each `packing_key` and constant `weights`."""
        key = packing_key, *map(id, weights)
        if key not in self._packed:
            self._packed.setdefault(key, pack(*weights))
        return self._packed[key]

    def get_folded(
        self, op_key: Hashable, run: Callable[..., Sequence[object]], inputs: Sequence[object]
    ) -> Sequence[object]:
        """Return `run(*inputs)`, which is computed once for each `op_key` and constant `inputs`, as new constants."""
        key = op_key, *map(id, inputs)
        if key not in self._folded:
            outputs = [x if id(x) in self.arrays else make_read_only(x) for x in run(*inputs)]
            self.add_arrays(self._folded.setdefault(key, outputs))
        return self._folded[key]


def make_read_only(value: object) -> object:
    """Return a read-only view of an array. A program copies such an output, so that callers cannot change it."""
    if not isinstance(value, np.ndarray):
        return value
    view = value.view()
    view.flags.writeable = False
    return view
