"""Every CPU target, on any host: instructions that the host lacks are emitted as generic arithmetic."""

import pickle

import numpy as np
import pytest

import jitgemm
from jitgemm.codegen.arithmetic import SMALL_B_LIMIT
from jitgemm.targets import CPU_TARGETS, get_active_target
from tests.support.cases import check_matmul, check_quantized_matmul, generate_boundary_cases
from tests.support.dispatcher import use_cpu_target
from tests.support.operands import make_random_array
from tests.support.reference import assert_bitwise_equal, assert_matmul_close

# The properties of a CPU target that affect code generation, by dtype.
TRAITS = {
    "float32": lambda cpu: (cpu.vector_bytes, cpu.register_count, cpu.has_fma, cpu.supports_mask(4)),
    "float16": lambda cpu: (cpu.has_float16_conversion, cpu.supports_mask(2)),
    "bfloat16": lambda cpu: cpu.bfloat16_dot,
    "int16": lambda cpu: cpu.pair_dot,
    "int8": lambda cpu: cpu.quad_dot,
    "quantized": lambda cpu: (cpu.quad_dot or cpu.pair_dot, cpu.vector_bytes),
}


def get_distinct_targets(dtype_name):
    """Return one target name per distinct set of traits, except the host's, which every other test covers."""
    names_by_traits = {TRAITS[dtype_name](cpu): name for name, cpu in CPU_TARGETS.items() if not cpu.is_reference}
    return [name for traits, name in names_by_traits.items() if traits != TRAITS[dtype_name](get_active_target())]


@pytest.mark.parametrize(
    ("dtype", "target_name"),
    [
        (dtype_name, target_name)
        for dtype_name in TRAITS
        if dtype_name != "quantized"
        for target_name in get_distinct_targets(dtype_name)
    ],
)
def test_boundary_sizes(rng, dtype, target_name):
    with use_cpu_target(target_name):
        for case in generate_boundary_cases(dtype, sampling_interval=16):
            check_matmul(rng, case, dtype)


@pytest.mark.parametrize("target_name", get_distinct_targets("quantized"))
def test_quantized_boundary_sizes(rng, target_name):
    # A 4-way dot-product instruction has fixed signedness, so one of the operands may need an offset of 128.
    dtype_pairs = [("uint8", "int8"), ("int8", "int8"), ("uint8", "uint8")][
        : 3 if CPU_TARGETS[target_name].quad_dot else 1
    ]
    with use_cpu_target(target_name):
        for a_dtype, b_dtype in dtype_pairs:
            for case in generate_boundary_cases(b_dtype, is_quantized=True, sampling_interval=64):
                check_quantized_matmul(rng, case, a_dtype, b_dtype)


@pytest.mark.parametrize("target_name", ["avx2", "avx512"])
@pytest.mark.parametrize("extreme", [-SMALL_B_LIMIT - 1, -SMALL_B_LIMIT, SMALL_B_LIMIT, SMALL_B_LIMIT + 1])
def test_weights_near_byte_pair_limit_do_not_saturate(target_name, extreme):
    a, b = np.full((7, 70), 255, np.uint8), np.full((70, 35), extreme, np.int8)
    with use_cpu_target(target_name):
        assert_bitwise_equal(jitgemm.matmul_integer(a, jitgemm.pack(b)), np.full((7, 35), 255 * 70 * extreme, np.int32))


@pytest.mark.parametrize("target_name", CPU_TARGETS)
def test_gemm_with_weights_packed_on_another_target(rng, target_name):
    a, b, c = (make_random_array(rng, shape) for shape in ((9, 40), (40, 70), (70,)))
    stored = pickle.dumps(jitgemm.pack(b))
    with use_cpu_target(target_name):
        packed = pickle.loads(stored)
        assert_bitwise_equal(packed.unpack(), b)
        assert_matmul_close(jitgemm.gemm(a, packed, c, activation="gelu"), a, b, c, activation="gelu")


def test_unknown_target_is_rejected():
    with use_cpu_target("z80"), pytest.raises(ValueError, match=r"JITGEMM_CPU is 'z80'.*baseline"):
        jitgemm.batch_matmul(np.eye(2), np.eye(2))
