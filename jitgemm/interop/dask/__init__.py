"""Lazy results for Dask operands. Imported only when an operand is one."""
