"""What a vectorized function may contain, against `np.vectorize`."""

import math
import operator

import numpy as np
import pytest
from numpy import array as unpatched_array

import jitgemm
from jitgemm.targets import CPU_TARGETS
from tests.support.dispatcher import use_cpu_target
from tests.support.vectorized import make_values

CONSTANT = np.arange(9.0).reshape(3, 3) / 8
INNER = jitgemm.vectorize("(n),()->(n),()")(lambda x, s: (operator.imul(x, s), x.sum()))

# Of matrices a and b of shape (3, 3), and vectors x and y of shape (3,). Each is one case of one program.
EXPRESSIONS = """
    a + x, 2 - a, -x, +x, a * y[0], x / y, 1 / x, x * 10**20 / 10**20, x * 1j, CONSTANT * a, x + [1, 2, y[0]]
    x**0, x**1, x**2, x**5, x**-3, abs(x) ** 0.5, abs(x) ** y, 2**x, (x + 0j) ** 1.5, x ** np.arange(3)
    x.real // y.real, x.real % y.real, x.real % -0.25, divmod(7, x.real)
    x < y, x <= x, x > 0, 0.5 >= x, x == x[0], x != x[0], x.real + 1j < x, (x > 0) + (y > 0), (x > 0) * y
    (x > 0) & (y > 0), (x > 0) | True, (x > 0) ^ (y > 0), ~(x > 0), np.logical_not(x), (a > 0) @ (x > 0)
    a @ b, a @ x, x @ a, x @ y, CONSTANT @ x, np.stack([a, b]) @ x, a[:, :0] @ x[:0], np.matmul(x[None], a)
    a.T, np.stack([a, b]).mT, a.conj(), x.real, x.imag, a.reshape(-1), a.reshape((1, 9), order="F"), a.flatten("F")
    a[1], a[::-1, 1:], a[[0, 2], [1, 1]], a[..., None, 0], a[np.eye(3, dtype=bool)], x[-1], list(a), x[np.int8(1)]
    np.dot(a, x), np.dot(x, 2), np.dot(x, np.stack([a, b])), np.dot(a[:1], np.stack([a, b])), a.dot(b)
    np.vecdot(a, y), np.vecdot(a, b, axis=0), np.outer(x, y[:2]), np.cross(x, y), np.cross(a, [0, 0, 1], axis=0)
    np.einsum("ij,j", a, x), np.einsum("ii", a), np.einsum("ii->i", a), np.einsum("ij->j", a), np.einsum(a, [1, 0])
    np.einsum("i,ij,j", x, a, y), np.einsum("...i,...i", a, x[None]), np.einsum(",i", x[0], y), np.einsum("i,j->", x, y)
    np.einsum("i,ij,j", x, a, y, optimize=["einsum_path", (0, 1, 2)]), np.einsum("i,i", x[:1], y)
    np.trace(a), a.trace(1), np.diagonal(a, -1), np.diag(x, 1), np.diag(a), np.tril(a), np.triu(a, 1)
    np.sum(a), a.sum(0), a.sum((0, 1), keepdims=True), x[:0].sum(), x[0].sum(), sum(x), np.prod(a, -1), x[:0].prod()
    np.min(a), a.max(axis=1), a.mean(0), (a > 0).any(0), np.all(x > 0), np.minimum(x, y), np.maximum(x, 0)
    np.stack([x, y], 1), np.stack([x[0], 1]), np.concatenate([x, [1]]), np.concatenate([a, b], None), np.vstack([a, x])
    np.zeros_like(x), np.zeros_like(x, shape=(2, 1)), np.ones_like(x, complex), np.full_like(x, y[0]), np.eye(2)
    np.where(x > 0, x, y), np.where(x[0] > 0, a, 1), np.where(x > 0, 1.0, 2j), np.where([True, False, True], x, 0)
    abs(x), np.sqrt(x * x), np.exp(x), np.log(x * x), np.sin(x), np.cos(x), np.arctan2(x.real, y.real), np.square(x)
    np.clip(x.real, -0.5, None), np.sign(x.real), np.floor(x.real), np.tanh(x.real), np.hypot(x.real, 2)
    np.isnan(x), np.isfinite(x), x.astype(complex), np.roll(x, 1), x.repeat(2), np.broadcast_to(x, (2, 3))
    np.linalg.norm(a), np.linalg.norm(x, 1), np.linalg.norm(x, 3), np.linalg.norm(x, 0), np.linalg.norm(x, -np.inf)
    np.linalg.norm(a, 1), np.linalg.norm(a, np.inf), np.linalg.norm(a, axis=0, keepdims=True), np.linalg.norm(a, "fro")
    np.array([[x[0], -x[1]], [1, 0]]).real, np.asarray([x, y]) @ a, np.array(x, ndmin=2), unpatched_array(list(x)) @ a
    np.linalg.solve(a[:2, :2], x[:2]), jitgemm.linalg.solve(a[:1, :1], [x[0]]), np.linalg.solve(np.eye(2), a[:2])
    np.linalg.inv(np.array([[2, x[0]], [0, 1]])), jitgemm.linalg.det(a[:, :1, None]), np.linalg.det(a[:0, :0])
    np.linalg.slogdet(a[:2, :2]).sign, jitgemm.linalg.cholesky(a[:2] @ a[:2].conj().T, upper=True)
    np.linalg.eigvalsh(a[:2, :2], "U"), abs(jitgemm.linalg.eigh(a[:2, :2]).eigenvectors), np.linalg.inv(a[:0, :0])
    INNER(x, y[0])[0], INNER(a, y)[1], INNER([x[0], 1], 2)[0], x, np.size(a) * x, len(x) * x if np.ndim(x) else y
"""
if hasattr(np, "matvec"):
    EXPRESSIONS += "np.matvec(a, x), np.matvec(a, b[:2]), np.vecmat(x, a)"


