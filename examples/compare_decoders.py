"""Compares the decoder's speed and logits with those of the same program in NumPy and in PyTorch.

python -m examples.compare_decoders
"""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from copy import copy
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import log_softmax
from torch.nn import functional

from examples.decoder import WEIGHT_FORMATS, Decoder, Model, Tensor, load_model
from jitgemm.bench.libraries.with_numpy import compute_attention
from jitgemm.bench.timing import measure_min_seconds, wait_until_idle

QUESTION = "Explain step by step how a computer multiplies two matrices, and why the order of the loops matters."


class NumpyDecoder(Decoder):
    def prepare_weights(self, weights: np.ndarray) -> Tensor:
        return weights.astype(np.float32).T

    def project(self, x: Tensor, weights: Tensor) -> Tensor:
        return x @ weights

    def project_with_silu(self, x: Tensor, weights: Tensor) -> Tensor:
        y = x @ weights
        y /= 1 + np.exp(-y)
        return y

    def accumulate(self, x: Tensor, weights: Tensor, residual: Tensor) -> None:
        residual += x @ weights

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, is_causal: bool) -> Tensor:
        return compute_attention(queries, keys, values, is_causal)


class TorchDecoder(Decoder):
    def convert(self, x: np.ndarray) -> Tensor:
        return torch.from_numpy(x)

    def prepare_weights(self, weights: np.ndarray) -> Tensor:
        return torch.from_numpy(weights.astype(np.float32)).T

    def normalize(self, x: Tensor, weights: Tensor) -> Tensor:
        return functional.rms_norm(x, weights.shape, weights, self.epsilon)

    def project(self, x: Tensor, weights: Tensor) -> Tensor:
        return x @ weights

    def project_with_silu(self, x: Tensor, weights: Tensor) -> Tensor:
        return functional.silu(x @ weights, inplace=True)

    def accumulate(self, x: Tensor, weights: Tensor, residual: Tensor) -> None:
        residual.addmm_(x, weights)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, is_causal: bool) -> Tensor:
        batches = queries[None], keys[None], values[None]  # the fused kernel requires rank 4
        return functional.scaled_dot_product_attention(*batches, is_causal=is_causal, enable_gqa=True)[0]


class Comparison(NamedTuple):
    library: str
    weight_format: str
    decoding_rate: float  # tokens per second
    prompt_rate: float
    top_token_agreement: float  # with float32 NumPy, as a fraction of the positions in its answer
    kl_divergence: float  # from float32 NumPy's distribution, in nats per token


def generate_tokens(decoder: Decoder, prompt: Sequence[int], token_count: int) -> list[int]:
    return list(islice(decoder.generate_tokens(prompt), token_count))


def compute_log_probabilities(decoder: Decoder, prompt: Sequence[int], answer: Sequence[int]) -> np.ndarray:
    """Return the distribution of each token of `answer`, given `prompt` and the tokens of `answer` before it."""
    hidden_states = decoder.run_layers([*prompt, *answer[:-1]])[-len(answer) :]
    return log_softmax(np.asarray(decoder.compute_logits(hidden_states)).astype(np.float64), axis=-1)


def measure_decoding_rate(decoder: Decoder, prompt: Sequence[int], token_count: int) -> float:
    """Return tokens per second, from the median time per token."""
    wait_until_idle()
    timestamps = [time.perf_counter() for _ in islice(decoder.generate_tokens(prompt), token_count + 1)]
    return float(1 / np.median(np.diff(timestamps)))


def measure_prompt_rate(decoder: Decoder, prompt: Sequence[int]) -> float:
    """Return prompt tokens per second, up to the first generated token."""
    warm_up_decoder = copy(decoder)
    warm_up_decoder.layers = decoder.layers[:4]  # enough to load the kernels for these shapes
    generate_tokens(warm_up_decoder, prompt, 1)
    return len(prompt) / measure_min_seconds(lambda: generate_tokens(decoder, prompt, 1))


def compare_decoders(
    model: Model,
    weight_formats: Sequence[str] = WEIGHT_FORMATS,
    token_count: int = 64,
    prompt_length: int = 1024,
) -> Iterator[Comparison]:
    """Yield the baselines first."""
    prompt, reference = model.encode_question(QUESTION), NumpyDecoder(model)
    answer = generate_tokens(reference, prompt, 2 * token_count)
    expected, long_prompt = compute_log_probabilities(reference, prompt, answer), np.resize(answer, prompt_length)

    def compare(library: str, decoder: Decoder) -> Comparison:
        actual = compute_log_probabilities(decoder, prompt, answer)
        return Comparison(
            library,
            decoder.weight_format,
            measure_decoding_rate(decoder, prompt, token_count),
            measure_prompt_rate(decoder, long_prompt.tolist()),
            np.mean(actual.argmax(-1) == expected.argmax(-1)),
            np.vecdot(np.exp(expected), expected - actual).mean(),
        )

    yield compare("NumPy", reference)
    yield compare("PyTorch", TorchDecoder(model))
    for weight_format in weight_formats:
        yield compare("jitgemm", Decoder(model, weight_format))


def format_table(comparisons: Sequence[Comparison]) -> str:
    baselines = [x for x in comparisons if x.library != "jitgemm"]
    decoding_rate, prompt_rate = max(x.decoding_rate for x in baselines), max(x.prompt_rate for x in baselines)
    header = f"{'':18}{'decoding, tokens/s':>20}{'prompt, tokens/s':>20}{'same top token':>17}{'KL, nats':>11}"
    rows = [
        f"{x.library:9}{x.weight_format:9}{x.decoding_rate:13.1f}{x.decoding_rate / decoding_rate:6.2f}x"
        f"{x.prompt_rate:13.0f}{x.prompt_rate / prompt_rate:6.2f}x{x.top_token_agreement:17.1%}{x.kl_divergence:z11.4f}"
        for x in comparisons
    ]
    return "\n".join([header, *rows])


if __name__ == "__main__":
    print(format_table(list(compare_decoders(load_model()))))
