"""Runs NumPy code for one item on `Traced` arrays, which record an `ItemProgram`."""
