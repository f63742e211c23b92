"""Constant folding and fusion give the results of the original graph, in fewer steps."""

import gc
import io
import tracemalloc

import numpy as np
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from jitgemm.onnx import Evaluator
from jitgemm.onnx.graph import patterns
from jitgemm.onnx.graph.program import Program
from tests.onnx.graphs import format_function, parse_model
from tests.support.operands import make_random_array
from tests.support.reference import assert_bitwise_equal

SCALARS = {"half": 0.5, "one": 1, "two": 2, "root2": 2**0.5, "root_half": 0.5**0.5, "tiny": 0.01}
PRODUCT = "p = MatMul(x, w)  h = Add(bias, p)"
ERF = "d = Div(h, root2)  e = Erf(d)  f = Add(e, one)"
LAYER_NORMALIZATION = """m = ReduceMean<axes = [{0}]>(s)  c = Sub(s, m)  q = Pow(c, two)
    v = ReduceMean<axes = [{0}]>(q)
    t = Add(v, tiny)  d = Sqrt(t)  n = Div(c, d)  g = Mul(n, gain)  y = Add(g, bias)"""
SCORES = """k = Transpose<perm = [0, 1, 3, 2]>(x)  q = Mul(x, half)  p = MatMul(q, k)  d = Div(p, two)
    m = Add(bias, d)"""
QUANTIZED = """q, scale, zero = DynamicQuantizeLinear(x)  i = MatMulInteger(q, codes, zero, zeros)
    c = Cast<to = 1>(i)  both = Mul(scale, gain)  p = Mul(c, both)  h = Add(bias, p)"""


def make_model(body, opset=17, dtype=np.float32):
    rng = np.random.default_rng(1)
    constants = {name: np.array(value, dtype) for name, value in SCALARS.items()}
    shapes = {"w": (6, 6), "bias": (6,), "gain": (6,), "wide": (2, 1, 1, 1, 6)}
    constants |= {name: make_random_array(rng, shape, dtype) for name, shape in shapes.items()}
    constants |= {"codes": make_random_array(rng, (6, 6), np.int8), "zeros": np.int8([0, 1, 2, 3, 4, 5])}
    return parse_model(f"g (float[] x) => (float[] y) {{ {body} }}", opset, **constants, first=[0], last=[-1])


@pytest.fixture
def feeds(rng):
    return {"x": make_random_array(rng, (2, 3, 6, 6))}


@pytest.fixture
def fallbacks(monkeypatch):
    """The fused steps that have run their original nodes instead."""
    programs = []
    monkeypatch.setattr(patterns, "Program", lambda *args: programs.append(args) or Program(*args))
    return programs


def run_and_count_steps(model, feeds, output_names=None, tolerance=1e-5):
    """Compare with the reference evaluator, and return the number of steps of the program."""
    evaluator = Evaluator(model)
    expected = ReferenceEvaluator(model).run(output_names, feeds)
    for _ in range(2):
        for actual, reference in zip(evaluator.run(output_names, feeds), expected, strict=True):
            np.testing.assert_allclose(actual, reference, atol=tolerance * np.abs(reference).max(), strict=True)
    (program,) = evaluator._programs.values()
    return len(program.steps)


