"""A user's script under `mypy --strict`, which also reports a `type: ignore` that suppresses no error."""

from mypy import api

from tests.support.process import PACKAGE_DIRECTORY

SCRIPT = """
from typing import Any, assert_type

import numpy as np
from dask.array.core import Array
from numpy.typing import NDArray

import jitgemm as jg

Out = np.memmap[Any, np.dtype[np.float64]]


def multiply(a: NDArray[np.float32], out: Out, optional_out: Out | None) -> NDArray[np.float32]:
    packed = jg.pack(a)
    assert_type(jg.batch_matmul(a, packed, transpose_a=True, dtype=np.float32), NDArray[Any])
    assert_type(jg.gemm([[1.0]], a, 2.0, alpha=np.float32(2), beta=1j, activation="silu"), NDArray[Any])
    assert_type(jg.einsum("ij,jk,k", a, a, [1.0], optimize="greedy"), NDArray[Any])
    assert_type(jg.multi_dot([a, a, a], 1), NDArray[Any])
    assert_type(jg.tensordot(a, a, ([0], [1])), NDArray[Any])
    assert_type(jg.vecdot(jg.matvec(a, a), jg.vecmat(a, packed), axis=0), NDArray[Any])
    assert_type(jg.batch_matmul(a, a, out), Out)
    assert_type(jg.gemm(a, a, out=out), Out)
    jg.batch_matmul(a, a, optional_out)
    jg.gemm(a, a, out=optional_out)
    assert_type(jg.einsum("ij", a, out=out), Out)
    assert_type(jg.multi_dot((a, a), out=out), Out)
    assert_type(jg.matvec(a, a, out), Out)
    assert_type(jg.vecmat(a, a, out), Out)
    assert_type(jg.vecdot(a, a, out=out), Out)
    jg.gemm(a, a, activation="rleu")  # type: ignore[call-overload]
    jg.einsum("ij", a, optimize="gredy")  # type: ignore[call-overload]
    jg.batch_matmul(a, a, transpose=True)  # type: ignore[call-overload]
    return jg.batch_matmul(a, a)


def multiply_lazily(a: NDArray[np.float32], lazy: Array) -> None:
    assert_type(jg.batch_matmul(lazy, jg.pack(a)), Array)
    assert_type(jg.batch_matmul(a, lazy), Array)
    assert_type(jg.gemm(lazy, a, activation="relu"), Array)
    assert_type(jg.gemm(a, lazy), Array)
    assert_type(jg.gemm(a, a, lazy), Array)
    assert_type(jg.einsum("ij,jk", lazy, lazy), Array)
    assert_type(jg.multi_dot([lazy, lazy]), Array)
    assert_type(jg.matvec(a, lazy), Array)
    assert_type(jg.vecmat(lazy, a), Array)
    assert_type(jg.vecdot(a, lazy), Array)
    assert_type(jg.tensordot(lazy, a), Array)
    assert_type(jg.einsum("ij,jk", a, lazy), Any)
    assert_type(jg.multi_dot((a, a), lazy), Any)
"""

# As for an installed package, errors in jitgemm itself are not reported. Skipping its dependencies saves a minute.
CONFIGURATION = """
[mypy]
strict = True
mypy_path = {root}
cache_dir = {cache_directory}
follow_imports = skip
[mypy-jitgemm,jitgemm.api.*,jitgemm.operands.*,jitgemm.spec.*,jitgemm.dispatch.python_entry]
follow_imports = silent
[mypy-numpy.*,dask.array.core,dask.base]
follow_imports = silent
"""


def test_user_script_passes_strict_type_checking(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    (configuration := tmp_path / "mypy.ini").write_text(
        CONFIGURATION.format(root=PACKAGE_DIRECTORY.parent, cache_directory=tmp_path / "cache")
    )
    report, errors, status = api.run(["--config-file", str(configuration), str(script)])
    assert status == 0, report + errors
