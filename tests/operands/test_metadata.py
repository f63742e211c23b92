"""A unit, a mask or a tangent is never dropped, whichever argument carries it."""

import ctypes
from collections import deque
from collections.abc import Sequence
from fractions import Fraction

import dask.array as da
import numpy as np
import pandas as pd
import pint
import pytest
import xarray as xr
from astropy import units
from astropy.table import Column
from astropy.utils.masked import Masked

from jitgemm import batch_matmul, describe, einsum, gemm, matmul_integer, pack, plan, qlinear_matmul
from jitgemm.operands.convert import as_array

ONES, CODES = np.ones((2, 2)), np.ones((2, 2), np.uint8)


class InstanceUnitArray(np.ndarray):
    """Stores its unit in the instance's `__dict__`, as unyt does."""

    def __array_finalize__(self, source):
        self.units = "km"


class MaskedVariable:
    """Converts to a masked array, as a netCDF variable does."""

    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return np.ma.array(self.values, mask=True)


WRAPPERS = {
    "astropy": (lambda x: units.Quantity(x, "km"), "has the unit 'km'"),
    "scaled dimensionless": (lambda x: units.Quantity(x, "km/m"), "has the unit 'km / m'"),
    "pint": (lambda x: pint.Quantity(x, "km"), "has the unit 'kilometer'"),
    "instance attribute": (lambda x: x.view(InstanceUnitArray), "has the unit 'km'"),
    "pint in xarray": (lambda x: xr.DataArray(pint.Quantity(x, "km")), "has the unit 'kilometer'"),
    "numpy.ma": (lambda x: np.ma.array(x, mask=True), "is a masked array"),
    "astropy Masked": (lambda x: Masked(x, True), "is a masked array"),
}
CALLS = [
    ("a", lambda x: batch_matmul(x, ONES)),
    ("b", lambda x: batch_matmul(ONES, x)),
    ("c", lambda x: gemm(ONES, ONES, x)),
    ("b", pack),
    ("a", lambda x: plan(x, ONES)),
    ("a", lambda x: describe(x, ONES)),
    ("", lambda x: einsum("ij,jk", ONES, x)),
    ("a", lambda x: matmul_integer(x, CODES)),
    ("a_zero_point", lambda x: matmul_integer(CODES, CODES, x)),
    ("b_scale", lambda x: qlinear_matmul(CODES, 1.0, 0, CODES, x, 0)),
    ("bias", lambda x: qlinear_matmul(CODES, 1.0, 0, CODES, 1.0, 0, bias=x)),
]


@pytest.mark.parametrize(("wrap", "message"), WRAPPERS.values(), ids=WRAPPERS)
def test_units_and_masks_are_rejected_in_every_argument(wrap, message):
    scalar = wrap(np.array(1.0))
    for name, call in CALLS:
        for operand in (wrap(ONES), [ONES[0], wrap(ONES[0])], [[1.0, 1.0], (1.0, scalar)], deque([wrap(ONES[0])])):
            with pytest.raises(TypeError, match=f"{name} {message}"):
                call(operand)
    for name in ("alpha", "beta"):
        with pytest.raises(TypeError, match=f"{name} {message}"):
            gemm(ONES, ONES, ONES, **{name: scalar})
    out = np.zeros((2, 2))
    batch_matmul(ONES, ONES, out.copy())  # the signature of a plain out is now cached
    with pytest.raises(TypeError, match=f"out ({message}|must be a NumPy array)"):
        batch_matmul(ONES, ONES, wrap(out))
    assert not out.any()


@pytest.mark.parametrize(
    "operand", [[1.0, np.ma.masked], MaskedVariable(ONES), [da.ma.masked_less(da.ones(2), 0)]], ids=type
)
def test_indirect_masks_are_rejected(operand):
    with pytest.raises(TypeError, match="a is a masked array"):
        batch_matmul(operand, ONES)


@pytest.mark.parametrize(
    "operand",
    [
        units.Quantity([1.0, 2.0]),
        Column([1.0, 2.0]),
        pd.Series([1.0, 2.0], ["unit", "mask"]),
        pd.DataFrame({"unit": [1.0], "units": [2.0]}),
        xr.DataArray([1.0, 2.0], attrs={"units": "km"}),
        [Fraction(1), np.float32(2)],
    ],
    ids=type,
)
def test_arrays_without_a_unit_or_mask_are_accepted(operand):
    assert as_array("a", operand).ravel().tolist() == [1, 2]


def test_a_list_that_contains_itself_is_rejected():
    cyclic = []
    cyclic.append(cyclic)
    with pytest.raises(ValueError, match="a is not an array"):
        as_array("a", cyclic)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_tangents_are_rejected():
    torch = pytest.importorskip("torch")
    primal = torch.ones(2, 2, dtype=torch.float64)
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(primal, primal)
        for name, call in CALLS:
            for operand in (dual, [primal[0], dual[0]]):
                with pytest.raises(TypeError, match=f"{name} is a dual tensor"):
                    call(operand)
        with pytest.raises(TypeError, match="alpha is a dual tensor"):
            gemm(ONES, ONES, alpha=dual[0, 0])
        assert (batch_matmul(primal, dual.detach()) == 2).all()
    with pytest.raises(TypeError, match="a is a dual tensor"):
        torch.func.jvp(lambda x: batch_matmul(x, ONES), (primal,), (primal,))


def test_a_dlpack_dtype_that_numpy_lacks_is_a_type_error():
    torch = pytest.importorskip("torch")
    tensor = torch.ones(2, 2, dtype=torch.bfloat16)

    class DLPackArray:
        def __dlpack__(self, **options):
            return tensor.__dlpack__(**options)

    with pytest.raises(TypeError, match=r"b is a DLPack array that NumPy cannot view: .*dtype"):
        batch_matmul(ONES, DLPackArray())


def test_sequence_with_a_buffer_is_viewed_without_iteration():
    @Sequence.register
    class TypedMemoryView(ctypes.c_double * 3 * 2):
        """Cython's memoryview is such a sequence."""

        def __iter__(self):
            pytest.fail("iterated")

    view = TypedMemoryView()
    as_array("a", view)[1, 2] = 5
    assert view[1][2] == 5
