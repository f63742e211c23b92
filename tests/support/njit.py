"""Comparisons of an `@njit` function with the same function when Python runs it."""

import numpy as np
import pytest

from tests.support.reference import assert_bitwise_equal


def assert_same_as_python(function, *args):
    """Compare the compiled and the interpreted `function`. Each gets its own copy of the arrays, and may modify it."""
    copies = [x.copy("K") if isinstance(x, np.ndarray) else x for x in args]
    result, expected = function(*args), function.py_func(*copies)
    assert np.isscalar(result) == np.isscalar(expected)
    assert_bitwise_equal(result, expected)
    return result


def assert_same_error(error_type, function, *args):
    with pytest.raises(error_type) as python_error:
        function.py_func(*args)
    with pytest.raises(error_type) as compiled_error:
        function(*args)
    assert str(compiled_error.value) == str(python_error.value)
