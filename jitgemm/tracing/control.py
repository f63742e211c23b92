"""What a trace can record beyond straight-line code: requirements, loops, and items within an item."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jitgemm.tracing.array import BOOL, Traced, make_complex, promote
from jitgemm.tracing.elementwise import where


def require(condition: Traced) -> None:
    """Mark an item as suspect unless `condition`, a scalar, holds for it."""
    builder = condition.builder
    builder.is_suspect = int((Traced(builder, BOOL, builder.is_suspect) | ~condition).indices)


def iterate_until(step: Callable[..., Sequence[Traced]], state: Sequence[Traced], max_count: int) -> list[Traced]:
    """Repeat `is_done, *state = step(*state)`, and require that it ends within `max_count` steps.

    An item's state stops changing once it is done, so its bits do not depend on the items in the other lanes.
    """
    builder = state[0].builder
    variables = [state[0].make_constant(False, BOOL), state[0].make_constant(0, state[0].real.dtype), *state]
    loop = builder.append("loop", "?", (), len(builder.instructions))

    def carry(x: Traced) -> Traced:
        if x.dtype.kind == "c":
            return make_complex(carry(x.real), carry(x.imag))
        indices = [
            builder.append("carry", x.dtype.char, (int(i),), (loop, len(builder.instructions))) for i in x.indices.flat
        ]
        return x.with_indices(np.reshape(indices, x.shape))

    was_done, count, *old_state = map(carry, variables)
    is_done, *new_state = step(*(x.copy() for x in old_state))
    is_done |= was_done
    new_state = [where(was_done, old, new) for old, new in zip(old_state, new_state, strict=True)]
    parts = [~is_done & (count + 1 < max_count), is_done, count + 1]
    parts += [part for x in new_state for part in ([x.real, x.imag] if x.dtype.kind == "c" else [x])]
    builder.append("repeat", "?", tuple(int(index) for part in parts for index in part.indices.flat), loop)
    require(is_done)
    return new_state


def map_items(function: Callable[..., Any], operands: Sequence[object], core_ranks: Sequence[int]) -> Any:
    """Call `function` on a copy of each item of traced operands that have batch axes, and stack its results."""
    anchor = promote(*operands)[0].make_constant(False, BOOL)
    arrays = [promote(anchor, x)[1] for x in operands]
    splits = [(x.shape[: x.ndim - rank], x.shape[x.ndim - rank :]) for x, rank in zip(arrays, core_ranks, strict=True)]
    batch_shape = np.broadcast_shapes(*(batch for batch, _ in splits))
    if not batch_shape:
        return function(*(x.copy() for x in arrays))
    arrays = [
        x.with_indices(np.broadcast_to(x.indices, batch_shape + core))
        for x, (_, core) in zip(arrays, splits, strict=True)
    ]
    results = [function(*(x[index].copy() for x in arrays)) for index in np.ndindex(batch_shape)]

    def stack(items: Sequence[object]) -> Traced:
        _, stacked = promote(anchor, items)
        return stacked.reshape(batch_shape + stacked.shape[1:])

    return tuple(map(stack, zip(*results, strict=True))) if isinstance(results[0], tuple) else stack(results)