@pytest.mark.parametrize(
    ("body", "opset", "step_count"),
    [
        (f"{PRODUCT}  y = Relu(h)", 17, 1),
        (f"{PRODUCT}  {ERF}  g = Mul(h, f)  y = Mul(g, half)", 17, 1),
        (f"{PRODUCT}  {ERF}  g = Mul(half, f)  y = Mul(h, g)", 17, 1),
        (f"{PRODUCT}  d = Mul(root_half, h)  e = Erf(d)  f = Add(one, e)  g = Mul(h, half)  y = Mul(f, g)", 17, 1),
        (f"{PRODUCT}  {ERF}  g = Mul(h, f)  a = Mul(g, half)  y = MatMul(a, w)", 17, 2),
        (f"{PRODUCT}  y = Gelu(h)", 20, 1),
        (f'{PRODUCT}  y = Gelu<approximate = "tanh">(h)', 20, 1),
        (f"{PRODUCT}  s = Sigmoid(h)  y = Mul(s, h)", 17, 1),
        ("p = MatMul(x, x)  s = Softmax(p)  y = MatMul(s, x)", 17, 1),
        (f"{SCORES}  s = Softmax<axis = 3>(m)  o = MatMul(s, x)  y = Transpose<perm = [0, 2, 1, 3]>(o)", 11, 3),
        (f"{SCORES}  s = Softmax(m)  o = MatMul(s, x)  y = Transpose(o)", 17, 4),
        (f"h = Neg(x)  {ERF}  g = Mul(h, f)  y = Mul(g, half)", 17, 2),
        ("s = Mul(x, half)  t = Transpose(w)  p = MatMul(s, t)  d = Div(p, root2)  y = Add(d, bias)", 17, 2),
        ("r = Flatten<axis = 3>(x)  p = Gemm<beta = 3.0, transB = 1>(r, w)  h = Add(p, bias)  y = Relu(h)", 17, 2),
        ("r = Flatten<axis = 3>(x)  p = Gemm<beta = 3.0>(r, w, gain)  y = Relu(p)", 17, 2),
        (f"{QUANTIZED}  {ERF}  g = Mul(h, f)  y = Mul(g, half)", 17, 2),
        (f"r = Neg(x)  s = Add(x, gain)  {LAYER_NORMALIZATION.format(-1)}", 17, 1),
        (f"r = Abs(x)  s = Add(x, r)  {LAYER_NORMALIZATION.format(3)}", 17, 2),
        ("s = Add(x, x)  y = LayerNormalization<epsilon = 0.1>(s, gain)", 17, 1),
        ("s = Shape(x)  n = Gather(s, first)  t = Concat<axis = 0>(n, last)  y = Reshape(x, t)", 17, 2),
    ],
)
def test_patterns_are_fused(body, opset, step_count, feeds, fallbacks):
    assert run_and_count_steps(make_model(body, opset), feeds) == step_count
    assert not fallbacks


@pytest.mark.parametrize(
    "body",
    [
        f"{PRODUCT}  {ERF}  g = Mul(p, f)  y = Mul(g, half)",
        f"{PRODUCT}  {ERF}  g = Mul(h, f)  y = Mul(g, root_half)",
        f"{PRODUCT}  r = Relu(h)  y = Add(r, p)",
        "p = MatMul(x, w)  y = Add(p, wide)",
        f"{SCORES}  s = Softmax<axis = 2>(m)  y = MatMul(s, x)",
        f"{SCORES}  s = Softmax(m)  o = MatMul(s, x)  y = Add(o, s)",
        f"{SCORES}  s = Softmax(m)  y = MatMul(s, w)",
        "p = MatMul(x, x)  m = Add(p, wide)  s = Softmax(m)  y = MatMul(s, x)",
        "p = MatMul(x, w)  y = Div(two, p)",
        "p = MatMul(x, w)  y = Mul(p, gain)",
        "r = Flatten<axis = 3>(x)  p = Gemm(r, w, gain)  h = Mul(p, two)  y = Add(h, bias)",
        "r = Flatten<axis = 3>(x)  p = Gemm(r, w, gain)  y = Add(p, bias)",
        f"s = Neg(x)  {LAYER_NORMALIZATION.format(2)}",
        "y = LayerNormalization<axis = 2>(x, w, w)",
        "n, mean = LayerNormalization(x, gain)  y = Add(n, mean)",
    ],
)
def test_similar_graphs_keep_their_results(body, feeds):
    run_and_count_steps(make_model(body), feeds)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 5e-3), (np.float64, 1e-12)])