def assert_matches_numpy(function, signature, operands, tolerance):
    """The reference computes in double precision."""
    results = jitgemm.vectorize(signature)(function)(*operands)
    wide_operands = [x.astype(np.result_type(x, float)) for x in operands]
    expected_results = np.vectorize(function, signature=signature)(*wide_operands)
    for result, expected in zip(results, expected_results, strict=True):
        assert result.shape == expected.shape
        assert result.dtype.kind == expected.dtype.kind
        assert result.dtype == bool or np.finfo(result.dtype).bits == np.finfo(np.result_type(*operands)).bits
        np.testing.assert_allclose(result, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_supported_expressions(dtype, rng):
    lines = EXPRESSIONS.strip().splitlines()
    operands = [make_values(rng, (7, *shape), dtype) for shape in ((3, 3), (3, 3), (3,), (3,))]
    layouts = []

    def evaluate(a, b, x, y):
        values = [[np.asarray(value) for value in eval(line, globals() | dict(a=a, b=b, x=x, y=y))] for line in lines]  # noqa: C408
        layouts.append([[(value.shape, value.dtype) for value in line] for line in values])
        return np.concatenate([value.ravel() for line in values for value in line])

    signature = "(n,n),(n,n),(n),(n)->(m)"
    result = jitgemm.vectorize(signature)(evaluate)(*operands)
    assert len(layouts) == 1, "NumPy computed an item"
    expected = np.vectorize(evaluate, signature=signature)(*operands)
    start = 0
    for line, layout, expected_layout in zip(lines, *layouts[:2], strict=True):
        assert layout == expected_layout, line
        columns = slice(start, start := start + sum(math.prod(shape) for shape, _ in layout))
        np.testing.assert_allclose(result[:, columns], expected[:, columns], rtol=1e-13, atol=1e-13, err_msg=line)


# Each maps two matrices to one, with a bounded derivative except at discontinuities that random values avoid.
RANDOM_STEPS = [
    lambda a, b: a + b,
    lambda a, b: a - 0.5 * b[0],
    lambda a, b: a * b.conj() / 2,
    lambda a, b: a / (2 + abs(b)),
    lambda a, b: a @ b.T / 2,
    lambda a, b: np.where(a.real > b.real + 0.125, a[::-1], b),
    lambda a, b: np.maximum(a.real, b.imag) + np.min(a.imag),
    lambda a, b: np.sin(a / 2) + np.cos(b.real),
    lambda a, b: np.exp(-abs(a)) * np.log(2 + abs(b)),
    lambda a, b: np.sqrt(1 + abs(a)) - np.arctan2(b.real, 2),
    lambda a, b: np.outer(a[0], b.diagonal()) / 2,
    lambda a, b: np.einsum("ij,kj->ki", a, b) / (1 + np.linalg.norm(a)),
    lambda a, b: np.array([[a.trace(), 1], [b.prod() / 4, a.sum() / 2]]),
    lambda a, b: np.concatenate([a[:1], b[1:]]).reshape(2, 2, order="F"),
    lambda a, b: np.linalg.solve(a @ a.conj().T + 2 * np.eye(2), b),
    lambda a, b: np.linalg.cholesky(a @ a.conj().T + np.eye(2)) - np.linalg.det(b / 8 + np.eye(2)),
    lambda a, b: np.linalg.eigvalsh(a + np.eye(2)) * b / 2,
]


def make_random_function(rng, step_count):
    steps = [(RANDOM_STEPS[rng.integers(len(RANDOM_STEPS))], rng.integers(2 + i)) for i in range(step_count)]

    def compute(*values):
        for step, index in steps:
            values += (step(values[-1], values[index]),)
        return values[-1], sum(values).sum(0), values[-1].real[0, 0] > 0.125

    return compute


@pytest.mark.parametrize("target", CPU_TARGETS)
def test_random_functions(target):
    seed = list(CPU_TARGETS).index(target)
    rng = np.random.default_rng(seed)
    dtype = np.dtype("fdFD"[seed % 4])
    operands = [make_values(rng, shape, dtype) for shape in ((37, 2, 2), (2, 1, 2, 2))]
    with use_cpu_target(target):
        assert_matches_numpy(
            make_random_function(rng, 12), "(n,n),(n,n)->(n,n),(n),()", operands, 64 * np.finfo(dtype).eps
        )


def test_special_values():
    def compute(x, y):
        values = [x / y, x // y, x % y, np.minimum(x, y), np.maximum(x, y), np.sign(x), np.sqrt(x), np.log(x), x**y]
        return np.stack([*values, x < y, x >= y, x != y, np.isfinite(x), np.where(x, 1, 2), x * 0, x + 0], -1)

    values = np.array([0.0, -0.0, 1, -1, 0.25, -4, np.inf, -np.inf, np.nan])
    x, y = np.meshgrid(values, values)
    with np.errstate(all="ignore"):
        expected = compute(x, y)
    np.testing.assert_allclose(jitgemm.vectorize("(),()->(k)")(compute)(x, y), expected, rtol=1e-15)


def test_assignment_views_and_scalars_behave_as_in_numpy(rng):
    def compute(a, x):
        row, element, copy = a[0], a[1, 1], np.array(a)
        alias = element
        row += x
        alias *= 2
        a[1, 1] = 7
        a.T[0] = a[0]
        a[[0, 1]] = a[[1, 0]]
        x[1:] = x[:-1]
        result = np.zeros_like(x, shape=(2, 2))
        result[0] = element, alias
        np.multiply(x, 2, out=result[1])
        result @= a
        return result + copy, x

    operands = [make_values(rng, shape, float) for shape in ((5, 2, 2), (5, 2))]
    copies = [x.copy() for x in operands]
    results = jitgemm.vectorize("(n,n),(n)->(n,n),(n)")(compute)(*operands)
    np.testing.assert_equal(operands, copies)
    for result, expected in zip(results, zip(*map(compute, *copies), strict=True), strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-14)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: 1 if x[0] > 0 else 0, "np.where"),
        (lambda x: max(x), "np.where"),
        (lambda x: x[x > 0], "np.where"),
        (lambda x: operator.setitem(x, x > 0, 0), "np.where"),
        (lambda x: np.sort(x), r"np\.sort .*outside"),
        (lambda x: x.cumsum(), r"np\.cumsum .*outside"),
        (lambda x: np.linalg.svd(x[None]), r"np\.linalg\.svd .*outside"),
        (lambda x: np.arcsinh(x), r"np\.arcsinh .*outside"),
        (lambda x: np.add.accumulate(x), r"np\.add\.accumulate .*loop"),
        (lambda x: np.sum(x, where=True), r"np\.sum .*outside.*where"),
        (lambda x: np.prod(x, initial=2), r"np\.prod .*outside.*initial"),
        (lambda x: np.add(x, 1, where=False), r"np\.add .*outside.*where"),
        (lambda x: np.linalg.norm(x[None], 2), r"np\.linalg\.norm .*outside"),
        (lambda x: np.tanh(x * 1j), r"np\.tanh .*\.real"),
        (lambda x: math.sin(x[0]), "math module"),
        (lambda x: x.astype(int), "int64"),
        (lambda x: x & x, "compare"),
        (lambda x: None, "None"),
        (lambda x: operator.setitem(x, 0, 1j), r"\.real"),
        (lambda x: operator.setitem(np.zeros(3), 0, x[0]), r"np\.zeros\(3\).*np\.zeros_like"),
        (lambda x: operator.setitem(np.zeros(3, complex), 0, x[0]), r"np\.zeros\(3\).*np\.zeros_like"),
        (lambda x: operator.setitem(np.zeros(3), ..., x), r"np\.zeros\(3\).*np\.zeros_like"),
        (lambda x: operator.setitem(np.zeros(3), ..., list(x)), r"np\.zeros\(3\).*np\.zeros_like"),
        (lambda x: operator.iadd(np.zeros(3), x), r"np\.zeros\(3\).*np\.zeros_like"),
    ],
)
def test_untraceable_code_is_a_type_error(function, message):
    with pytest.raises(TypeError, match=message):
        jitgemm.vectorize("(n)->(n)")(function)(np.ones((2, 3)))
    assert np.array is unpatched_array


