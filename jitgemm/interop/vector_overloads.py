"""The exception that the vector products raise in a `cache=True` function that 0.2.0 compiled."""

from __future__ import annotations

from jitgemm.api.vector_products import VectorProduct
from jitgemm.spec.shapes import Shape, format_self_overlap_error


class VectorShapeError(ValueError):
    """Instantiating this raises the error of the Python function instead. `out` is its shape, strides and itemsize."""

    def __init__(self, name: str, a: Shape, b: Shape, axis: int, out: tuple[Shape, Shape, int] | None = None) -> None:
        product = VectorProduct(is_a_vector=name != "matvec", is_b_vector=name != "vecmat", axis=axis)
        product.check_shapes([a, b, out and out[0]])
        assert out is not None
        raise ValueError(format_self_overlap_error(*out[:2]))