def test_fusion_keeps_the_dtype(dtype, tolerance, feeds, fallbacks):
    model = make_model(f"{PRODUCT}  s = Relu(h)  {LAYER_NORMALIZATION.format(-1)}", dtype=dtype)
    assert run_and_count_steps(model, {"x": feeds["x"].astype(dtype)}, tolerance=tolerance) == 2
    assert not fallbacks


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Iterating over a tensor")
def test_a_graph_from_pytorchs_exporter_is_fused(fallbacks):
    """Its attention computes the scale from shapes, and it orders GELU's factors unlike MiniLM's graph."""
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.qkv = torch.nn.LayerNorm(16), torch.nn.Linear(16, 48)
            self.layers = torch.nn.ModuleList(torch.nn.Linear(16, 16) for _ in range(3))

        def forward(self, x, mask):
            query, key, value = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
            x = x + functional.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).flatten(2)
            x = functional.silu(self.layers[1](functional.gelu(self.layers[0](x))))
            return functional.gelu(self.layers[2](x), approximate="tanh")

    torch.manual_seed(0)
    block, inputs, file = Block().eval(), {"x": torch.randn(2, 5, 16), "mask": torch.randn(2, 1, 5, 5)}, io.BytesIO()
    torch.onnx.export(block, tuple(inputs.values()), file, input_names=list(inputs), opset_version=18, dynamo=False)
    evaluator = Evaluator(file.getvalue())
    (result,) = evaluator.run(None, {name: x.numpy() for name, x in inputs.items()})
    np.testing.assert_allclose(result, block(**inputs).detach().numpy(), atol=1e-5)
    (program,) = evaluator._programs.values()
    op_names = [step.op_name for step in program.steps]
    assert not {"MatMul", "Softmax", "Erf", "Tanh", "Sigmoid"}.intersection(op_names)
    scales = [step for step in program.steps if any(name.startswith("/Sqrt") for name in step.inputs)]
    assert len(scales) == 2  # those of the query and the key
    assert not fallbacks


def test_every_fused_value_can_be_requested(feeds):
    model = make_model(f"{QUANTIZED}  {ERF}  g = Mul(h, f)  y = Mul(g, half)")
    for name in [name for node in model.graph.node for name in node.output]:
        run_and_count_steps(model, feeds, [name, "y"])


def test_a_feed_overrides_any_folded_or_fused_initializer(feeds):
    model = make_model(f"t = Transpose(w)  p = MatMul(x, t)  h = Add(bias, p)  {ERF}  g = Mul(h, f)  y = Mul(g, half)")
    evaluator, reference = Evaluator(model), ReferenceEvaluator(model)
    for name in ("w", "bias", "half", "root2"):
        for values in (feeds | {name: np.asarray(reference.rt_inits_[name] * 3)}, feeds):
            np.testing.assert_allclose(evaluator.run(None, values), reference.run(None, values), atol=1e-4)


def test_an_error_in_a_fused_step_names_the_original_node():
    evaluator = Evaluator(make_model("[layer] p = MatMul(x, w)  h = Add(bias, p)  y = Relu(h)"))
    with pytest.raises(ValueError, match=r"MatMul node 'layer': .*K is 5"):
        evaluator.run(None, {"x": np.ones((2, 5), np.float32)})


def test_cached_shapes_follow_the_input():
    evaluator = Evaluator(
        make_model("s = Shape(x)  n = Gather(s, last)  t = Concat<axis = 0>(last, n)  y = Reshape(x, t)")
    )
    for shape in [(2, 3, 4), (2, 3, 5), (4,), (2, 3, 4)]:
        assert evaluator.run(None, {"x": np.ones(shape)})[0].shape == (np.prod(shape[:-1]), shape[-1])


@pytest.mark.parametrize(
    "body", ["y = Neg(bias)", "n = Neg(w)  s = Shape(x)  y = Reshape(n, s)", "s = Shape(x)  y = Neg(s)"]
)
def test_changing_an_output_does_not_change_later_runs(body):
    evaluator, feeds = Evaluator(make_model(body)), {"x": np.ones((4, 9), np.float32)}
    (first,) = evaluator.run(None, feeds)
    expected = first.copy()
    first[...] = 0
    assert_bitwise_equal(evaluator.run(None, feeds)[0], expected)


def test_random_and_user_ops_are_not_folded_or_fused(feeds):
    evaluator = Evaluator(make_model("y = RandomUniformLike(w)"))
    assert not np.array_equal(evaluator.run(None, feeds), evaluator.run(None, feeds))
    calls = []

    class Relu(OpRun):
        def _run(self, x):
            calls.append(x.shape)
            return (x,)

    evaluator = Evaluator(make_model("r = Relu(w)  p = MatMul(x, r)  y = Relu(p)"), new_ops=[Relu])
    for _ in range(2):
        evaluator.run(None, feeds)
    assert calls == [(6, 6), (2, 3, 6, 6)] * 2


def test_the_cache_of_a_shape_expression_is_bounded():
    evaluator = Evaluator(make_model("s = Shape(x)  c = ConstantOfShape(s)  y = Add(x, c)"))
    tracemalloc.start()
    for size in range(100_000, 100_040):
        x = np.ones(size, np.float32)
        assert_bitwise_equal(evaluator.run(None, {"x": x})[0], x)
    retained_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert retained_bytes < 8 << 20  # half of the 40 values


