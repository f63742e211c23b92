"""Resident memory, which includes what compiled code allocates. Each test measures it in a new process."""

import sys

import pytest

from tests.support.process import run_in_subprocess

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
MIB = 2**20


def test_temporary_for_overlapping_out_has_the_size_of_the_result():
    def multiply_in_place():
        import mmap

        import numpy as np

        import jitgemm
        from tests.support.memory import measure_peak_resident_growth

        def multiply_all(view):
            rotation = np.roll(np.eye(4, dtype=np.float32), 1, axis=1)
            view[:] = range(4)
            jitgemm.batch_matmul(view, rotation, out=view)
            jitgemm.gemm(view, rotation, view[::-1], out=view)
            jitgemm.multi_dot([view, rotation, rotation], out=view)
            assert (view == [1, 3, 5, 3]).all()

        memory = mmap.mmap(-1, 2**30)
        table = np.ndarray((1024, 2**18), np.float32, memory)
        table[:, :4] = 0
        multiply_all(np.zeros((1024, 64), np.float32)[:, :4])
        return measure_peak_resident_growth(lambda: multiply_all(table[:, :4]))

    assert run_in_subprocess(multiply_in_place, JITGEMM_SPECIALIZE=0) < 2 * MIB


def test_memory_is_flat_over_distinct_shapes_and_dropped_plans():
    def measure_growth_bytes():
        import gc
        import itertools

        import numpy as np

        import jitgemm
        from jitgemm.dispatch.specialization import specializer
        from tests.support.memory import read_resident_bytes

        specializer.MAX_KERNELS = 0  # as after the limit on specialized kernels has been reached
        x, shapes = np.ones((2, 40, 40), np.float32), list(itertools.product(range(1, 41), repeat=3))
        np.random.default_rng(0).shuffle(shapes)
        resident_bytes = []
        for part in (shapes[:24_000], shapes[24_000:]):
            for index, (m, k, n) in enumerate(part):
                multiply = jitgemm.batch_matmul if index % 50 else jitgemm.plan((2, m, k), (2, k, n))
                multiply(x[:, :m, :k], x[:, :k, :n])
            gc.collect()
            resident_bytes.append(read_resident_bytes())
        return resident_bytes[1] - resident_bytes[0]

    assert run_in_subprocess(measure_growth_bytes, JITGEMM_SPECIALIZE=0) < 2 * MIB


def test_scratch_is_bounded_for_shared_keys_and_for_einsum_without_a_path():
    def measure_growth_bytes():
        import numpy as np

        import jitgemm
        from tests.support.memory import measure_peak_resident_growth

        queries, out = np.ones((2, 50_000, 1, 8), np.float32)
        keys, matrices = np.ones((512, 8), np.float32), np.ones((4, 80, 80))

        def compute(size):
            jitgemm.attention(queries[: size**3], keys, keys, out=out[: size**3])
            for optimize in (False, ["einsum_path", (0, 1, 2, 3)]):
                assert jitgemm.einsum("ij,kl,jk,li->", *matrices[:, :size, :size], optimize=optimize) == size**4

        compute(30)
        return measure_peak_resident_growth(lambda: compute(80))

    assert run_in_subprocess(measure_growth_bytes, JITGEMM_SPECIALIZE=0) < 4 * MIB
