"""`einsum` against `np.einsum`. Values are integral, so that every summation order gives the same result."""

from string import ascii_letters

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jitgemm
from jitgemm import einsum, pack
from tests.support.chains import record_chains
from tests.support.contractions import draw_contraction
from tests.support.memory import measure_peak_bytes
from tests.support.operands import (
    HALF_DTYPES,
    KERNEL_DTYPES,
    LAYOUTS,
    assert_still_poisoned,
    make_byte_swapped_copy,
    make_exact_array,
    make_poisoned_array,
    make_random_array,
)
from tests.support.reference import assert_bitwise_equal


def assert_matches_numpy(subscripts, a, b, out_layout="contiguous"):
    expected, result = np.einsum(subscripts, a, b), einsum(subscripts, a, b)
    np.testing.assert_array_equal(result, expected, strict=True)
    assert isinstance(result, np.generic) if expected.ndim == 0 else result.flags.c_contiguous
    out = LAYOUTS[out_layout](make_poisoned_array(expected.shape, expected.dtype))
    assert einsum(subscripts, a, b, out=out) is out
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize(("lengths", "max_label_count"), [([2, 3, 4, 5, 1, 0], 4), ([17, 2, 9, 3], 3)])
@settings(max_examples=300)
@given(data=st.data(), layouts=st.tuples(*[st.sampled_from(list(LAYOUTS))] * 3))
def test_generated_subscripts(lengths, max_label_count, data, layouts):
    (subscripts, *shapes), rng = data.draw(draw_contraction(lengths, max_label_count, 2)), np.random.default_rng(0)
    a, b = (LAYOUTS[name](make_exact_array(rng, shape, float)) for shape, name in zip(shapes, layouts, strict=False))
    assert_matches_numpy(subscripts, a, b, layouts[2])


@pytest.mark.parametrize(
    "subscripts",
    [
        "bij,bjk->bik",
        "bij,bjk->bki",
        "bihj,bkhj->bhik",
        "bhik,bkhj->bihj",
        "ijk,kjl->il",
        "ibj,jkh->kbih",
        "bi,ijk->kbj",
        "bij,bij->b",
        "bi,bj->bij",
        "ij,ij->ij",
        "iij,jk->ki",
        "ijb,jkh->ik",
        "ij, jk -> ik",
        "kj,ji",
    ],
)
def test_common_subscripts_with_full_tiles(rng, subscripts):
    sizes = {"b": 5, "h": 3, "i": 37, "j": 20, "k": 50, "l": 18}
    a, b = (make_exact_array(rng, [sizes[x] for x in term.strip()]) for term in subscripts.split("->")[0].split(","))
    assert_matches_numpy(subscripts, a, b)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
@pytest.mark.parametrize("subscripts", ["bij,bjk->bik", "bij,bjk->k"])
def test_every_dtype(rng, subscripts, dtype):
    a, b = make_exact_array(rng, (3, 9, 30), dtype), make_exact_array(rng, (3, 30, 17), dtype)
    reference_dtype = np.float64 if dtype in HALF_DTYPES else dtype
    expected = np.einsum(subscripts, a.astype(reference_dtype), b.astype(reference_dtype)).astype(dtype)
    np.testing.assert_array_equal(einsum(subscripts, a, b), expected, strict=True)


@pytest.mark.parametrize("subscripts", ["ij,jk->ik", "ij,jk->ki", "ij,jk->k"])
def test_promotion_and_dtype(rng, subscripts):
    a, b = make_exact_array(rng, (9, 30), np.int8), make_exact_array(rng, (30, 17), np.float32)
    assert_matches_numpy(subscripts, a, b)
    assert_matches_numpy(subscripts, make_byte_swapped_copy(b.T), b)
    assert_matches_numpy(subscripts, a.astype(np.longdouble), b)
    assert_bitwise_equal(einsum(subscripts, a, a.T, dtype=np.int32), np.einsum(subscripts, a, a.T, dtype=np.int32))


@pytest.mark.parametrize("subscripts", ["ij,jk->ik", "ij,jk->k"])
def test_out_does_not_widen_compute_dtype(subscripts):
    for dtype, value in [(np.int8, 100), (np.float16, 1 + 2**-10)]:
        a = np.full((3, 3), value, dtype)
        expected = einsum(subscripts, a, a)
        assert_bitwise_equal(
            einsum(subscripts, a, a, out=make_poisoned_array(expected.shape)), expected.astype(np.float32)
        )


@pytest.mark.parametrize("subscripts", ["ij,jk->ik", "ij,jk->ki", "ij,ij->ji", "ii,jk->kj"])
def test_out_may_be_an_operand(rng, subscripts):
    a = make_exact_array(rng, (20, 20))
    expected = np.einsum(subscripts, a, a)
    np.testing.assert_array_equal(einsum(subscripts, a, a, out=a), expected)


