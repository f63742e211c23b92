"""A `Plan` is pickled and copied by its arguments."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest

from jitgemm import pack, pack_quantized, plan
from tests.support.dispatcher import assert_no_compilation, use_cpu_target
from tests.support.operands import LAYOUTS, make_byte_swapped_copy, make_random_array
from tests.support.reference import assert_bitwise_equal, assert_matmul_close

FORMAT_1_PATH = Path(__file__).parents[1] / "fixtures" / "plan-format-1.pickle"

# Each maps three square float32 matrices to the operands and the options of a plan.
CASES = {
    "options": lambda a, b, c: ((a, b, c[0]), {"alpha": 0.5, "beta": 2, "transpose_b": True, "activation": "relu"}),
    "scalar-c": lambda a, b, c: ((a, b, 0.5), {}),
    "strided": lambda a, b, c: ((LAYOUTS["reversed"](a), LAYOUTS["records"](b)), {}),
    "swapped": lambda a, b, c: ((make_byte_swapped_copy(a), b), {}),
    "vector": lambda a, b, c: ((a, b[0]), {}),
    "empty": lambda a, b, c: ((a[:0], b), {}),
    "gram": lambda a, b, c: ((a, a.T), {}),
    "conjugated": lambda a, b, c: ((a * 1j, b * 1j), {"conjugate_a": True}),
    "packed": lambda a, b, c: ((a, pack(b)), {}),
    "quantized": lambda a, b, c: ((a, pack(b, bits=4)), {}),
    "zero-points": lambda a, b, c: ((a, pack_quantized(np.uint8(b > 0), c[:5], c[:5], bits=4, block_size=16)), {}),
}


@pytest.mark.parametrize("case_name", CASES)
def test_copies_give_the_same_bits_without_compiling(rng, case_name):
    operands, options = CASES[case_name](*make_random_array(rng, (3, 70, 70)))
    original = plan(*operands, **options)
    stored = pickle.dumps(original)
    assert len(stored) < 1000  # no operand's values
    for restored in (pickle.loads(stored), copy.deepcopy(original)):
        assert (restored.product, restored.kernel) == (original.product, original.kernel)
        with assert_no_compilation():
            assert_bitwise_equal(restored(*operands), original(*operands))


def test_format_1_pickle_loads(rng):
    plans = pickle.loads(FORMAT_1_PATH.read_bytes())
    a, b, c = (make_random_array(rng, shape) for shape in ((2, 3, 32), (32, 5), (5,)))
    assert_matmul_close(plans["array"](a, b.T, c), a, b, c, alpha=0.5, beta=2, activation="relu")
    for name, packed in (("packed", pack(b)), ("quantized", pack(b, bits=4))):
        assert_matmul_close(plans[name](a[0], packed), a[0], packed.unpack())


def test_quantized_plan_and_weights_load_on_another_target(rng):
    """One scale per column, for which each target has its own block length."""
    a, packed = make_random_array(rng, (1, 300)), pack(make_random_array(rng, (300, 5)), bits=8, block_size=300)
    stored = pickle.dumps((plan(a, packed), packed))
    with use_cpu_target("baseline"):
        restored_plan, restored_packed = pickle.loads(stored)
        assert_matmul_close(restored_plan(a, restored_packed), a, packed.unpack())


def test_unknown_format_is_rejected():
    restore, (_, *fields) = plan((2, 2), (2, 2)).__reduce__()
    with pytest.raises(ValueError, match="format 99"):
        restore(99, *fields)
