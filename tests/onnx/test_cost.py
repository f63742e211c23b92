import argparse
import json

import numpy as np
import onnx
import pytest

from jitgemm.cli import cost as command
from jitgemm.onnx import cost
from jitgemm.onnx.costs import build_cost_report
from tests.onnx.graphs import format_function, parse_model, save_with_external_data


@pytest.fixture
def layers():
    text = """g (float[batch,8] x, float[batch,4] c) => (float[?,?] y, float[?,?] z) {
        [hidden] h = MatMul(x, v)  r = Relu(h)  y = Gemm<transB = 1>(r, w, c)  z = MatMul(w, u) }"""
    return parse_model(text, v=np.ones((8, 16), "f"), w=np.ones((4, 16), "f"), u=np.ones((16, 1), "f"))


FIXED = ("z", "MatMul", (4, 1), 128, 4 * (64 + 16 + 4))
AT_TWO = [
    ("hidden", "MatMul", (2, 16), 512, 4 * (16 + 128 + 32)),
    ("y", "Gemm", (2, 4), 264, 4 * (32 + 64 + 16)),
    FIXED,
]


@pytest.mark.parametrize("sizes", [{"batch": 2}, {"x": (2, 8)}, {"c": [2, 4], "batch": np.int64(2)}])
def test_a_size_is_bound_by_name_or_by_an_input(layers, sizes):
    before = layers.SerializeToString()
    assert cost(layers, sizes) == AT_TWO
    assert layers.SerializeToString() == before


def test_unknown_is_not_zero(layers):
    assert cost(layers) == [("hidden", "MatMul", None, None, None), ("y", "Gemm", None, None, None), FIXED]
    assert cost(layers, {"batch": 0})[0][2:] == ((0, 16), 0, 512)
    layers.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    assert cost(layers, {"batch": 2})[0].flops is None
    assert cost(layers, {"x": (2, 8), "batch": 2}) == AT_TWO


@pytest.mark.parametrize(
    ("opset", "inputs", "expression", "expected"),
    [
        (1, "double[3,2] a, double[3,4] b, double[2,4] c", "Gemm<transA = 1>(a, b, c)", ((2, 4), 56, 8 * 34)),
        (29, "float16[5,2,3] a, float16[3,4] b", "Gemm(a, b)", ((5, 2, 4), 240, 2 * 82)),
        (13, "float[3] a", "MatMul(a, a)", ((), 6, 28)),
        (10, "uint8[2,3] a, int8[3,4] b, int8[4] z", 'MatMulInteger(a, b, "", z)', ((2, 4), 48, 22 + 32)),
        (10, "uint8[2,2] a, float s, uint8 z", "QLinearMatMul(a, s, z, a, s, z, s, z)", ((2, 2), 16, 12 + 15)),
        (12, "float[1,2,3] a, float[5,4,3] b", 'Einsum<equation = "...ik,...jk">(a, b)', ((5, 2, 4), 240, 4 * 106)),
        (29, "float[2,3] a, float[4,5,3] w, int32[2,6] i", "GroupedMatMul<transB = 1>(a, w, i)", ((2, 6, 5), 360, 552)),
        (23, "float[1,4,2,8] q, float[1,2,3,8] k", 'Attention(q, k, k, "", k, k)', ((1, 4, 2, 8), 1536, 4 * 320)),
        (25, "float[1,2,8] q", "Attention<q_num_heads = 2, kv_num_heads = 2>(q, q, q)", ((1, 2, 8), 128, 4 * 64)),
        (12, "float[2,3] a", 'Einsum<equation = "ij->i">(a)', ((2,), 6, 32)),
        (12, "float[2,2] a", 'Einsum<equation = "ij,jk,kl->il">(a, a, a)', ((2, 2), 48, 64)),
    ],
)
def test_each_op(opset, inputs, expression, expected):
    assert cost(parse_model(f"g ({inputs}) => (float[] y) {{ y = {expression} }}", opset))[0][2:] == expected