def test_lists_and_scalars():
    assert einsum("i,i", [1, 2], [3, 4]) == 11
    assert einsum(",i", 2.0, [3.0, 4.0]).tolist() == [6, 8]


@pytest.mark.parametrize(
    ("subscripts", "a_shape", "b_shape", "message"),
    [
        ("ij,jk->ik", (2, 3), (4, 2), "label 'j' has size 3 in a .* but 4 in b"),
        ("...j,...j", (2, 3), (4, 3), r"a batch axis has size 2"),
        ("ii,ij->ij", (2, 3), (2, 2), "'i' is repeated in a with sizes 2 and 3"),
        ("ijk,jk->ik", (2, 2), (2, 2), r"'ijk' do not match a, which has 2 axes"),
        ("ij,j->ij", (2, 2), (2, 2), "'j' do not match b"),
        ("ij,jk->iz", (2, 2), (2, 2), "label 'z' is in no operand"),
        ("ij,jk->ii", (2, 2), (2, 2), "repeats the label 'i'"),
        ("...j,jk->k", (2, 2), (2, 2), r"needs a '\.\.\.'"),
        ("i1,1k->ik", (2, 2), (2, 2), "contain '1'"),
        ("i..,jk->ik", (2, 2), (2, 2), r"contain '\.'"),
        ("...i...,jk", (2, 2), (2, 2), r"contain '\.'"),
        ("ij,jk->i->k", (2, 2), (2, 2), "contain '-'"),
        ("ij->ij", (2, 2), (2, 2), "operands, but 2 were given"),
        ("ij,jk,kl->il", (2, 2), (2, 2), "operands, but 2 were given"),
        ("ij,jk->ik", (3, 2), (2, 2), r"out has shape \(2, 2\), but the result has shape \(3, 2\)"),
    ],
)
def test_error_names_invalid_subscripts_and_sizes(subscripts, a_shape, b_shape, message):
    out = make_poisoned_array((2, 2))
    with pytest.raises(ValueError, match=message):
        einsum(subscripts, np.ones(a_shape, np.float32), np.ones(b_shape, np.float32), out=out)
    assert_still_poisoned(out)


def test_error_names_invalid_argument():
    a = np.ones((2, 2))
    for error_type, message, call in [
        (ValueError, "operands, but was given 0", lambda: einsum("")),
        (ValueError, "read-only", lambda: einsum("ij,jk", a, a, out=np.frombuffer(bytes(32)).reshape(2, 2))),
        (TypeError, "subscripts must be a string", lambda: einsum(a, 1)),
        (TypeError, "Packed", lambda: einsum("ij,jk", a, pack(a))),
        (TypeError, "b is a masked array", lambda: einsum("ij,jk", a, np.ma.array(a))),
        (TypeError, "cannot cast a", lambda: einsum("ij,jk", a, a, dtype=int)),
        (TypeError, "out's dtype", lambda: einsum("ij,jk", a, a, out=a.astype(int))),
    ]:
        with pytest.raises(error_type, match=message):
            call()


@pytest.mark.parametrize("subscripts", ["ij,jk->k", "ij,jk->jk"])
def test_label_of_one_operand_uses_blocked_summation(subscripts):
    a, b = np.full((2**20, 2), 0.1, np.float32), np.ones((2, 2), np.float32)
    np.testing.assert_allclose(einsum(subscripts, a, b), np.einsum(subscripts, a, b, dtype=float), rtol=3e-5)


def test_empty_reduction_is_zero_with_infinite_operand():
    assert einsum("ij,k->k", np.ones((0, 2)), [np.inf, 1]).tolist() == [0, 0]


@pytest.mark.parametrize("subscripts", ["bij,ij->b", "bij,bij->b", "ij,bij->b"])
def test_copy_does_not_expand_broadcast_operand(rng, subscripts):
    matrix = make_exact_array(rng, (16, 16), np.float32)[:, :15]
    shapes = {"bij": (50_000, 16, 15), "ij": (16, 15)}
    operands = [np.broadcast_to(matrix, shapes[term]) for term in subscripts.partition("->")[0].split(",")]
    peak_bytes = measure_peak_bytes(lambda: einsum(subscripts, *operands))
    result = einsum(subscripts, *operands)
    assert peak_bytes < 2 * result.nbytes
    assert_bitwise_equal(result, np.full(50_000, (matrix**2).sum()))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64])
def test_large_operands_with_non_adjacent_contracted_axes(rng, dtype, layout):
    a, b = make_exact_array(rng, (7, 31, 6, 29), dtype), make_exact_array(rng, (29, 13, 31, 3), dtype)
    assert_matches_numpy("aibj,jcid->abcd", LAYOUTS[layout](a), LAYOUTS[layout](b), layout)


