"""`patch_numpy`: NumPy's own functions on jitgemm's kernels."""