def test_sizes_that_the_model_computes_are_followed(tmp_path):
    text = """g (float[n,6] x) => (float[] y) {
        shape = Shape(x)  rows = Gather(shape, zero)  half = Div(rows, two)
        top = Slice(x, zero, half)  thin = Reshape(top, to_three)  y = MatMul(thin, w) }"""
    model = parse_model(text, 11, zero=[0], two=[2], to_three=[-1, 3], w=np.ones((3, 50), "f"))
    path, data = save_with_external_data(model, tmp_path)
    assert cost(model, {"n": 10})[0].shape == cost(path, {"n": 10})[0].shape == (10, 50)
    data.unlink()
    assert cost(path, {"n": 10})[0].shape is None


def test_a_size_that_depends_on_data_is_unknown():
    text = """g (float[2,2] x) => (float[] y, float[] z) {
        noise = RandomUniform<shape = [4]>()  whole = Round(noise)  found = NonZero(whole)  f = Cast<to = 1>(found)
        y = MatMul(f, w)  other = local.Unheard(x)  z = MatMul(other, x) }"""
    assert [row.flops for row in cost(parse_model(text, w=np.ones((4, 1), "f")))] == [None, None]


def test_declared_shapes_bridge_an_unknown_op():
    text = "g (float[n,2] x, float[2] w) => (float[] y) <float[n,2] h> { h = local.Unheard(x)  y = MatMul(h, w) }"
    report = build_cost_report(parse_model(text), {"n": 7})
    assert (report.rows[0].shape, report.unknown_ops) == ((7,), ["local.Unheard"])


def test_weight_files_are_not_needed(layers, tmp_path):
    path, data = save_with_external_data(layers, tmp_path)
    data.unlink()
    assert cost(path, {"batch": 2}) == cost(onnx.load(path, load_external_data=False), {"batch": 2}) == AT_TWO


def test_subgraphs_and_each_call_of_a_function():
    text = """g (float[n,3] x, bool flag) => (float[] y) {
        [first] p = local.Layer(x, w)  [second] q = local.Layer<flip = 1>(p, w, x)
        [choice] r = If(flag) <then_branch = t () => (float[] s) { s = MatMul(q, w) },
                               else_branch = e () => (float[] u) { u = Identity(p) }>
        y = Einsum<equation = "ij,ij">(r, p) }"""
    layer = format_function("Layer <flip: int = 0> (a, b, c) => (y) { y = Gemm<transB: int = @flip>(a, b, c) }")
    rows = cost(parse_model(text + layer, w=np.ones((3, 5), "f")), {"n": 2})
    expected = [("first/y", (2, 5), 60), ("second/y", (2, 3), 66), ("choice/then_branch/s", (2, 5), 60), ("y", (), 20)]
    assert [(row.name, row.shape, row.flops) for row in rows] == expected


@pytest.mark.parametrize(("n", "shape"), [(1, (4,)), (2, (2, 4))])
def test_a_condition_on_shapes_picks_its_branch(n, shape):
    text = """g (float[n,3] x) => (float[] y) {
        rows = Shape<end = 1>(x)  single = Equal(rows, one)
        r = If(single) <then_branch = t () => (float[] s) { s = Squeeze(x) },
                        else_branch = e () => (float[] u) { u = Identity(x) }>
        y = MatMul(r, w) }"""
    assert cost(parse_model(text, one=[1], w=np.ones((3, 4), "f")), {"n": n})[0].shape == shape


def test_a_scan_gives_its_body_shapes():
    text = """g (float[2,3] state, float[3,5,n] steps) => (float[] last, float[] all) {
        last, all = Scan(state, steps) <num_scan_inputs = 1, scan_input_axes = [-1],
            body = b (s, step) => (next, y) { next = Identity(s)  y = MatMul(s, step) }> }"""
    assert cost(parse_model(text)) == [("last/body/y", "MatMul", (2, 5), 60, 4 * 31)]


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        ({"bach": 2}, r"'bach' is neither one of the inputs \['c', 'x'\] nor.*\['batch'\]"),
        ({"batch": (2, 8)}, "with one number"),
        ({"batch": -1}, "an integer"),
        ({"batch": 1.5}, "an integer"),
        ({"batch": 2**63}, "an integer"),
        ({"x": (2, 9)}, r"input 'x' has shape \(batch, 8\), which is incompatible with \(2, 9\)"),
        ({"x": 2}, "is incompatible"),
        ({"x": (2, 8), "c": (3, 4)}, "'batch' is given as both 2 and 3"),
    ],
)
def test_bad_sizes(layers, sizes, cause):
    with pytest.raises(ValueError, match=cause):
        cost(layers, sizes)