@pytest.mark.parametrize("verbose", [0, 1], ids=["optimized", "node by node"])
@pytest.mark.parametrize(
    "body",
    [
        "y = Identity(w)",
        "s = Shape(x)  y = Reshape(w, s)",
        "y = Constant<value = float[2] {1, 2}>()",
        "y = Constant<value_floats = [1.0, 2.0]>()",
        "y = SequenceConstruct(w)",
        "y = local.Attribute<value = float[2] {1, 2}>()",
        "y = If(yes) <then_branch = t () => (float[2] w) {}, else_branch = e () => (float[2] x) {}>",
    ],
)
def test_no_output_aliases_a_constant(body, verbose):
    function = format_function("Attribute <value> () => (y) { y = Constant<value: tensor = @value>() }")
    model = parse_model(f"g (float[2] x) => (float[2] y) <float[2] w = {{1, 2}}> {{ {body} }} {function}", yes=True)
    evaluator = Evaluator(model, verbose=verbose)
    for _ in range(2):
        (y,) = evaluator.run(None, {"x": np.zeros(2, np.float32)})
        array = y[0] if isinstance(y, list) else y
        assert array.tolist() == [1, 2]
        array[...] = 0


def make_scale_chain(count):
    """Return nodes that multiply `v0` by `scale` `count` times."""
    return "  ".join(f"v{index + 1} = Mul(v{index}, scale)" for index in range(count))


@pytest.mark.parametrize(
    ("body", "x", "w", "scale", "expected"),
    [
        ("s = Mul(x, scale)  y = MatMul(s, w)", 1e36, 1e3, 1e-5, 2e34),
        ("s = Div(x, scale)  y = MatMul(w, s)", 1e36, 1e3, 1e5, 2e34),
        ("s = Mul(x, scale)  y = MatMul(s, s)", 1e-23, 1, 1e5, 2e-36),
        (f"v0 = MatMul(x, w)  {make_scale_chain(8)}  y = Relu(v8)", 1e-30, 1, 1e5, 2e10),
        ("p = com.microsoft.FusedMatMul<alpha = 1e35>(x, w)  y = Mul(p, scale)", 1e-30, 1, 1e5, 2e10),
        ("q = Mul(x, scale)  p = MatMul(q, w)  s = Softmax(p)  y = MatMul(s, w)", 1e36, 1e3, 1e-5, 1e3),
        (f"v0 = MatMul(x, w)  {make_scale_chain(2)}  s = Softmax(v2)  y = MatMul(s, w)", 1e-30, 1, 1e20, 1),
    ],
)
def test_fusion_keeps_the_range_of_scaled_values(body, x, w, scale, expected):
    shape = (1, 2, 2)
    text = f"g (float[] x) => (float[] y) {{ {body} }}"
    evaluator = Evaluator(parse_model(text, w=np.full(shape, w, np.float32), scale=np.float32(scale)))
    (y,) = evaluator.run(None, {"x": np.full(shape, x, np.float32)})
    np.testing.assert_allclose(y, np.full(shape, expected), rtol=1e-5)


@pytest.mark.parametrize(("x", "gain"), [(1e37, 1e-10), (1e-30, 1e36)])
def test_fused_quantization_keeps_the_range_of_its_scales(x, gain):
    text = f"g (float[] x) => (float[] y) {{ {QUANTIZED}  y = Relu(h) }}"
    floats = {"gain": np.float32([gain]), "bias": np.float32([0])}
    model = parse_model(text, codes=np.int8([[100], [100]]), zeros=np.int8([0]), **floats)
    (y,) = Evaluator(model).run(None, {"x": np.float32([[x, x]])})
    np.testing.assert_allclose(y, [[200 * x * gain]], rtol=1e-5)


def test_matching_a_chain_of_scales_is_linear(monkeypatch):
    calls = []
    extend = patterns.Match.extend
    monkeypatch.setattr(patterns.Match, "extend", lambda *args: calls.append(None) or extend(*args))
    text = f"g (float[] v0) => (float[] v400) {{ {make_scale_chain(400)} }}"
    (y,) = Evaluator(parse_model(text, scale=np.float32(-1))).run(None, {"v0": np.float32([3])})
    assert y.tolist() == [3]
    assert len(calls) < 20 * 400


