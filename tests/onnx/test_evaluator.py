import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx.reference.op_run import OpRun

import jitgemm
from jitgemm.onnx import Evaluator, cost
from tests.onnx.graphs import format_function, parse_model, save_with_external_data
from tests.support.operands import make_exact_array

# By row, as the schema has it. onnx.reference subtracts by column, so this shows whose op has run.
BY_ROW = {"a": np.uint8([[1, 2], [3, 4]]), "z": np.uint8([1, 3])}
INTEGER_PRODUCT = "MatMulInteger(a, w, z)"
IN_BRANCH = f"""If(yes) <then_branch = t () => (int32[2,2] p) {{ p = {INTEGER_PRODUCT} }},
                         else_branch = e () => (int32[2,2] q) {{ q = MatMulInteger(a, a) }}>"""
IN_LOOP = f"""Loop(twice, yes, start) <body = b (int64 i, bool on, int32[2,2] x) => (bool go, int32[2,2] p) {{
    go = Identity(on)  p = {INTEGER_PRODUCT} }}>"""
FUNCTIONS = [
    f"Inner (a, w, z) => (y) {{ y = {INTEGER_PRODUCT} }}",
    "Outer (left, right, zero) => (y) { y = local.Inner(left, right, zero) }",
    f"Branching (a, w, z, yes) => (y) {{ y = {IN_BRANCH} }}",
]


def make_nested_model(expression):
    graph = f"g (uint8[2,2] a, uint8[2] z) => (int32[2,2] y) {{ y = {expression} }}"
    text = graph + "".join(map(format_function, FUNCTIONS))
    return parse_model(text, w=np.eye(2, dtype=np.uint8), yes=True, twice=2, start=np.zeros((2, 2), np.int32))


@pytest.fixture
def packed_shapes(monkeypatch):
    shapes = []
    target = "jitgemm.onnx.ops.base.pack"
    monkeypatch.setattr(target, lambda b, **options: shapes.append(b.shape) or jitgemm.pack(b, **options))
    return shapes


@pytest.fixture
def linear(rng):
    return parse_model("g (float[n,3] a) => (float[n,4] y) { y = MatMul(a, w) }", w=make_exact_array(rng, (3, 4)))


in_every_scope = pytest.mark.parametrize(
    "expression",
    [INTEGER_PRODUCT, IN_BRANCH, IN_LOOP, "local.Outer(a, w, z)", "local.Branching(a, w, z, yes)"],
    ids=["graph", "if", "loop", "function", "if in function"],
)


@in_every_scope
def test_initializers_are_packed_once_and_a_feed_overrides_them(expression, packed_shapes):
    evaluator = Evaluator(make_nested_model(expression))
    for _ in range(2):
        assert evaluator.run(None, BY_ROW)[0].tolist() == [[0, 1], [0, 1]]
        assert evaluator.run(["y"], {**BY_ROW, "w": np.uint8([[0, 0], [5, 7]])})[0].tolist() == [[5, 7], [5, 7]]
    assert packed_shapes == [(2, 2)]


@in_every_scope
def test_errors_name_the_node_from_any_depth(expression):
    evaluator = Evaluator(make_nested_model(expression))
    with pytest.raises(TypeError, match=r"MatMulInteger node with output '[yp]': input 0 \('a'\) has type float32"):
        evaluator.run(None, {**BY_ROW, "a": np.ones((2, 2), np.float32)})
    with pytest.raises(ValueError, match=r"MatMulInteger node with output '[yp]': .*K is 3"):
        evaluator.run(None, {**BY_ROW, "a": np.ones((2, 3), np.uint8)})


def test_a_constant_node_is_packed_too(packed_shapes):
    text = "g (float[2] a) => (float[1] y) { w = Constant<value = float[2,1] {3, 4}>()  y = MatMul(a, w) }"
    evaluator = Evaluator(parse_model(text))
    assert [evaluator.run(None, {"a": np.float32([1, x])})[0].item() for x in (1, 2)] == [7, 11]
    assert packed_shapes == [(2, 1)]


def test_nodes_share_one_packed_copy_of_an_initializer(rng, packed_shapes):
    text = """g (float[3,3] a) => (float[] p, float[] q, float[] r, float[] s, float[] t, float[] u) {
        p = MatMul(a, w)  q = Gemm(a, w, a)  alias = Identity(w)  r = MatMul(a, alias)  s = local.Layer(a, w)
        w1 = Transpose(w)  t = MatMul(a, w1)  w2 = Transpose(w)  u = MatMul(a, w2) }"""
    a, w = make_exact_array(rng, (2, 3, 3))
    evaluator = Evaluator(parse_model(text + format_function("Layer (a, b) => (y) { y = MatMul(a, b) }"), w=w))
    np.testing.assert_array_equal(evaluator.run(None, {"a": a}), [a @ w, a @ w + a, a @ w, a @ w, a @ w.T, a @ w.T])
    evaluator.run(["p", "u"], {"a": a})
    assert len(packed_shapes) == 2  # w and its transpose


