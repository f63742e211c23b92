"""The first layers of SmolLM2, in the graph that onnxruntime-genai's builder writes."""

import numpy as np
import onnx
import onnxruntime
import pytest

from jitgemm.onnx import Evaluator, cost
from tests.onnx.graphs import parse_model
from tests.onnx.minilm import compute_cosine

pytestmark = pytest.mark.network
LAYER_COUNT = 2
LAYER = """
    qkv{0} = MatMul(normalized{0}, qkv_proj{0})
    attended{0}, key{0}, value{0} = com.microsoft.GroupQueryAttention<num_heads = 9, kv_num_heads = 3, do_rotary = 1>(
        qkv{0}, , , past_key{0}, past_value{0}, last, total, cos, sin)
    o{0} = MatMul(attended{0}, o_proj{0})
    n{0}, "", "", sum{0} = com.microsoft.SkipSimplifiedLayerNormalization<epsilon = 1e-5>(x{0}, o{0}, mlp_norm{0})
    both{0} = MatMul(n{0}, gate_up_proj{0})
    gate{0}, up{0} = Split<axis = -1, num_outputs = 2>(both{0})
    sigmoid{0} = Sigmoid(gate{0})  silu{0} = Mul(gate{0}, sigmoid{0})  hidden{0} = Mul(silu{0}, up{0})
    down{0} = MatMul(hidden{0}, down_proj{0})
    normalized{1}, "", "", x{1} = com.microsoft.SkipSimplifiedLayerNormalization<epsilon = 1e-5>(
        sum{0}, down{0}, norm{1})"""
CACHE_NAMES = [f"{kind}{index}" for index in range(LAYER_COUNT) for kind in ("key", "value")]


def build_model(tensors):
    def get_weights(index, *names):
        return np.concatenate([tensors[f"model.layers.{index}.{x}.weight"] for x in names]).T.astype(np.float32)

    angles = np.arange(64)[:, None] * 1e5 ** -np.linspace(0, 1, 32, endpoint=False)
    weights = {"cos": np.float32(np.cos(angles)), "sin": np.float32(np.sin(angles))}
    weights["embeddings"] = tensors["model.embed_tokens.weight"][:4096].astype(np.float32)
    weights |= {f"norm{index}": get_weights(index, "input_layernorm") for index in range(LAYER_COUNT + 1)}
    for index in range(LAYER_COUNT):
        weights[f"qkv_proj{index}"] = get_weights(index, *[f"self_attn.{x}_proj" for x in "qkv"])
        weights[f"o_proj{index}"] = get_weights(index, "self_attn.o_proj")
        weights[f"mlp_norm{index}"] = get_weights(index, "post_attention_layernorm")
        weights[f"gate_up_proj{index}"] = get_weights(index, "mlp.gate_proj", "mlp.up_proj")
        weights[f"down_proj{index}"] = get_weights(index, "mlp.down_proj")
    pasts = ", ".join(f"float[1, 3, past, 64] past_{name}" for name in CACHE_NAMES)
    presents = ", ".join(f"float[1, 3, present, 64] {name}" for name in CACHE_NAMES)
    layers = "".join(LAYER.format(index, index + 1) for index in range(LAYER_COUNT))
    text = f"""g (int64[1, length] ids, int32[1] last, int32 total, {pasts})
        => (float[1, length, 576] normalized{LAYER_COUNT}, {presents}) {{
        x0 = Gather(embeddings, ids)  normalized0 = SimplifiedLayerNormalization(x0, norm0)  {layers} }}"""
    return parse_model(text, 21, **weights)


@pytest.mark.parametrize("is_quantized", [False, True])
def test_a_decoder_agrees_with_onnx_runtime(is_quantized, tmp_path):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    from examples.decoder import load_model

    model = build_model(load_model().tensors)
    if is_quantized:
        quantizer = MatMulNBitsQuantizer(
            model, block_size=32, is_symmetric=True, accuracy_level=4, op_types_to_quantize=("MatMul", "Gather")
        )
        quantizer.process()
        model = quantizer.model.model
    path = tmp_path / "model.onnx"
    onnx.save(model, path)
    evaluator, session = Evaluator(path), onnxruntime.InferenceSession(path)
    caches = [np.empty((1, 3, 0, 64), np.float32)] * len(CACHE_NAMES)
    for ids in ([1, 504, 3575, 282], [314], [260]):
        total = caches[0].shape[2] + len(ids)
        feeds = {"ids": np.array([ids]), "last": np.int32([total - 1]), "total": np.array(total, np.int32)}
        feeds |= {f"past_{name}": x for name, x in zip(CACHE_NAMES, caches, strict=True)}
        _, *caches = results = evaluator.run(None, feeds)
        for actual, expected in zip(results, session.run(None, feeds), strict=True):
            assert compute_cosine(actual, expected) > (0.999 if is_quantized else 0.999999)
    assert all(row.flops for row in cost(path, {"length": 1, "past": 5}))
