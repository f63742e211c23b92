"""The signature of a vectorized function, such as `(n,n),(n)->(n)`, and the shapes that satisfy it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from jitgemm.spec.shapes import MAX_RANK, Shape, broadcast_shapes
from jitgemm.spec.subscripts import Labels

_TERM = r"\((?:\w+(?:,\w+)*,?)?\)"
_TERMS = rf"{_TERM}(?:,{_TERM})*"


class CoreSignature(NamedTuple):
    """A core dimension is a name, or a number that fixes its size."""

    inputs: tuple[Labels, ...]
    results: tuple[Labels, ...]

    @classmethod
    def parse(cls, signature: str) -> CoreSignature:
        if not isinstance(signature, str):
            raise TypeError(f"signature must be a string such as '(n,n),(n)->(n)', not {type(signature).__name__}")
        compact = "".join(signature.split())
        if not re.fullmatch(f"{_TERMS}->{_TERMS}", compact):
            raise ValueError(f"signature {signature!r:.100} is not of the form '(n,n),(n)->(n)'")
        sides = (re.findall(_TERM, side) for side in compact.split("->"))
        return cls(*(tuple(tuple(re.findall(r"\w+", term)) for term in terms) for terms in sides))

    def split_shapes(self, names: Sequence[str], shapes: Sequence[Shape]) -> tuple[Shape, tuple[Shape, ...]]:
        """Check the shapes of the inputs. Return the batch shape, and each core shape."""
        batch_shapes, core_shapes = [], []
        for name, labels, shape in zip(names, self.inputs, shapes, strict=True):
            if (batch_rank := len(shape) - len(labels)) < 0:
                raise ValueError(f"{name} has shape {shape}, but needs the core dimensions ({', '.join(labels)})")
            batch_shapes.append(shape[:batch_rank])
            core_shapes.append(shape[batch_rank:])
        bind_core_sizes(names, self.inputs, core_shapes)
        if (batch_shape := broadcast_shapes(*batch_shapes)) is None:
            operands = " and ".join(f"{name} of shape {shape}" for name, shape in zip(names, shapes, strict=True))
            raise ValueError(f"the batch axes of {operands} do not broadcast")
        if (rank := len(batch_shape) + max(map(len, self.results))) > MAX_RANK:
            raise ValueError(f"a result would have {rank} axes, but an array has at most {MAX_RANK}")
        return batch_shape, tuple(core_shapes)


def bind_core_sizes(names: Sequence[str], terms: Sequence[Labels], core_shapes: Sequence[Shape]) -> dict[str, int]:
    sizes = {label: (int(label), "the signature") for labels in terms for label in labels if label.isdecimal()}
    for name, labels, shape in zip(names, terms, core_shapes, strict=True):
        if len(shape) != len(labels):
            raise ValueError(f"{name} has shape {shape} for one item, but the signature has ({', '.join(labels)})")
        for label, size in zip(labels, shape, strict=True):
            expected, origin = sizes.setdefault(label, (size, name))
            if size != expected:
                raise ValueError(f"the core dimension {label} has size {size} in {name}, but {expected} in {origin}")
    return {label: size for label, (size, _) in sizes.items()}
