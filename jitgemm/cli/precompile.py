"""Fill the disk cache with every generic kernel for the given dtypes."""

from __future__ import annotations

import argparse
import os

import ml_dtypes  # noqa: F401  registers the dtype name "bfloat16"
import numpy as np

from jitgemm import precompile
from jitgemm.interop.numpy.patch import patch_numpy
from jitgemm.jit.cache import get_cache_directory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dtypes", nargs="*", metavar="DTYPE", help="default: float32 and float64")


def run(args: argparse.Namespace) -> int:
    if (directory := get_cache_directory()) is None:
        raise ValueError("there is no cache directory, because the user has no home directory: set JITGEMM_CACHE_DIR")
    dtypes = [np.dtype(name) for name in args.dtypes]
    directory.mkdir(parents=True, exist_ok=True)
    if not os.access(directory, os.W_OK):  # the cache itself ignores a failed write
        raise PermissionError(f"cache directory {directory} is not writable")
    precompile(*dtypes)
    with patch_numpy():  # compiles its entry points
        pass
    print(f"compiled kernels are in {directory}")
    return 0
