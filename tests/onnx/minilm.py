"""The published MiniLM models, the variants that ONNX Runtime's tools make of them, and its results for them."""

from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import constants, hf_hub_download

from jitgemm.onnx.schemas import is_product
from tests.onnx.graphs import run_onnxruntime

_MAX_TIMEOUT_SECONDS = 3600  # the HTTP client raises OverflowError above 2**31 milliseconds


@cache
def _download_file(name):
    """The constant is patched because HF_HUB_ETAG_TIMEOUT takes precedence over the parameter `etag_timeout`."""
    with mock.patch.object(constants, "HF_HUB_ETAG_TIMEOUT", min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)):
        return hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")


def download_model(name):
    return onnx.load(_download_file(name))


def _optimize_graph(name):
    with TemporaryDirectory() as directory:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(Path(directory, "model.onnx"))
        onnxruntime.InferenceSession(download_model(name).SerializeToString(), options)
        return onnx.load(options.optimized_model_filepath)


def _quantize_nbits():
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(download_model("model"), block_size=32, is_symmetric=True)
    quantizer.process()
    return quantizer.model.model


def _quantize_bnb4(quant_type):
    from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

    quantizer = MatMulBnb4Quantizer(download_model("model"), quant_type, 64)
    quantizer.process()
    return quantizer.model.model


def _optimize_transformer():
    from onnxruntime.transformers.optimizer import optimize_by_fusion

    with TemporaryDirectory() as directory:
        path = str(Path(directory, "model.onnx"))
        optimize_by_fusion(download_model("model"), "bert", num_heads=12, hidden_size=384).save_model_to_file(path)
        return onnx.load(path)


VARIANTS = {
    "float": partial(download_model, "model"),
    "int8": partial(download_model, "model_quantized"),
    "4-bit": _quantize_nbits,
    "fp4": partial(_quantize_bnb4, 0),
    "nf4": partial(_quantize_bnb4, 1),
    "float-optimized": partial(_optimize_graph, "model"),
    "int8-optimized": partial(_optimize_graph, "model_quantized"),
    "transformer": _optimize_transformer,
}


def get_min_cosine(variant):
    """Rounding noise in a float op can move a dynamically quantized value by a whole step."""
    return 0.99 if "int8" in variant else 0.999999


def make_tokens(batch_size, length):
    """The first sequence ends in padding."""
    ids = np.random.default_rng(0).integers(1000, 30000, (batch_size, length))
    mask = np.ones_like(ids)
    mask[0, -3:] = 0
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def compute_cosine(x, y):
    x, y = x.astype(float).ravel(), y.astype(float).ravel()
    return x @ y / np.linalg.norm(x) / np.linalg.norm(y)


def find_products(model):
    return list(filter(is_product, model.graph.node))


def load_initializers(model):
    return {x.name: onnx.numpy_helper.to_array(x) for x in model.graph.initializer}


def trace_products(model, feeds):
    """Return ONNX Runtime's values of the graph's outputs, and of the products' outputs and variable inputs."""
    names = {name for node in find_products(model) for name in (*node.input, *node.output) if name}
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    names -= {x.name for x in model.graph.initializer}
    copy.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, sorted(names)))
    return dict(zip([x.name for x in copy.graph.output], run_onnxruntime(copy, feeds), strict=True))