def make_operands(rng, subscripts, sizes, dtype=float, make_array=make_exact_array):
    return [make_array(rng, [sizes[x] for x in term], dtype) for term in subscripts.partition("->")[0].split(",")]


@pytest.mark.parametrize("operand_count", [1, 3, 5])
@settings(max_examples=200)
@given(data=st.data(), optimize=st.booleans())
def test_generated_subscripts_with_any_operand_count(operand_count, data, optimize):
    subscripts, *shapes = data.draw(draw_contraction([2, 3, 5, 2, 3, 1, 0], 4, operand_count))
    rng, layouts = np.random.default_rng(0), st.sampled_from([*LAYOUTS.values(), make_byte_swapped_copy])
    operands = [make_exact_array(rng, shape, float) for shape in shapes]
    expected = np.einsum(subscripts, *operands)
    operands = [data.draw(layouts)(x) for x in operands]
    result = einsum(subscripts, *operands, optimize=optimize)
    np.testing.assert_array_equal(result, expected, strict=True)
    assert not any(np.shares_memory(result, x) for x in operands)
    out = data.draw(layouts)(make_poisoned_array(expected.shape, float))
    np.testing.assert_array_equal(einsum(subscripts, *operands, out=out, optimize=optimize), expected)


@pytest.mark.parametrize("subscripts", ["ab,bc,cd,da", "aa->", "aa->a", "ab->ba", "abc->", "a,b,c", "ab,ab,ab->b"])
@pytest.mark.parametrize(
    "dtype", [np.float64, np.complex64, np.int8, bool, np.longdouble, object, *HALF_DTYPES], ids=str
)
def test_dtypes_with_any_operand_count(rng, subscripts, dtype):
    """The sums exceed the precision of a half type, so they must be rounded once."""
    operands = make_operands(rng, subscripts, dict.fromkeys("abcd", 5), np.int8 if dtype is object else dtype)
    operands = [x.astype(dtype) for x in operands]
    expected = np.einsum(subscripts, *(x.astype(float) if dtype in HALF_DTYPES else x for x in operands))
    result = einsum(subscripts, *operands)
    np.testing.assert_array_equal(result, expected.astype(dtype) if dtype in HALF_DTYPES else expected, strict=True)
    assert not any(np.shares_memory(result, x) for x in operands)
    assert np.ndim(result) == 0 or result.flags.c_contiguous


def test_half_intermediates_do_not_overflow():
    large, small = np.full((2, 2), 256, np.float16), np.full((2, 2), 2**-10, np.float16)
    assert_bitwise_equal(einsum("ab,bc,cd", large, large, small, optimize=False), large)


def test_operands_and_out_without_a_kernel():
    a = np.ones((2, 2), np.longdouble)
    assert_bitwise_equal(einsum("ab,bc,cd", a, a, a, dtype=float), np.full((2, 2), 4.0))
    assert einsum("ab,bc,cd", *[a.astype(float)] * 3, out=a.astype(object)).tolist() == [[4, 4], [4, 4]]


@pytest.mark.parametrize(
    "optimize",
    [
        *(True, False, None, "greedy", "optimal", ("greedy", 1000)),
        ["einsum_path", (2, 3), (0, 1), (0, 1)],
        ["einsum_path", (0, 2), (0,), (2, 1, 0)],
        ("einsum_path", [0, 1, 2, 3]),
    ],
    ids=str,
)
def test_every_form_of_optimize(rng, optimize):
    subscripts = "zab,bc,zcd,de->zea"
    operands = make_operands(rng, subscripts, dict(zip("zabcde", range(2, 8), strict=True)))
    np.testing.assert_array_equal(einsum(subscripts, *operands, optimize=optimize), np.einsum(subscripts, *operands))


def test_explicit_path_sets_the_order():
    operands = np.array([[1e200]]), np.array([[1e200]]), np.array([[1e-200]])
    assert np.isinf(einsum("ab,bc,cd", *operands, optimize=["einsum_path", (0, 1), (0, 1)]))
    assert np.isfinite(einsum("ab,bc,cd", *operands, optimize=["einsum_path", (1, 2), (0, 1)]))


@pytest.mark.parametrize(
    ("optimize", "error_type"),
    [
        ("fastest", ValueError),
        (3, TypeError),
        (["einsum_path", (0, 1)], ValueError),
        (["einsum_path", (0, 3), (0, 1)], ValueError),
        (["einsum_path", (0, 0), (0, 1)], ValueError),
    ],
)
def test_error_names_invalid_optimize(optimize, error_type):
    with pytest.raises(error_type, match="optimize"):
        einsum("a,a,a", [1.0], [1.0], [1.0], optimize=optimize)


