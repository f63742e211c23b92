"""Run time of a script that multiplies one batch, compared with the smallest script that Numba can cache."""

import os
import shutil
import subprocess
import sys

import pytest

SCRIPTS = {
    "jitgemm": "import jitgemm\nprint(jitgemm.batch_matmul(x, x).sum())",
    "njit": "import numba\nprint(numba.njit(cache=True)(lambda x: x[0, 0, 0] * x.size * 8)(x))",
}


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize("cache", ["empty", "populated"])
def test_start_up(benchmark, tmp_path, cache, script):
    path, cache_directory = tmp_path / "script.py", tmp_path / "cache"
    path.write_text(f"import numpy\nx = numpy.ones((100, 8, 8))\n{SCRIPTS[script]}")
    environment = os.environ | dict.fromkeys(["JITGEMM_CACHE_DIR", "NUMBA_CACHE_DIR"], str(cache_directory))

    def run_script():
        return float(subprocess.check_output([sys.executable, path], env=environment))

    assert run_script() == 100 * 8**3
    benchmark.group = f"start-up, {cache} cache"
    benchmark.pedantic(
        run_script, setup=(lambda: shutil.rmtree(cache_directory)) if cache == "empty" else None, rounds=5
    )
