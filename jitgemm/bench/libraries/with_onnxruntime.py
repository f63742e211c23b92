"""ONNX Runtime, through a model of one or two nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from jitgemm.bench.libraries import Variant
from jitgemm.bench.operands import transpose_to_memory_order
from jitgemm.runtime.threads import get_num_threads

_LOG_SEVERITY_FATAL = 4
_CONTRIB_DOMAIN = "com.microsoft"


def _make_session_call(
    nodes: list[onnx.NodeProto],
    inputs: dict[str, np.ndarray],
    constants: dict[str, np.ndarray],
    exact: bool = False,
    opset: int = 20,
) -> Callable[[], np.ndarray]:
    """Return a call that computes the output `y` of `nodes`.

    An input that is not in C order is transposed in the graph, where ONNX Runtime can fuse the transpose.
    """
    feeds = {}
    for name, x in inputs.items():
        stored, transpose = transpose_to_memory_order(x)
        if transpose != sorted(transpose):
            nodes = [helper.make_node("Transpose", [name + "_stored"], [name], perm=transpose), *nodes]
            name += "_stored"
        feeds[name] = stored
    graph = helper.make_graph(
        nodes,
        "workload",
        [helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for k, x in feeds.items()],
        [onnx.ValueInfoProto(name="y")],
        [numpy_helper.from_array(x, name) for name, x in constants.items()],
    )
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", opset)])
    model.opset_import.append(helper.make_opsetid(_CONTRIB_DOMAIN, 1))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = get_num_threads()
    options.log_severity_level = _LOG_SEVERITY_FATAL
    options.add_session_config_entry("session.x64quantprecision", "1" if exact else "0")
    run = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"]).run
    return lambda: run(["y"], feeds)[0]


def get_matmul_variants(a: np.ndarray, b: np.ndarray) -> Iterator[Variant]:
    yield "MatMul", _make_session_call([helper.make_node("MatMul", "ab", "y")], {"a": a, "b": b}, {})


def get_layer_variants(a: np.ndarray, b: np.ndarray, c: np.ndarray, activation: str) -> Iterator[Variant]:
    nodes = [helper.make_node("Gemm", "abc", "s"), helper.make_node(activation.title(), "s", "y")]
    yield "Gemm", _make_session_call(nodes, {"a": a}, {"b": b, "c": c})


def get_einsum_variants(a: np.ndarray, b: np.ndarray, subscripts: str) -> Iterator[Variant]:
    yield (
        "Einsum",
        _make_session_call([helper.make_node("Einsum", "ab", "y", equation=subscripts)], {"a": a, "b": b}, {}),
    )


def _get_quantized_variants(op_type: str, **operands: np.ndarray) -> Iterator[Variant]:
    node = helper.make_node(op_type, list(operands), "y")
    has_mixed_signs = operands["a"].dtype != operands["b"].dtype
    inputs = {name: operands.pop(name) for name in ("a" if operands["b"].ndim == 2 else "ab")}
    yield op_type, _make_session_call([node], inputs, operands)
    if has_mixed_signs:  # by default mixed-sign accumulation saturates on some CPUs
        yield f"{op_type}, exact mode", _make_session_call([node], inputs, operands, exact=True)


def get_matmul_integer_variants(
    a: np.ndarray, b: np.ndarray, a_zero_point: np.ndarray, b_zero_point: np.ndarray
) -> Iterator[Variant]:
    return _get_quantized_variants("MatMulInteger", a=a, b=b, a_zero_point=a_zero_point, b_zero_point=b_zero_point)


def get_qlinear_matmul_variants(a: np.ndarray, b: np.ndarray, *parameters: np.ndarray) -> Iterator[Variant]:
    a_zero_point, b_zero_point, y_zero_point, a_scale, b_scale, y_scale = parameters
    operands = {
        "a": a,
        "a_scale": a_scale,
        "a_zero_point": a_zero_point,
        "b": b,
        "b_scale": b_scale,
        "b_zero_point": b_zero_point,
    }
    return _get_quantized_variants("QLinearMatMul", **operands, y_scale=y_scale, y_zero_point=y_zero_point)


def get_attention_variants(query: np.ndarray, key: np.ndarray, value: np.ndarray, is_causal: bool) -> Iterator[Variant]:
    node = helper.make_node("Attention", "qkv", "y", is_causal=int(is_causal))
    yield "Attention", _make_session_call([node], {"q": query, "k": key, "v": value}, {}, opset=23)
    if query.shape == key.shape:  # the contrib op has a fused kernel, and takes (batch, length, heads * head_size)
        batch_size, head_count, length, _ = query.shape
        q, k, v = (x.swapaxes(1, 2).reshape(batch_size, length, -1) for x in (query, key, value))
        node = helper.make_node(
            "MultiHeadAttention",
            "qkv",
            "y",
            domain=_CONTRIB_DOMAIN,
            num_heads=head_count,
            unidirectional=int(is_causal),
        )
        attend = _make_session_call([node], {"q": q, "k": k, "v": v}, {})
        yield "MultiHeadAttention", lambda: attend().reshape(batch_size, length, head_count, -1).swapaxes(1, 2)


def get_weight_only_variants(a: np.ndarray, codes: np.ndarray, scale: np.ndarray, bits: int) -> Iterator[Variant]:
    """The default `accuracy_level` keeps the activations in float32."""
    (k, n) = codes.shape
    blocks = codes.T.reshape(codes.shape[1], len(scale), -1)
    node = helper.make_node(
        "MatMulNBits", "abs", "y", domain=_CONTRIB_DOMAIN, K=k, N=n, bits=bits, block_size=blocks.shape[2]
    )
    packed = blocks if bits == 8 else blocks[..., 0::2] + 16 * blocks[..., 1::2]
    yield "MatMulNBits", _make_session_call([node], {"a": a}, {"b": packed, "s": scale.T})
