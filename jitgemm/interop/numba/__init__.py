"""The public functions inside `@numba.njit`."""