@in_every_scope
def test_the_default_domain_may_be_spelled_out(expression):
    model = make_nested_model(expression)
    for owner in (model, *model.functions):
        owner.opset_import[0].domain = "ai.onnx"
    for node in (*model.graph.node, *(x for function in model.functions for x in function.node)):
        node.domain = node.domain or "ai.onnx"
    assert Evaluator(model).run(None, BY_ROW)[0].tolist() == [[0, 1], [0, 1]]
    assert cost(model) == cost(make_nested_model(expression))


def test_a_missing_feed_or_output_is_named(linear):
    with pytest.raises(RuntimeError, match="Unable to find input 'a'"):
        Evaluator(linear).run(None, {})
    with pytest.raises(RuntimeError, match="Unable to find output name 'z'"):
        Evaluator(linear).run(["z"], {"a": np.ones((1, 3), np.float32)})


def test_each_call_of_a_function_has_its_own_attributes_weights_and_inputs(rng, packed_shapes):
    text = """g (float[3,3] a) => (float[3,3] x, float[3,3] y, float[3,3] z) {
        x = local.Layer<scale = 2.0, flip = 1>(a, v, a)  y = local.Layer<scale = 3.0>(a, w)  z = local.Layer(a, w) }"""
    layer = """Layer <scale: float = 5.0, flip: int = 0> (a, b, c) => (y) {
        y = Gemm<alpha: float = @scale, transB: int = @flip>(a, b, c) }"""
    a, v, w = make_exact_array(rng, (3, 3, 3))
    evaluator = Evaluator(parse_model(text + format_function(layer), v=v, w=w))
    for _ in range(2):
        np.testing.assert_array_equal(evaluator.run(None, {"a": a}), [2 * a @ v.T + a, 3 * a @ w, 5 * a @ w])
    assert len(packed_shapes) == 2


def test_a_function_has_its_own_opset():
    text = "g (float[2,2] a) => (float[2,2] y) { y = local.Old(a, a) }"
    with pytest.raises(ValueError, match=r"Gemm node with output 'y': .*input size 2"):
        Evaluator(parse_model(text + format_function("Old (a, b) => (y) { y = Gemm(a, b) }", opset=9)))


@pytest.mark.parametrize(("opset", "scale", "zero"), [(10, 0.5, 1), (13, [0.5, 2], [1, 3]), (18, [0.5, 2], [1, 3])])
def test_dequantize_runs_below_opset_19(opset, scale, zero):
    text = "g (uint8[2,2] a) => (float[2,2] y) { y = DequantizeLinear(a, scale, zero) }"
    (y,) = Evaluator(parse_model(text, opset, scale=np.float32(scale), zero=np.uint8(zero))).run(
        None, {"a": BY_ROW["a"]}
    )
    np.testing.assert_array_equal(y, np.float32((BY_ROW["a"] - np.array(zero)) * scale), strict=True)


def test_the_reference_evaluators_options_are_kept(linear):
    class MatMul(OpRun):
        def _run(self, a, b):
            return (a,)

    a = np.ones((1, 3), np.float32)
    assert Evaluator(linear, new_ops=[MatMul]).run(None, {"a": a})[0] is a
    assert Evaluator(linear.SerializeToString()).run(None, {"a": a}, intermediate=True).keys() >= {"a", "w", "y"}
    assert Evaluator(linear.graph.node[0]).run(None, {"a": a, "w": a.T})[0].item() == 3


def test_an_unknown_op_is_named():
    with pytest.raises(NotImplementedError, match="Unheard node with output 'y'"):
        Evaluator(parse_model("g (float[2] a) => (float[2] y) { y = Unheard(a) }"))


def test_external_data_loads_or_is_named(linear, tmp_path):
    path, data = save_with_external_data(linear, tmp_path)
    feeds = {"a": np.eye(3, dtype=np.float32)}
    for model in (path, str(path)):
        np.testing.assert_array_equal(Evaluator(model).run(None, feeds), Evaluator(linear).run(None, feeds))
    with pytest.raises(ValueError, match=r"'w' is stored in weights\.bin, which was not loaded"):
        Evaluator(onnx.load(path, load_external_data=False))
    data.write_bytes(data.read_bytes()[:10])
    with pytest.raises(ValueError, match=r"external data of .*model\.onnx"):
        Evaluator(path)
    data.unlink()
    with pytest.raises(ValueError, match=r"external data of .*model\.onnx.*weights\.bin"):
        Evaluator(path)


