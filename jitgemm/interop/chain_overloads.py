"""Numba imports this module by name to load a `cache=True` caller of `einsum` or `multi_dot` that 0.2.0 compiled."""
