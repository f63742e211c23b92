"""Evaluation of lazy results."""

import dask.array as da
import numpy as np


def compute_and_check_chunks(lazy):
    """Return the computed array, and check that each chunk has the declared shape and dtype."""
    assert isinstance(lazy, da.Array)
    result, *chunks = da.compute(lazy, *lazy.to_delayed().flat, scheduler="synchronous")
    for index, chunk in zip(np.ndindex(lazy.numblocks), chunks, strict=True):
        assert (chunk.shape, chunk.dtype) == (tuple(x[i] for x, i in zip(lazy.chunks, index, strict=True)), lazy.dtype)
    return result
