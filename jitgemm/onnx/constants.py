"""The constants of a model, and the values that are derived from them once."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from weakref import WeakValueDictionary

import numpy as np

from jitgemm.onnx.models import MappedWeights
from jitgemm.onnx.node import Value
from jitgemm.operands.packed import Packed


class ConstantStore:
    """Shared by all graphs and functions of a model.

    A constant is identified by a token, which unlike its name is the same in subgraphs and functions, and unlike its
    `id` is the same when the constant is released and computed again. The store keeps only packed weights alive.
    """

    def __init__(self) -> None:
        self.mapped_weights = MappedWeights()
        self.arrays: WeakValueDictionary[int, np.ndarray] = WeakValueDictionary()  # by id
        self._tokens: dict[int, object] = {}  # by id; valid only for the ids in `arrays`
        self._output_tokens: dict[Hashable, list[object]] = {}  # by the op and its inputs' tokens
        self._folded: WeakValueDictionary[object, np.ndarray] = WeakValueDictionary()  # by token
        self._packed: dict[Hashable, Packed] = {}

    def add_arrays(self, values: Iterable[object]) -> None:
        """Values that are not arrays are ignored."""
        for value in values:
            if isinstance(value, np.ndarray) and self.get_token(value) is None:
                self._add_array(value, object())

    def get_token(self, value: object) -> object:
        """Return None if the value is not a constant."""
        return self._tokens[id(value)] if id(value) in self.arrays else None

    def get_packed(
        self, packing_key: Hashable, pack: Callable[[Sequence[object]], Packed], weights: Sequence[object]
    ) -> Packed:
        """Return `pack(weights)`, which is computed once for each `packing_key` and constant `weights`."""
        key = packing_key, *map(self.get_token, weights)
        if key not in self._packed:
            self._packed.setdefault(key, pack(weights))
            self.mapped_weights.release_pages()
        return self._packed[key]

    def get_folded(
        self, op_key: Hashable, run: Callable[..., Sequence[object]], inputs: Sequence[object], output_count: int
    ) -> Sequence[object]:
        """Return `run(*inputs)` as constants. They are reused for this `op_key` and `inputs` while they are alive."""
        key = op_key, *map(self.get_token, inputs)
        tokens = self._output_tokens.setdefault(key, [object() for _ in range(output_count)])
        outputs: list[object] = [self._folded.get(token) for token in tokens]
        if any(x is None for x in outputs):
            outputs = [x if self.get_token(x) else make_read_only(x) for x in run(*inputs)]
            for token, value in zip(tokens, outputs, strict=False):
                if isinstance(value, np.ndarray) and self.get_token(value) is None:
                    self._add_array(value, token)
                    self._folded[token] = value
        return outputs

    def _add_array(self, array: np.ndarray, token: object) -> None:
        self._tokens[id(array)] = token
        self.arrays[id(array)] = array


def make_read_only(value: Value) -> Value:
    """Return a read-only view of an array. A program copies such an output, so that callers cannot change it."""
    if not isinstance(value, np.ndarray):
        return value
    view = value.view(np.ndarray)
    view.flags.writeable = False
    return view
