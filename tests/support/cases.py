"""One GEMM case per dispatch path, and variations of its dimensions at every boundary size."""

from functools import cache
from typing import NamedTuple

import numpy as np

import jitgemm
from jitgemm.kernels.reference import reference_matmul
from tests.support.dispatcher import get_boundary_sizes
from tests.support.guarded_buffer import GuardedBuffer
from tests.support.operands import LAYOUTS, make_exact_array, make_poisoned_array, make_random_array
from tests.support.reference import assert_bitwise_equal

_MAX_MULTIPLY_ADDS, _MAX_ELEMENTS = 20_000_000, 500_000


class GemmCase(NamedTuple):
    batch_size: int
    m: int
    k: int
    n: int
    a_layout: str = "contiguous"
    b_layout: str = "contiguous"
    out_layout: str = "contiguous"
    is_packed: bool = False

    def make_operands(self, rng, dtype, b_dtype=None, make_values=make_random_array):
        a = make_values(rng, (self.batch_size, self.m, self.k), dtype)
        b = make_values(rng, (self.batch_size, self.k, self.n), b_dtype or dtype)
        return LAYOUTS[self.a_layout](a), jitgemm.pack(b) if self.is_packed else LAYOUTS[self.b_layout](b)

    def make_poisoned_output(self, dtype):
        return LAYOUTS[self.out_layout](make_poisoned_array((self.batch_size, self.m, self.n), dtype))

    @property
    def max_element_count(self):
        return self.batch_size * max(self.m * self.k, self.k * self.n, self.m * self.n)

    @property
    def multiply_add_count(self):
        return self.batch_size * self.m * self.k * self.n


def make_gemm_cases(dtype, *, is_quantized=False):
    """Return the cases by name. No dimension is a multiple of the vector length."""
    lane_count, k_per_vector, k_block_size, l2_element_count, *_ = get_boundary_sizes(dtype, is_quantized=is_quantized)
    size = 2 * lane_count + 3  # two vectors and a tail
    large_k, large_n = 8 * k_per_vector + 3, 1024 // np.dtype(dtype).itemsize + 3
    return {
        "rows": GemmCase(2, 7, 19, size),
        "transposed": GemmCase(2, 19, 13, size, "transposed", "transposed", "transposed"),
        "reversed": GemmCase(2, 7, 19, size, "reversed", "reversed", "reversed"),
        "skinny": GemmCase(2, 3, large_k, 7, b_layout="transposed"),
        "matrix-vector": GemmCase(2, 11, large_k, 1),
        "columns-vector": GemmCase(2, size, 19, 1, a_layout="transposed"),
        "batch-last": GemmCase(size, 3, 5, 4, "batch-last", "batch-last", "batch-last"),
        "larger-batch-last": GemmCase(size, 10, 5, 9, "batch-last", "batch-last"),
        "tiny": GemmCase(size, 7, 5, 2),
        "tiny-transposed": GemmCase(size, 5, 3, 3, b_layout="transposed"),
        "tiny-to-transposed": GemmCase(size, 5, 3, 3, b_layout="transposed", out_layout="reversed"),
        "tiny-result": GemmCase(2, 2, 131, 3),
        "k-below-vector": GemmCase(2, 1, k_per_vector - 1, size, b_layout="transposed"),
        "short-rows": GemmCase(1, 21, 5, 3),
        "small-k": GemmCase(1, 101, 3, 8 * lane_count + 3),
        "packed": GemmCase(2, 7, 19, size, is_packed=True),
        "few-rows": GemmCase(1, 3, l2_element_count // 2 // large_n + 5, large_n),
        "blocks": GemmCase(1, 53, k_block_size + 5, 4 * lane_count + 3),
        "packed-blocks": GemmCase(1, 53, k_block_size + 5, 4 * lane_count + 3, is_packed=True),
        "large-k": GemmCase(1, 5, 40_003, lane_count + 1),
    }


def generate_boundary_cases(dtype, *, is_quantized=False, sampling_interval=1):
    """Yield each base case, then every `sampling_interval`-th variation with one dimension set to a boundary size."""
    boundaries, case_count = get_boundary_sizes(dtype, is_quantized=is_quantized), 0
    for base in make_gemm_cases(dtype, is_quantized=is_quantized).values():
        yield base
        is_large = base.max_element_count > 10_000
        for dimension in ("m", "k", "n") if is_large else ("batch_size", "m", "k", "n"):
            for size in boundaries.block_sizes + boundaries.tile_sizes[: 18 if is_large else None]:
                case, case_count = base._replace(**{dimension: size}), case_count + 1
                if (
                    case_count % sampling_interval == 0
                    and case.multiply_add_count <= _MAX_MULTIPLY_ADDS
                    and case.max_element_count <= _MAX_ELEMENTS
                ):
                    yield case


@cache
def _get_guarded_buffer(index):
    return GuardedBuffer()


def copy_next_to_guard_pages(*arrays):
    """Yield copies of `arrays` that start directly after a guard page, then copies that end directly before one."""
    for at_end in (False, True):
        yield [
            _get_guarded_buffer(index).store(x, at_end=at_end) if isinstance(x, np.ndarray) else x
            for index, x in enumerate(arrays)
        ]


def assert_matches_reference_kernel(result, a, b):
    """For operands from `make_exact_array`, whose matmul is exact in every summation order."""
    expected = reference_matmul(a, b)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    assert np.array_equal(result, expected), f"mismatch at {np.argwhere(result != expected)[:3].tolist()}"


def check_matmul(rng, case, dtype):
    a, b = case.make_operands(rng, dtype, make_values=make_exact_array)
    first, second = (
        jitgemm.batch_matmul(*operands).copy()
        for operands in copy_next_to_guard_pages(a, b, case.make_poisoned_output(dtype))
    )
    assert_matches_reference_kernel(first, a, b.unpack() if case.is_packed else b)
    assert_bitwise_equal(second, first)


def check_quantized_matmul(rng, case, a_dtype, b_dtype):
    a, b = case.make_operands(rng, a_dtype, b_dtype)
    zero_points = make_random_array(rng, (case.m, 1), a_dtype), make_random_array(rng, (1, case.n), b_dtype)
    unpacked = a, b.unpack() if case.is_packed else b
    expected = reference_matmul(
        *(x.astype(np.int32) - zero_point for x, zero_point in zip(unpacked, zero_points, strict=True))
    )
    for *operands, out in copy_next_to_guard_pages(a, b, case.make_poisoned_output(np.int32)):
        assert_bitwise_equal(jitgemm.matmul_integer(*operands, *zero_points, out=out), expected)
