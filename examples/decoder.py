"""Greedy decoding of SmolLM2-135M-Instruct, a Llama model, with NumPy and jitgemm.

python examples/decoder.py "Why is the sky blue?" --weights 4-bit
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  registers bfloat16, the dtype of the published weights
import numpy as np
import safetensors.numpy
from huggingface_hub import constants, hf_hub_download
from tokenizers import CompiledTokenizer, Tokenizer

import jitgemm

MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
WEIGHT_FORMATS = ("float32", "bfloat16", "8-bit", "4-bit")
BIT_COUNTS = {"8-bit": 8, "4-bit": 4}  # of the quantized formats
Tensor = Any  # an ndarray or a `Packed`; the PyTorch baseline in compare_decoders.py substitutes its own type


class Model(NamedTuple):
    config: dict[str, Any]
    tensors: dict[str, np.ndarray]
    tokenizer: CompiledTokenizer

    def encode_question(self, question: str) -> list[int]:
        return self.tokenizer.encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n").ids


def load_model() -> Model:
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 3600)  # the HTTP client overflows on a huge one
    download = partial(hf_hub_download, MODEL_NAME)
    return Model(
        json.loads(Path(download("config.json")).read_bytes()),
        safetensors.numpy.load_file(download("model.safetensors")),
        Tokenizer.from_file(download("tokenizer.json")).compile(),
    )


class Layer(NamedTuple):
    attention_norm: Tensor
    qkv: Tensor
    output: Tensor
    mlp_norm: Tensor
    gate: Tensor
    up: Tensor
    down: Tensor
    cache: Tensor  # (key heads + value heads, max_length, head_size)


class Decoder:
    """A quantized `weight_format` also has int8 activations in its products, and a float16 KV cache.

    One sequence at a time uses the cache.
    """

    def __init__(self, model: Model, weight_format: str = "float32", max_length: int = 2048) -> None:
        if weight_format not in WEIGHT_FORMATS:
            raise ValueError(f"weight_format must be one of {WEIGHT_FORMATS}, not {weight_format!r}")
        config, self.weight_format, self.max_length = model.config, weight_format, max_length
        self.head_count, self.kv_head_count = config["num_attention_heads"], config["num_key_value_heads"]
        self.head_size, self.epsilon = config["hidden_size"] // self.head_count, config["rms_norm_eps"]
        frequencies = config["rope_theta"] ** -(np.arange(0, self.head_size, 2) / self.head_size)
        angles = np.arange(max_length)[:, None, None] * frequencies
        self.rotations = self.convert(np.exp(1j * angles).astype(np.complex64))
        self.cache_dtype = np.float16 if weight_format in BIT_COUNTS else np.float32
        self.embeddings = model.tensors["model.embed_tokens.weight"]
        self.layers = [self._load_layer(model, index) for index in range(config["num_hidden_layers"])]
        self.final_norm = self.convert(model.tensors["model.norm.weight"].astype(np.float32))
        self.unembedding = self.prepare_weights(self.embeddings)

    def _load_layer(self, model: Model, index: int) -> Layer:
        def get_tensor(name: str) -> np.ndarray:
            return model.tensors[f"model.layers.{index}.{name}.weight"]

        q, k, v = (get_tensor(f"self_attn.{name}_proj") for name in "qkv")
        # RoPE rotates elements i and i + head_size / 2 together. Interleaved, each pair is one complex number.
        q, k = (x.reshape(-1, 2, self.head_size // 2, x.shape[1]).swapaxes(1, 2).reshape(x.shape) for x in (q, k))
        return Layer(
            self.convert(get_tensor("input_layernorm").astype(np.float32)),
            self.prepare_weights(np.concatenate([q, k, v])),
            self.prepare_weights(get_tensor("self_attn.o_proj")),
            self.convert(get_tensor("post_attention_layernorm").astype(np.float32)),
            self.prepare_weights(get_tensor("mlp.gate_proj")),
            self.prepare_weights(get_tensor("mlp.up_proj")),
            self.prepare_weights(get_tensor("mlp.down_proj")),
            self.convert(np.empty((2 * self.kv_head_count, self.max_length, self.head_size), self.cache_dtype)),
        )

    def generate_tokens(self, prompt: Sequence[int]) -> Iterator[int]:
        """Yield the most probable next token, until the KV cache is full."""
        tokens, start = prompt, 0
        while True:
            token = int(self.compute_logits(self.run_layers(tokens, start)[-1:]).argmax())
            yield token
            tokens, start = [token], start + len(tokens)
            if start == self.max_length:
                return

    def run_layers(self, tokens: Sequence[int], start: int = 0) -> Tensor:
        """Return the hidden states of a whole prompt, or of one token that follows `start` cached tokens."""
        stop, kv_head_count = start + len(tokens), self.kv_head_count
        if not start < stop <= (min(start + 1, self.max_length) if start else self.max_length):
            raise ValueError(f"cannot run {len(tokens)} tokens at position {start} with max_length {self.max_length}")
        x, rotations = self.convert(self.embeddings[tokens].astype(np.float32)), self.rotations[start:stop]
        for layer in self.layers:
            heads = self.project(self.normalize(x, layer.attention_norm), layer.qkv)
            heads = heads.reshape(len(x), -1, self.head_size)
            queries_and_keys = heads[:, :-kv_head_count].view(rotations.dtype)
            queries_and_keys *= rotations
            heads = heads.swapaxes(0, 1)
            layer.cache[:, start:stop] = heads[self.head_count :]
            keys, values = layer.cache[:kv_head_count, :stop], layer.cache[kv_head_count:, :stop]
            attended = self.attend(heads[: self.head_count], keys, values, is_causal=start == 0)
            self.accumulate(attended.swapaxes(0, 1).reshape(x.shape), layer.output, x)

            normalized = self.normalize(x, layer.mlp_norm)
            hidden = self.project_with_silu(normalized, layer.gate)
            hidden *= self.project(normalized, layer.up)
            self.accumulate(hidden, layer.down, x)
        return x

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.project(self.normalize(hidden_states, self.final_norm), self.unembedding)

    # The baselines override the operations below, and share everything above.

    def convert(self, x: np.ndarray) -> Tensor:
        return x

    def prepare_weights(self, weights: np.ndarray) -> Tensor:
        """`weights` is bfloat16, of shape (N, K)."""
        if bits := BIT_COUNTS.get(self.weight_format):  # the products have the dtype of the packed values
            return jitgemm.pack(weights.astype(np.float32), transpose_b=True, bits=bits, activation_bits=8)
        return jitgemm.pack(weights.astype(self.weight_format), transpose_b=True)

    def normalize(self, x: Tensor, weights: Tensor) -> Tensor:
        if len(x) == 1:  # arithmetic on a Python float costs less than on an array of one element
            row = x[0]
            return (row * weights * (float(row.dot(row)) / len(row) + self.epsilon) ** -0.5)[None]
        normalized = x * weights
        normalized *= (np.vecdot(x, x)[:, None] / x.shape[1] + self.epsilon) ** -0.5
        return normalized

    def project(self, x: Tensor, weights: Tensor) -> Tensor:
        return jitgemm.batch_matmul(x, weights)

    def project_with_silu(self, x: Tensor, weights: Tensor) -> Tensor:
        return jitgemm.gemm(x, weights, activation="silu")

    def accumulate(self, x: Tensor, weights: Tensor, residual: Tensor) -> None:
        jitgemm.gemm(x, weights, residual, out=residual)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, is_causal: bool) -> Tensor:
        return jitgemm.attention(queries, keys, values, is_causal=is_causal)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("question")
    parser.add_argument("--weights", choices=WEIGHT_FORMATS, default="8-bit", help="default: %(default)s")
    args, model = parser.parse_args(), load_model()
    tokens = Decoder(model, args.weights).generate_tokens(model.encode_question(args.question))
    print(model.tokenizer.decode(list(takewhile(lambda token: token != model.config["eos_token_id"], tokens))))


if __name__ == "__main__":
    main()