def test_bad_models():
    with pytest.raises(ValueError, match=r"MatMul node 'layer': .*K is 3 in a and 2 in b"):
        cost(parse_model("g (float[2,3] x) => (float[] y) { [layer] y = MatMul(x, x) }"))
    call = "(y) { y = local.Again(x) }"
    with pytest.raises(ValueError, match=r"Again node .* calls itself"):
        cost(parse_model(f"g (float[2] x) => {call}" + format_function(f"Again (x) => {call}")))
    with pytest.raises(TypeError, match="ModelProto or a path, not GraphProto"):
        cost(onnx.GraphProto())


@pytest.fixture
def run_command(layers, tmp_path, capsys):
    def run(*options):
        onnx.save(layers, tmp_path / "layers.onnx")
        command.add_arguments(parser := argparse.ArgumentParser())
        assert command.run(parser.parse_args([str(tmp_path / "layers.onnx"), *options])) == 0
        return capsys.readouterr().out

    return run


def test_the_table(run_command, layers):
    layers.graph.node[0].name = name = "[/bold]" + "long" * 30
    lines = [line.split() for line in run_command("--size", "batch=20").splitlines()]
    assert [name, "MatMul", "20x16", "5,120", "2,432"] in lines
    assert lines[-1] == ["Total", "of", "3", "7,888", "4,944"]
    unbound = run_command()
    assert ["Total", "of", "3", "unknown", "unknown"] in [line.split() for line in unbound.splitlines()]
    assert "2 of 3 products are unknown. The others total 128 FLOPs." in unbound
    assert "Unbound sizes: batch." in unbound


def test_an_unknown_op_is_named_and_bound_sizes_are_not(run_command, layers):
    layers.graph.node[1].domain, layers.graph.node[1].op_type = "local", "Unheard"
    output = run_command("--size", "batch=2")
    assert "block shape inference: local.Unheard." in output
    assert "--size" not in output
    report = json.loads(run_command("--json"))
    assert (report["unknown_ops"], report["unbound_sizes"]) == (["local.Unheard"], ["batch"])


def test_json(run_command):
    report = json.loads(run_command("--json", "--size", "x=2x8"))
    assert report["products"][1] == {"name": "y", "op_type": "Gemm", "shape": [2, 4], "flops": 264, "nbytes": 448}
    assert report["total"] == {"flops": 904, "nbytes": 1488}
    assert json.loads(run_command("--json"))["total"] == {"flops": None, "nbytes": None}


@pytest.mark.parametrize("option", ["batch", "=2", "batch=", "batch=-1", "x=2x"])
def test_a_bad_size_option(run_command, option):
    with pytest.raises(ValueError, match="--size takes NAME=8"):
        run_command("--size", option)


@pytest.mark.parametrize(
    ("inputs", "node", "cause"),
    [
        ("float[2,3] a, float[3,4] b, int64[2,1] c", "GroupedMatMul(a, b, c)", "input 1 .* rank 3"),
        ("float[2,3] a, float[3,4,5] b, int64[2,1] c", "GroupedMatMul(a, b, c)", "incompatible shapes"),
        ("float[2,3,8] a, float[8] b", "com.microsoft.Attention<num_heads = 2>(a, b)", "input 1 .* a matrix"),
        ("float[1,2,3,8] a, float[2] b", 'Attention(a, a, a, "", b, b)', "input 4 .* rank 4"),
    ],
)
def test_invalid_shapes_name_the_node(inputs, node, cause):
    with pytest.raises(ValueError, match=f"node 'layer': .*{cause}"):
        cost(parse_model(f"g ({inputs}) => (float[] y) {{ [layer] y = {node} }}", 29))