@pytest.mark.parametrize("read", [Evaluator, cost])
def test_a_corrupt_or_missing_file_is_named(read, linear, tmp_path):
    path, whole = tmp_path / "corrupt.onnx", linear.SerializeToString()
    with pytest.raises(FileNotFoundError, match=r"corrupt\.onnx"):
        read(path)
    for content in (b"", b"not a model", whole[: len(whole) // 2]):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"cannot read .*corrupt\.onnx as an ONNX model"):
            read(path)


@pytest.mark.parametrize(("field", "value"), [("raw_data", b"1234"), ("data_type", 0), ("data_type", 99)])
def test_a_corrupt_initializer_names_the_file(field, value, linear, tmp_path):
    setattr(linear.graph.initializer[0], field, value)
    onnx.save(linear, tmp_path / "corrupt.onnx")
    with pytest.raises(ValueError, match=r"corrupt\.onnx"):
        Evaluator(tmp_path / "corrupt.onnx")


def test_onnx_is_imported_on_first_use():
    script = "import sys, jitgemm.cli.cost; assert 'onnx' not in sys.modules; jitgemm.onnx.make_op"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert not hasattr(jitgemm, "onyx")


def test_external_data_may_be_linked_as_in_the_hugging_face_cache(tmp_path):
    text = "g (float[4] x) => (float[] y) { a = Reshape(x, shape)  y = MatMul(a, a) }"
    blobs = tmp_path / "blobs"
    snapshot = tmp_path / "snapshot"
    blobs.mkdir()
    snapshot.mkdir()
    for path in save_with_external_data(parse_model(text, shape=[2, 2]), snapshot):
        path.symlink_to(path.rename(blobs / f"{path.stem}-hash"))
    (tmp_path / "hard-link").hardlink_to(blobs / "weights-hash")
    (y,) = Evaluator(snapshot / "model.onnx").run(None, {"x": np.float32([1, 2, 3, 4])})
    assert y.tolist() == [[7, 10], [15, 22]]
    assert cost(snapshot / "model.onnx")[0].flops == 16


@pytest.mark.parametrize("location", ["../weights.bin", "{directory}/weights.bin", "link.bin"])
def test_external_data_must_not_leave_the_models_directory(location, linear, tmp_path):
    path, data = save_with_external_data(linear, tmp_path)
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location.format(directory=tmp_path)
    inner_path = tmp_path / "inner" / "model.onnx"
    inner_path.parent.mkdir()
    inner_path.write_bytes(model.SerializeToString())
    inner_path.with_name("link.bin").symlink_to(data)
    with pytest.raises(ValueError, match="leads out of the model's directory"):
        Evaluator(inner_path)


def test_overloads_of_a_function_are_distinct():
    branches = [f"{name}_branch = b () => (float[] p) {{ p = local.F:negate(a) }}" for name in ("then", "else")]
    text = f"""g (float[1] a) => (float[] x, float[] y, float[] z, float[] t) {{
        x = local.F:negate(a)  y = local.F:square(a)  z = local.F(a)  t = If(yes) <{", ".join(branches)}> }}"""
    bodies = {"negate": "Neg(a)", "square": "Mul(a, a)", "": "local.F:negate(a)"}
    model = parse_model(
        text + "".join(format_function(f"F (a) => (y) {{ y = {x} }}") for x in bodies.values()), yes=True
    )
    for function, overload in zip(model.functions, bodies, strict=True):
        function.overload = overload
    np.testing.assert_array_equal(Evaluator(model).run(None, {"a": np.float32([3])}), [[-3], [9], [-3], [-3]])
    model.graph.node[0].overload = "absent"
    with pytest.raises(NotImplementedError, match="no overload 'absent'"):
        Evaluator(model)


def test_one_error_lists_the_unsupported_ops_of_every_scope():
    text = """g (float[2] a) => (float[2] y) {
        b = First(a)  c = First(b)  d = com.microsoft.Second(c)  e = local.F(d)
        f = com.microsoft.FusedGemm<activation = "Unknown">(a, a)
        y = If(yes) <then_branch = t () => (float[] p) { p = Third(e) }, else_branch = e () => (float[] a) {}> }"""
    model = parse_model(text + format_function("F (a) => (y) { y = Fourth(a) }"), yes=True)
    with pytest.raises(NotImplementedError) as raised:
        Evaluator(model)
    heading, *lines = str(raised.value).splitlines()
    assert heading == "the model has unsupported nodes:"
    assert [line.split()[0] for line in lines] == ["Fourth", "First", "Second", "FusedGemm", "Third"]
    assert lines[1] == "  First node with output 'b': First has no implementation at opset 18 (2 such nodes)"


@pytest.mark.parametrize("intermediate", [False, True])
@pytest.mark.parametrize(
    ("expression", "error_type", "message"),
    [
        ("Add(a, three)", ValueError, "Add node 'layer': operands could not be broadcast"),
        ("Reshape(a, index)", ValueError, "Reshape node 'layer': cannot reshape"),
        ("Gather(a, index)", IndexError, "Gather node 'layer': index 5"),
        ("Gather(three, index)", IndexError, "Gather node 'layer': index 5"),
        ("Softmax<axis = 3>(a)", ValueError, "Softmax node 'layer': axis 3"),
        ("local.F(a, three)", ValueError, "F node 'layer': Sub node with output 'y': operands"),
    ],
)
def test_an_error_in_any_op_names_its_node(expression, error_type, message, intermediate):
    text = f"g (float[2] a) => (float[] y) {{ [layer] y = {expression} }}"
    function = format_function("F (a, b) => (y) { y = Sub(a, b) }")
    evaluator = Evaluator(parse_model(text + function, three=np.ones(3, np.float32), index=[5]))
    with pytest.raises(error_type, match=f"^{message}"):
        evaluator.run(None, {"a": np.ones(2, np.float32)}, intermediate=intermediate)
