"""LeakyRelu, which follows most convolutions of a vocoder, in two passes. `onnx.reference` makes eight."""

import numpy as np

from jitgemm.onnx.node import Outputs


def run_leaky_relu(x: np.ndarray, alpha: float) -> Outputs:
    """Requires `0 < alpha <= 1`."""
    y = np.multiply(x, alpha, out=np.empty_like(x))
    return (np.maximum(x, y, out=y),)
