import re
import unittest
import warnings

import numpy as np
import onnx.backend.test
import pytest

from jitgemm.onnx import Backend
from tests.onnx.graphs import make_node, parse_model
from tests.support.operands import make_exact_array


def test_every_official_case_passes_through_onnx_runner(capsys):
    with warnings.catch_warnings(action="ignore"):  # onnx overflows on purpose while it makes other ops' cases
        cases = onnx.backend.test.BackendTest(Backend).test_cases["OnnxBackendNodeModelTest"]
    case_pattern = re.compile(
        r"test_(matmul|gemm|matmulinteger|qlinearmatmul|einsum|attention|groupedmatmul"
        r"|(basic_)?conv|convtranspose)_(.*_)?cpu"
    )
    suite = unittest.TestSuite(cases(name) for name in vars(cases) if case_pattern.fullmatch(name))
    result = suite.run(unittest.TestResult())
    assert not [f"{case}: {trace}" for case, trace in (*result.errors, *result.failures, *result.skipped)]
    assert result.testsRun >= 175  # all that onnx 1.24 has, not counting the expansions into other ops
    assert "skipped" not in capsys.readouterr().out  # how the runner reports a rejection, which it counts as a pass


@pytest.fixture
def model():
    return parse_model("g (float[2,2] w, float[2,2] a) => (float[2,2] y) { y = MatMul(a, w) }", w=np.eye(2, dtype="f"))


def test_inputs_come_in_order_alone_or_by_name(model, rng):
    a, prepared = make_exact_array(rng, (2, 2)), Backend.prepare(model)
    for inputs in ([a], a, {"a": a}):
        np.testing.assert_array_equal(prepared.run(inputs)["y"], a)
    np.testing.assert_array_equal(prepared.run({"a": a, "w": a}).y, a @ a)
    np.testing.assert_array_equal(Backend.run_model(model, [a])[0], a)
    with pytest.raises(ValueError, match=r"1 inputs are needed, \['a'\], but 2"):
        prepared.run([a, a])


def test_run_node_follows_the_opset(rng):
    node, a, b = make_node("Gemm", ["a", "b", ""]), make_exact_array(rng, (2, 3, 4)), make_exact_array(rng, (4, 5))
    np.testing.assert_array_equal(Backend.run_node(node, [a, b])[0], a @ b)
    with pytest.raises(ValueError, match="Gemm-13 takes a matrix"):
        Backend.run_node(node, [a, b], opset_version=13)


@pytest.mark.parametrize("expression", ["Unheard(a)", "local.Unheard(a)", "Gemm<unheard = 1>(a, a)"])
def test_a_model_with_an_unsupported_node_is_not_compatible(expression):
    assert not Backend.is_compatible(parse_model(f"g (float[2,2] a) => (float[] y) {{ y = {expression} }}"))


@pytest.mark.parametrize(("op_type", "domain"), [("MatMul", "ai.onnx"), ("FusedMatMul", "com.microsoft")])
def test_run_node_takes_other_domains(op_type, domain, rng):
    a = make_exact_array(rng, (2, 2))
    np.testing.assert_array_equal(Backend.run_node(make_node(op_type, domain=domain), [a, a])[0], a @ a)


def test_only_the_cpu_is_supported(model):
    assert Backend.is_compatible(model)
    assert not Backend.is_compatible(model, "CUDA")
    with pytest.raises(ValueError, match="not on 'CUDA:0'"):
        Backend.prepare(model, "CUDA:0")
