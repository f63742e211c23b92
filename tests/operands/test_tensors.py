"""PyTorch and JAX tensors, and other array containers, as operands."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import jitgemm
from jitgemm import batch_matmul, gemm, qlinear_matmul
from jitgemm.operands.convert import as_array
from tests.support.memory import measure_peak_bytes
from tests.support.operands import KERNEL_DTYPES, make_exact_array
from tests.support.reference import assert_bitwise_equal, assert_matmul_close, assert_matmul_exact


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def jax():
    module = pytest.importorskip("jax")
    with module.default_device(module.devices("cpu")[0]), module.enable_x64():
        yield module


def as_tensor(torch, values):
    is_bfloat16 = values.dtype == bfloat16
    return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16) if is_bfloat16 else torch.from_numpy(values)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
def test_torch_tensors_are_not_copied(torch, rng, dtype):
    values = make_exact_array(rng, (3, 6, 8), dtype)
    tensor = as_tensor(torch, values)[1:, ::2].transpose(1, 2)
    view = as_array("a", tensor)
    assert view.ctypes.data == tensor.data_ptr()
    assert_bitwise_equal(view, values[1:, ::2].mT)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
def test_jax_arrays_are_not_copied(jax, rng, dtype):
    values = make_exact_array(rng, (3, 6, 8), dtype)
    array = jax.numpy.array(values)
    view = as_array("a", array)
    assert view.ctypes.data == array.unsafe_buffer_pointer()
    assert_bitwise_equal(view, values)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_tensor_operands_return_ndarrays(torch, jax, rng, dtype):
    a, b, c = (make_exact_array(rng, shape, dtype) for shape in [(3, 5, 20), (20, 4), (4,)])
    for convert in (lambda x: as_tensor(torch, x), jax.numpy.array):
        x, y, z = map(convert, (a, b, c))
        for result in (batch_matmul(x, y), batch_matmul(x, jitgemm.pack(y)), jitgemm.einsum("bij,jk->bik", x, y)):
            assert (type(result), result.dtype) == (np.ndarray, dtype)
            assert_matmul_exact(result, a, b)
        assert_matmul_close(gemm(x, y, z, alpha=convert(np.array(2, np.float32))), a, b, c, alpha=2)


def test_an_expanded_tensor_is_not_copied(torch):
    a, b = torch.ones(1, 1).expand(2000, 2000), torch.ones(2000)
    peak_bytes = measure_peak_bytes(lambda: batch_matmul(a, b))
    result = batch_matmul(a, b)
    assert (result == 2000).all()
    assert peak_bytes < 100_000


def test_lazy_conjugation_and_negation_are_applied(torch, rng):
    a = make_exact_array(rng, (4, 4), np.complex64)
    conjugate = torch.from_numpy(a).conj()
    assert conjugate.is_conj()
    assert conjugate.imag.is_neg()
    assert_matmul_exact(batch_matmul(conjugate, a), a.conj(), a)
    assert_matmul_exact(batch_matmul(conjugate.imag, a.real), -a.imag, a.real)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_tensor_that_requires_gradients_is_rejected(torch, dtype):
    weight = torch.nn.Parameter(torch.ones(2, 2, dtype=getattr(torch, dtype)))
    with pytest.raises(TypeError, match="b needs gradients"):
        batch_matmul(weight.detach(), weight)
    with torch.no_grad():
        assert (batch_matmul(weight, weight) == 2).all()


def test_unsupported_torch_tensors_are_rejected(torch):
    a = torch.ones(2, 2)
    for tensor, message in [
        (a.to("meta"), "b is on device meta"),
        (a.to_sparse(), "b is a sparse"),
        (torch.nested.nested_tensor([a[0], a[1]], layout=torch.jagged), "b is a sparse or nested"),
        (a.to(torch.float8_e4m3fn), "b is a tensor of torch.float8_e4m3fn"),
    ]:
        with pytest.raises(TypeError, match=message):
            batch_matmul(a, tensor)
    with pytest.raises(TypeError, match="out must be a NumPy array, not Tensor"):
        batch_matmul(a, a, out=a)


def test_unsupported_jax_values_are_rejected(jax, monkeypatch):
    from jax.experimental import sparse

    a = jax.numpy.ones((2, 2))
    with pytest.raises(TypeError, match="b is a sparse"):
        batch_matmul(a, sparse.BCOO.fromdense(a))
    with pytest.raises(TypeError, match="a is being traced by JAX"):
        jax.jit(batch_matmul)(a, a)

    class Gpu:
        platform = "gpu"

        def __str__(self):
            return "cuda:0"

    monkeypatch.setattr(type(a), "devices", lambda self: {Gpu()})
    with pytest.raises(TypeError, match="a is on device cuda:0"):
        batch_matmul(a, a)


class DLPackArray:
    """An array that implements only the DLPack protocol."""

    def __init__(self, values, device):
        self.values, self.device = values, device

    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)

    def __dlpack_device__(self):
        return {"cpu": 1, "cuda": 2}[self.device], 0


def test_other_dlpack_arrays(rng):
    a = make_exact_array(rng, (4, 4))
    assert np.shares_memory(as_array("a", DLPackArray(a, "cpu")), a)
    assert_matmul_exact(batch_matmul(DLPackArray(a, "cpu"), a), a, a)
    with pytest.raises(TypeError, match="a is on device cuda"):
        batch_matmul(DLPackArray(a, "cuda"), a)


def test_integer_tensor_is_rejected_as_bias(torch):
    a = np.ones((2, 2), np.uint8)
    with pytest.raises(TypeError, match="bias must hold floats"):
        qlinear_matmul(a, 1.0, 0, a, 1.0, 0, bias=torch.tensor([100, 200]))