@pytest.mark.parametrize("optimize", [True, "optimal"])
def test_sixty_operands_find_an_order(rng, optimize):
    """An exhaustive search would not finish, and neither would a sum over all labels at once."""
    terms = [ascii_letters[index] + ascii_letters[(index + 1) % 52] for index in range(52)]
    terms += ["".join(rng.choice(list(ascii_letters), 2, replace=False)) for _ in range(8)]
    assert einsum(",".join(terms) + "->", *[np.ones((2, 2))] * 60, optimize=optimize) == 2.0**52


def test_operand_count_limit():
    assert einsum(",".join("a" * 64), *[np.full(2, 2.0)] * 64) == 2.0**65
    with pytest.raises(ValueError, match="1 to 64 operands, but was given 65"):
        einsum(",".join("a" * 65), *[np.ones(2)] * 65)


@pytest.mark.parametrize(
    "subscripts",
    ["zab,zbc,zcd->zad", "abz,bcz,cdz->adz", "za,ab,zb->z", "zab,bc,cd,zde->aze", "yzab,zbc,yc->yza", "zaa,zbc,zc->bz"],
)
@pytest.mark.parametrize("batch_size", [20_011, 16_384])
def test_large_batch_runs_in_blocks(rng, monkeypatch, subscripts, batch_size):
    chains, sizes = record_chains(monkeypatch), {"z": batch_size, "y": 2, "a": 3, "b": 4, "c": 5, "d": 2, "e": 3}
    operands = make_operands(rng, subscripts, sizes)
    expected = np.einsum(subscripts, *operands, optimize=True)
    np.testing.assert_array_equal(einsum(subscripts, *operands), expected, strict=True)
    out = LAYOUTS["reversed"](make_poisoned_array(expected.shape, float))
    np.testing.assert_array_equal(einsum(subscripts, *operands, out=out), expected)
    assert chains
    assert all(chain.block_count > 1 and chain.shared_bytes + chain.private_bytes < 2**18 for chain in chains)


@pytest.mark.parametrize(
    ("subscripts", "batch_size", "size"),
    [("zab,zbc,zcd->zad", 30_001, 4), ("zab,bc,zcd->ad", 500, 16), ("ab,bc,cd", 1, 300)],
)
def test_bits_are_independent_of_thread_count(rng, subscripts, batch_size, size):
    sizes = {"z": batch_size, **dict.fromkeys("abcd", size)}
    operands = make_operands(rng, subscripts, sizes, np.float32, make_random_array)
    result = einsum(subscripts, *operands)
    jitgemm.set_num_threads(1)
    assert_bitwise_equal(einsum(subscripts, *operands), result)
    expected = np.einsum(subscripts, *(x.astype(float) for x in operands), optimize=True)
    np.testing.assert_allclose(result, expected, rtol=0, atol=1e-5 * abs(expected).max())


@pytest.mark.parametrize("subscripts", ["zab->zba", "zab,zbc,zcd->zad"])
@pytest.mark.parametrize("convert", [np.asarray, memoryview])
def test_out_may_overlap_an_operand_of_a_blocked_chain(rng, subscripts, convert):
    a = make_exact_array(rng, (10_001, 3, 3), float)
    operand_count = subscripts.count(",") + 1
    expected = np.einsum(subscripts, *[a.copy()] * operand_count)
    np.testing.assert_array_equal(einsum(subscripts, *[convert(a)] * operand_count, out=a[::-1]), expected)


@pytest.mark.parametrize("subscripts", ["ij->i", "ij->j", "ij->"])
@pytest.mark.parametrize("dtype", ["float32", "complex64", ">c16"])
def test_complex_sum_keeps_an_infinity(subscripts, dtype):
    x = np.array([[np.inf, 1, 2], [3, 4, 5]], dtype)
    expected = np.einsum(subscripts, x, dtype=np.complex128)
    np.testing.assert_array_equal(einsum(subscripts, x, dtype=np.complex128), expected, strict=True)


@pytest.mark.parametrize("subscripts", ["zab,zbc,zcd->ad", "za,zab,zb->"])
def test_summed_batch_has_no_full_size_intermediate(rng, monkeypatch, subscripts):
    chains, sizes = record_chains(monkeypatch), {"z": 100_003, **dict.fromkeys("abcd", 3)}
    operands = make_operands(rng, subscripts, sizes)
    np.testing.assert_array_equal(einsum(subscripts, *operands), np.einsum(subscripts, *operands), strict=True)
    assert max(chain.shared_bytes + chain.private_bytes for chain in chains) < 2**19
