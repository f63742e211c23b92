"""Makes jitgemm known to other libraries: Numba's compiler, NumPy's ufuncs, Dask and threadpoolctl."""
