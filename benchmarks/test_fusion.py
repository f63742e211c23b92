"""Fused calls compared with the same steps run separately, and the cost and benefit of prepacking."""

import numpy as np
import pytest

import jitgemm
from jitgemm.bench.operands import Operand
from jitgemm.bench.operations import Layer, QLinearMatMul
from jitgemm.bench.workloads import FAMILIES, make_matmul

LAYERS = [*FAMILIES["layer"], Layer(Operand((2000, 12, 12)), Operand((2000, 12, 12)), residual=True)]


@pytest.mark.parametrize("steps", ["fused", "separate"])
@pytest.mark.parametrize("layer", LAYERS, ids=range(len(LAYERS)))
def test_layer(measure_call, layer, steps):
    a, b, c, activation = arguments = layer.make_arguments()
    ndtr = pytest.importorskip("scipy.special").ndtr

    def run_separate():
        y = jitgemm.batch_matmul(a, b)
        y += c
        return np.maximum(y, 0, out=y) if activation == "relu" else np.multiply(y, ndtr(y), out=y)

    call = run_separate if steps == "separate" else lambda: jitgemm.gemm(a, b, c, activation=activation)
    assert layer.compute_expected(*arguments).matches(call())
    measure_call(call, f"fusion: {layer}", specialize=True)


@pytest.mark.parametrize("steps", ["fused", "separate"])
def test_requantization(measure_call, steps):
    workload = QLinearMatMul(Operand((128, 384), "uint8"), Operand((384, 384), "int8"), per_channel=True)
    a, b, a_zero_point, b_zero_point, y_zero_point, a_scale, b_scale, y_scale = arguments = workload.make_arguments()
    weights, scale = jitgemm.pack(b), a_scale * b_scale / y_scale

    def run_separate():
        y = np.multiply(jitgemm.matmul_integer(a, weights, a_zero_point, b_zero_point), scale, dtype=np.float32)
        return (np.rint(y, out=y) + y_zero_point).clip(0, 255).astype(np.uint8)

    def run_fused():
        return jitgemm.qlinear_matmul(a, a_scale, a_zero_point, weights, b_scale, b_zero_point, y_scale, y_zero_point)

    call = run_separate if steps == "separate" else run_fused
    assert workload.compute_expected(*arguments).matches(call())
    measure_call(call, f"fusion: {workload}", specialize=True)


@pytest.mark.parametrize("prepare", [jitgemm.pack, np.copy], ids=["pack", "copy"])
@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_pack(measure_call, dtype, layout, prepare):
    b = Operand((768, 3072), dtype, layout).make_array(np.random.default_rng(0))
    assert np.array_equal(jitgemm.pack(b).unpack(), b)
    measure_call(lambda: prepare(b), f"pack: 768x3072 {dtype}")


@pytest.mark.parametrize("call_path", ["direct", "packed", "plan", "plan-packed", "plan-packed-out"])
@pytest.mark.parametrize(("m", "size"), [(4, 4), (1, 64), (8, 768), (256, 768)])
def test_prepared_calls(measure_call, m, size, call_path):
    workload = make_matmul((m, size), (size, size), b_layout="transposed")
    a, b = workload.make_arguments()
    weights = jitgemm.pack(b) if "packed" in call_path else b
    out = np.empty_like(a) if "out" in call_path else None
    multiply = jitgemm.plan(a, weights) if "plan" in call_path else jitgemm.batch_matmul
    assert workload.compute_expected(a, b).matches(multiply(a, weights, out=out))
    measure_call(lambda: multiply(a, weights, out=out), f"prepared: {workload}", specialize=True)
