"""A Piper voice, which is mostly Conv and ConvTranspose, beside ONNX Runtime. The model is a download."""

import timeit
from unittest import mock

import numpy as np
import onnxruntime
import pytest
from huggingface_hub import constants, hf_hub_download

import jitgemm
from jitgemm.bench.timing import wait_until_idle
from jitgemm.onnx import Evaluator

PHONEME_COUNT = 100  # about three seconds of speech
FEEDS = {
    "input": np.random.default_rng(0).integers(1, 100, (1, PHONEME_COUNT)),
    "input_lengths": np.array([PHONEME_COUNT]),
    "scales": np.float32([0, 1, 0]),  # without noise, so that the runtimes are comparable
}


@pytest.mark.network
def test_piper(measure_call, report_value):
    with mock.patch.object(constants, "HF_HUB_ETAG_TIMEOUT", 60):  # the HTTP client overflows on a huge timeout
        path = hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = jitgemm.get_num_threads()
    evaluator, session = Evaluator(path), onnxruntime.InferenceSession(path, options)
    np.testing.assert_allclose(evaluator.run(None, FEEDS)[0], session.run(None, FEEDS)[0], atol=2e-3)

    def measure_seconds(runtime):
        wait_until_idle()
        return min(timeit.repeat(lambda: runtime.run(None, FEEDS), number=1, repeat=4))

    seconds, baseline_seconds = np.min([[measure_seconds(evaluator), measure_seconds(session)] for _ in range(3)], 0)
    report_value("Piper's speed relative to ONNX Runtime", baseline_seconds / seconds, "x")
    measure_call(lambda: evaluator.run(None, FEEDS), "Piper: the whole model")
