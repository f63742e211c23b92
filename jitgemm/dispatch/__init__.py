"""The one compiled call path, for Python, `@njit` code and NumPy's loops: bind, validate, look up or plan, and run."""
