import numpy as np
import pytest

from examples.decoder import Decoder, load_model

pytestmark = pytest.mark.network

TOKEN_COUNT = 12


def test_decoders_agree_with_float32_numpy():
    """One test, so that only one worker process loads the model."""
    # Imported here, so that collecting the other tests does not require PyTorch.
    from examples.compare_decoders import NumpyDecoder, TorchDecoder, compute_log_probabilities, generate_tokens

    model = load_model()
    prompt, reference = model.encode_question("What is the capital of France?"), NumpyDecoder(model)
    answer = generate_tokens(reference, prompt, TOKEN_COUNT)
    assert model.tokenizer.decode(answer).startswith("The capital of France is Paris.")
    expected = compute_log_probabilities(reference, prompt, answer)
    assert expected.argmax(-1).tolist() == answer  # the causal pass agrees with decoding from the KV cache

    for decoder_type, weight_format in [(Decoder, "float32"), (Decoder, "bfloat16"), (TorchDecoder, "float32")]:
        decoder = decoder_type(model, weight_format)
        assert generate_tokens(decoder, prompt, TOKEN_COUNT) == answer
        np.testing.assert_allclose(compute_log_probabilities(decoder, prompt, answer), expected, atol=2e-3)

    actual = compute_log_probabilities(Decoder(model, "8-bit"), prompt, answer)
    assert np.vecdot(np.exp(expected), expected - actual).mean() < 0.02  # the KL divergence

    quantized = Decoder(model, "4-bit", max_length=len(prompt) + TOKEN_COUNT - 1)
    quantized_answer = list(quantized.generate_tokens(prompt))
    assert len(quantized_answer) == TOKEN_COUNT
    assert "Paris" in model.tokenizer.decode(quantized_answer)
    for tokens, start in [([], 0), ([1, 2], 3), (2 * prompt, 0), ([1], quantized.max_length)]:
        with pytest.raises(ValueError, match=f"cannot run {len(tokens)} tokens at position {start}"):
            quantized.run_layers(tokens, start)
