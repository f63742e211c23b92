"""The ops that consist of several kernels never compile after `plan`. `test_ops.py` has the plain products."""

import numpy as np
import pytest
from onnx import helper

from jitgemm.jit import compiler
from jitgemm.onnx import make_op
from jitgemm.onnx.schemas import MICROSOFT_DOMAIN
from tests.onnx.graphs import make_node
from tests.support.operands import make_random_array, make_strided_copy
from tests.support.reference import assert_bitwise_equal

RNG = np.random.default_rng(0)
NBITS = {"K": 32, "N": 24, "block_size": 16}


def make_floats(*shape):
    return make_random_array(RNG, shape)


def make_bytes(*shape):
    return make_random_array(RNG, shape, np.uint8)


def make_microsoft_node(op_type, inputs, **attributes):
    return helper.make_node(op_type, list(inputs), ["y"], domain=MICROSOFT_DOMAIN, **attributes)


def make_attention_inputs(m):
    return [make_floats(2, 4, m, 8), make_floats(2, 2, m + 1, 8), make_floats(2, 2, m + 1, 8), make_floats(m, m + 1)]


# The node, the inputs that depend on a size, and the weights that follow the first of them.
CASES = {
    "Attention": (make_node("Attention", "qkvm", is_causal=1), make_attention_inputs, []),
    "Attention-softcap": (make_node("Attention", "qkvm", softcap=2.0), make_attention_inputs, []),
    "Einsum": (
        make_node("Einsum", "abc", equation="bij,bjk,kl->bli"),
        lambda m: [make_floats(3, m, 5), make_floats(3, 5, m), make_floats(m, 7)],
        [],
    ),
    "GroupedMatMul": (
        make_node("GroupedMatMul", "awi"),
        lambda m: [make_floats(m, 32), RNG.integers(0, 3, (m, 2))],
        [make_floats(3, 32, 24)],
    ),
    "Microsoft-Attention": (
        make_microsoft_node("Attention", "awb", num_heads=2),
        lambda m: [make_floats(2, m, 32)],
        [make_floats(32, 24), make_floats(24)],
    ),
    "MatMulNBits": (
        make_microsoft_node("MatMulNBits", "aws", **NBITS),
        lambda m: [make_floats(m, 32)],
        [make_bytes(24, 2, 8), make_floats(24, 2)],
    ),
    "MatMulBnb4": (
        make_microsoft_node("MatMulBnb4", "aws", quant_type=1, **NBITS),
        lambda m: [make_floats(m, 32)],
        [make_bytes(384), make_floats(48)],
    ),
    "DynamicQuantizeMatMul": (
        make_microsoft_node("DynamicQuantizeMatMul", "aws"),
        lambda m: [make_floats(m, 32)],
        [make_bytes(32, 24), make_floats(24)],
    ),
}


@pytest.mark.parametrize("planned_size", [0, 3])
@pytest.mark.parametrize("has_constants", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_a_planned_op_never_compiles(name, has_constants, planned_size, monkeypatch):
    node, make_inputs, weights = CASES[name]
    op = make_op(node, 29, dict(zip(node.input[1:], weights, strict=False)) if has_constants else None)
    weights = [None] * len(weights) if has_constants else weights

    def insert_weights(inputs):
        return inputs[0], *weights, *inputs[1:]

    op.plan(*insert_weights(make_inputs(planned_size)))

    class Frozen(dict):
        def __setitem__(self, key, value):
            pytest.fail(f"loaded {key}")

    monkeypatch.setattr(compiler, "_addresses", Frozen(compiler._addresses))
    # A plain call would now specialize every shape.
    monkeypatch.setattr("jitgemm.dispatch.specialization.specializer.SPECIALIZATION.initial_threshold_nanoseconds", 0)
    monkeypatch.setattr("jitgemm.dispatch.specialization.specializer.COMPILE_SECONDS", 0)
    for size in (3, 1, 0, 13, 700):
        inputs = make_inputs(size)
        result = op(*insert_weights(inputs))
        strided = [make_strided_copy(x, list(reversed(range(x.ndim))), [-2] * x.ndim) for x in inputs]
        assert_bitwise_equal(op(*insert_weights(inputs), out=np.empty_like(result)), result)
        out = op(*insert_weights(strided), out=np.empty_like(result, order="F"))
        np.testing.assert_allclose(out, result, atol=1e-4 * np.abs(result).max(initial=0))