@pytest.mark.parametrize("tail", ["y = Identity(p)", "h = Relu(p)  y = LayerNormalization(h, gain)"])
def test_only_the_packed_copy_of_a_folded_weight_is_retained(tail):
    text = f"g (float[] x) => (float[] y) {{ c = Cast<to = 1>(codes)  w = Mul(c, gain)  p = MatMul(x, w)  {tail} }}"
    codes = np.ones((1024, 1024), np.int8)
    model = parse_model(text, codes=codes, gain=np.full(1024, 0.5, np.float32))
    feeds = {"x": np.ones((1, 1024), np.float32)}
    Evaluator(model).run(None, feeds)  # loads the kernels before the measurement
    evaluator = Evaluator(model)
    tracemalloc.start()
    evaluator.run(None, feeds)
    (p,) = evaluator.run(["p"], feeds)
    gc.collect()
    retained_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    np.testing.assert_array_equal(p, 512)
    assert retained_bytes < 1.5 * 4 * codes.size


REPEAT = """u = Unsqueeze(k, third)  e = Expand(u, expanded)  r = Reshape(e, merged)
    ue = Expand(u, expanded)  v = Reshape(ue, merged)"""
GUARDED = """ks = Mul(t, factor)  p = MatMul(x, ks)  s = Softmax(p)  n = IsNaN(s)  g = Where(n, zero, s)
    o = MatMul(g, v)  size = Shape(v)  shape = Mul(size, per_query)  y = Reshape(o, shape)"""


@pytest.mark.parametrize("factor", [0.5, 3])
@pytest.mark.parametrize(
    "body",
    [
        f"t = Transpose<perm = [0, 1, 3, 2]>(r)  {GUARDED}",
        f"f = Reshape(r, flat)  ft = Transpose<perm = [0, 2, 1]>(f)  t = Reshape(ft, transposed)  {GUARDED}",
        "y = Attention(x, r, v)",
    ],
    ids=["TorchScript", "dynamo", "Attention"],
)
def test_repeated_heads_are_not_copied(body, factor, fallbacks, rng):
    shapes = {"third": [2], "expanded": [2, 2, 3, 5, 4], "merged": [2, 6, 5, 4], "flat": [-1, 5, 4]}
    shapes |= {"transposed": [2, 6, 4, 5], "per_query": [1, 1, -1, 1]}
    text = f"g (float[] x, float[] k) => (float[] y) {{ {REPEAT}  {body} }}"
    model = parse_model(text, 23, **shapes, factor=np.float32(factor), zero=np.float32(0))
    feeds = {"x": make_random_array(rng, (2, 6, 1, 4)), "k": make_random_array(rng, (2, 2, 5, 4))}
    assert run_and_count_steps(model, feeds) <= 5
    assert not fallbacks
    feeds["x"][0, 0] = np.nan if "IsNaN" in body else 0
    run_and_count_steps(model, feeds)
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(np.array([1]), "third"))
    model.graph.initializer[1].CopyFrom(numpy_helper.from_array(np.array([2, 3, 2, 5, 4]), "expanded"))
    run_and_count_steps(model, feeds)  # this tiles the heads instead of repeating each


@pytest.mark.parametrize(
    "division",
    ["n = Div(x, d)", "r = Reciprocal(d)  n = Mul(x, r)", "r = Div(one, d)  m = Mul(x, r)  n = Cast<to = 1>(m)"],
)
def test_the_formula_of_rms_normalization_is_fused(division, feeds, fallbacks):
    body = (
        f"q = Pow(x, two)  v = ReduceMean<axes = [-1]>(q)  t = Add(v, tiny)  d = Sqrt(t)  {division}  y = Mul(gain, n)"
    )
    assert run_and_count_steps(make_model(body), feeds) == 1
    assert not fallbacks


def test_shape_expressions_share_a_cache_only_if_they_are_equal(feeds):
    body = """s = Shape(x)  a = Gather(s, first)  b = Gather(s, last)  t = Transpose(x)  u = Shape(t)
        c = Gather(u, first)  d = Sub(a, b)  e = Sub(b, a)  y = Concat<axis = 0>(x, x)"""
    run_and_count_steps(make_model(body), feeds, list("abcde"))