def test_value_of_another_trace_is_rejected():
    values = []
    function = jitgemm.vectorize("(n)->()")(lambda x: values.append(x[0]) or values[0] + x[0])
    function.trace([np.dtype(float)], [(2,)])
    with pytest.raises(TypeError, match="another call"):
        function(np.ones(3))


@pytest.mark.parametrize(
    ("function", "order"),
    [
        (lambda a: a, 10_000),
        (lambda a: a @ a, 100),
        (lambda a: np.einsum("ij,kl,mn->ijklmn", a, a, a), 30),
        (lambda a: np.broadcast_to(a, (10**5, 10**4)), 1),
        (lambda a: a * np.broadcast_to(1.0, (10**5, 10**4)), 1),
        (lambda a: np.zeros_like(a, shape=(10**5, 10**4)), 1),
    ],
)
def test_long_trace_is_a_value_error(function, order):
    with pytest.raises(ValueError, match=r"50,000 scalar operations.*batch_matmul"):
        jitgemm.vectorize("(n,n)->(j,k)")(function)(np.broadcast_to(1.0, (order, order)))


def test_trace_may_have_30000_operations():
    program = jitgemm.vectorize("(n)->(n,n)")(lambda x: np.outer(x, x)).trace([np.dtype(float)], [(175,)])
    assert len(program.instructions) > 30_000
