from importlib.util import find_spec

import pytest

from tests.support.process import run_in_subprocess


def call_inside_torch_compile():
    """Return the names of the calls that differ from the same calls outside, and the jitgemm files that were traced."""
    import sys
    import warnings

    import numpy as np

    import jitgemm

    assert "torch" not in sys.modules
    import torch

    warnings.simplefilter("ignore")  # Dynamo reports graph breaks
    rng = np.random.default_rng(0)
    x, codes = rng.standard_normal((2, 4, 4), np.float32), rng.integers(0, 16, (4, 4), np.uint8)
    tensor, scale = torch.from_numpy(x), np.ones((1, 4), np.float32)
    calls = {
        "batch_matmul": lambda a: jitgemm.batch_matmul(a, a),
        "gemm": lambda a: jitgemm.gemm(a, a, a, alpha=0.375),
        "gemm with a new alpha": lambda a: jitgemm.gemm(a, x, 1.5, alpha=1.625, dtype=np.float32),
        "einsum": lambda a: jitgemm.einsum("bij,bjk->bik", a, a),
        "multi_dot": lambda a: jitgemm.multi_dot([a, a, a]),
        "gather_matmul": lambda a: jitgemm.gather_matmul(a, a, [1, 0]),
        "grouped_matmul": lambda a: jitgemm.grouped_matmul(a[0], a, [1, 3]),
        "attention": lambda a: jitgemm.attention(a, a, a),
        "pack": lambda a: x @ jitgemm.pack(a),
        "unpack": lambda a: jitgemm.pack(a).unpack(),
        "pack_quantized": lambda a: jitgemm.pack_quantized(codes, scale, bits=4, block_size=16).unpack(),
        "plan": lambda a: jitgemm.plan(a, a)(a, a, alpha=2.5),
        "describe": lambda a: jitgemm.describe(a, a).batch_indices()[0],
        "vectorize": jitgemm.vectorize("(n,n)->(n)")(lambda a: np.sum(a @ a, 0)),
        "linalg": lambda a: jitgemm.linalg.det(a.reshape(8, 2, 2)),
        "matmul_integer": lambda a: jitgemm.matmul_integer(codes, codes, 3),
        "qlinear_matmul": lambda a: jitgemm.qlinear_matmul(codes, 0.5, 3, codes, 0.25, 1),
    }
    mismatches = []
    for name, call in calls.items():
        actual = torch.compile(lambda a, call=call: torch.as_tensor(call(a + 1)) * 2, backend="eager")(tensor)
        if not np.array_equal(actual.numpy(), call(tensor + 1) * 2):
            mismatches.append(name)
        traced_files = {code().co_filename for code in torch._dynamo.convert_frame.input_codes.seen if code()}
        mismatches += [file for file in traced_files if file.startswith(jitgemm.__path__[0])]
        torch.compiler.reset()
    return mismatches


@pytest.mark.skipif(find_spec("torch") is None, reason="needs PyTorch")
def test_first_calls_inside_torch_compile_run_untraced():
    assert run_in_subprocess(call_inside_torch_compile) == []
