"""The compiler of `jitable` functions: what it rejects, its results against Python's, and the checked mode."""

import ctypes
import random
import re
import runpy
import textwrap

import pytest
from numba import TypingError

from jitgemm.jit.checks import enable_checks
from jitgemm.jit.compiler import KernelSpec, load_function
from jitgemm.jit.subset import SubsetError

HEADER = """\
from enum import IntEnum
from jitgemm.jit.compiler import jitable
class Color(IntEnum):
    RED = 3
def undecorated(x):
    return x
@jitable
def order_pair(x, y):
    return (x, y) if x < y else (y, x)
@jitable
def function(x, y):
"""
FIRST_BODY_LINE = HEADER.count("\n") + 1
MIN_WORD, MAX_WORD = -(2**63), 2**63 - 1


@pytest.fixture
def define_function(tmp_path, monkeypatch):
    """Returns `function(x, y)` for a body. The cache key covers only jitgemm's source, so the cache is a new one."""
    monkeypatch.setenv("JITGEMM_CACHE_DIR", str(tmp_path / "cache"))

    def define(body):
        (path := tmp_path / "program.py").write_text(HEADER + textwrap.indent(body, "    "))
        return runpy.run_path(str(path), run_name=__name__)["function"]

    return define


def compile_function(function):
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(load_function(KernelSpec(function)))


@pytest.mark.parametrize(
    ("statement", "construct"),
    [
        ("x = x ** 2", "the operator **"),
        ("x **= 2", "the operator **"),
        ("x = x / y", "the operator /"),
        ("x = x @ y", "the operator matmul"),
        ("x = +x", "the operator +"),
        ("x = x in (1, 2)", "the operator in"),
        ("x = x is y", "the operator is"),
        ("x = x > 0.5", "the value 0.5"),
        ("x = x + 1j", "the value 1j"),
        ("x = x & 0x8000000000000000", f"the value {2**63}"),
        ("x = (1, 2.5)[x]", "the value 2.5"),
        ("x = float(x)", "the value <class 'float'>"),
        ("x = undecorated(x)", "the value <function undecorated"),
        ("x = order_pair(x, y=y)[0]", "keyword or starred arguments"),
        ("x = order_pair(*(x, y))[0]", "keyword or starred arguments"),
        ("x = [x, y][0]", "an expression of the kind build_list"),
        ("x = {x: y}[x]", "an expression of the kind build_map"),
        ("x = (lambda: 1)()", "the value <code object"),
        ("x = (x, y) == (y, x)", "an operator on a value of type"),
        ("x = ~(x > y)", "the operator ~ on a bool"),
        ("raise ValueError", "the value <class 'ValueError'>"),
    ],
)
def test_rejection_names_file_and_line(define_function, statement, construct):
    function = define_function(f"y += 1\n{statement}\nreturn x")
    message = f"program.py:{FIRST_BODY_LINE + 1}: jitable code cannot use {construct}"
    with pytest.raises(SubsetError, match=re.escape(message)):
        compile_function(function)


@pytest.mark.parametrize("statement", ["x = x + 'text'", "x = x.missing", "x = (x, y) if x else y"])
def test_type_error_names_file_and_line(define_function, statement):
    with pytest.raises(TypingError, match=rf"program.py \({FIRST_BODY_LINE}\)"):
        compile_function(define_function(f"{statement}\nreturn x"))


def generate_expression(rng, depth):
    """Return an expression of x, y and z that meets the operators' preconditions. Some subexpressions are bools."""
    if depth == 0:
        return rng.choice(["x", "y", "z", "x", "y", "z", "Color.RED", "True", str(rng.randint(-9, 9))])
    a, b, c = (generate_expression(rng, rng.randrange(depth)) for _ in range(3))
    comparison = rng.choice(["<", "<=", "==", "!=", ">", ">="])
    forms = [
        *(f"{a} {operator} {b}" for operator in "+-*&|^"),
        *(f"abs({a}) {operator} (abs({b}) + 1)" for operator in ("//", "%")),
        *(f"{a} {operator} ({b} & 7)" for operator in ("<<", ">>")),
        *(f"{a} {operator} {b}" for operator in ("and", "or", comparison)),
        *(f"{function}({a}, {b}, {c})" for function in ("min", "max")),
        *(f"{function}({a})" for function in ("-", "not ", "bool", "abs")),
        f"~({a} + 0)",
        f"{a} {comparison} {b} < {c}",
        f"{a} if {b} else {c}",
        f"order_pair({a}, {b})[{rng.randrange(2)}]",
    ]
    return f"({rng.choice(forms)})"


def generate_block(rng, depth, is_in_loop=False):
    """Return statements that keep x, y and z within 9 bits, so that no expression overflows."""
    statements = []
    for _ in range(3):
        target, other = rng.sample("xyz", 2)
        value = generate_expression(rng, 2)
        forms = [f"{target} = ({value} & 255) - 128"] * 2
        forms += [f"{target} ^= {value} & 63", f"{target}, {other} = order_pair({other}, {target})"]
        forms += [f"if {value}:\n    {keyword}" for keyword in ("break", "continue") if is_in_loop]
        if depth:
            first, second, body = (
                textwrap.indent(generate_block(rng, depth - 1, x), "    ") for x in (is_in_loop, is_in_loop, True)
            )
            index = f"index_{depth}"
            step = rng.choice([-3, -1, 1, 2])
            forms += [
                f"if {value}:\n{first}\nelse:\n{second}",
                f"for {index} in range({target} & 7, {other} & 7, {step}):\n    checksum += {index}\n{body}",
                f"{index} = {value} & 3\nwhile {index} > 0:\n    {index} -= 1\n{body}",
            ]
        statements += [rng.choice(forms), f"checksum = (checksum * 31 + {target}) & 0xFFFFFFFF"]
    return "\n".join(statements)


@pytest.mark.parametrize("seed", range(16))
def test_random_program_gives_the_results_of_python(define_function, seed):
    rng = random.Random(seed)
    function = define_function(f"z = 1\nchecksum = 0\n{generate_block(rng, 2)}\nreturn checksum")
    arguments = [(rng.randint(-limit, limit), rng.randint(-limit, limit)) for limit in (2, 127) for _ in range(100)]
    expected = [function(*pair) for pair in arguments]
    compiled = compile_function(function)
    assert [compiled(*pair) for pair in arguments] == expected
    if seed % 4 == 0:
        with enable_checks():
            checked = compile_function(function)
            assert [checked(*pair) for pair in arguments] == expected


@pytest.mark.parametrize(
    "expression",
    [
        *(f"x {operator} y" for operator in "+-*"),
        *(f"x {operator} (y & 63)" for operator in ("<<", ">>")),
        *(f"(x & {MAX_WORD}) {operator} max(y, 1)" for operator in ("//", "%")),
        "-x",
        "min(x, y) ^ (x < y)",
        "-(x > y)",
        "abs(x > y) + min(x > 0, y > 0)",
        "(x > 0) + (y > 0) - ((x > 0) << (y > 0))",
    ],
)
def test_operators_wrap_to_a_signed_word(define_function, expression):
    function = define_function(f"return {expression}")
    compiled = compile_function(function)
    words = [MIN_WORD, MIN_WORD + 1, -(2**32), -1, 0, 1, 63, 2**31, 2**32 + 1, MAX_WORD]
    for x in words:
        assert [compiled(x, y) for y in words] == [ctypes.c_int64(function(x, y)).value for y in words]


@pytest.mark.parametrize(
    ("statement", "invalid_arguments", "reason"),
    [
        ("assert x > 0", [(0, 2)], "assertion failed"),
        ("assert x", [(0, 2)], "assertion failed"),
        ("assert not x < 0, 'a message'", [(-1, 2)], "assertion failed"),
        ("assert x > 0, (x + 1, y)", [(0, 2)], "assertion failed"),
        ("assert x > 0 and y > 0", [(0, 2), (8, 0)], "assertion failed"),
        ("assert x < 0 or y > 0", [(0, 0)], "assertion failed"),
        ("assert 0 < y < x", [(8, 0), (8, 8)], "assertion failed"),
        ("x //= y", [(-8, 2), (8, -2), (8, 0)], "a dividend is negative, or a divisor is not positive"),
        ("x = x % y", [(-8, 2), (8, -2), (8, 0)], "a dividend is negative, or a divisor is not positive"),
        ("x = x << y", [(1, -1), (1, 64)], "a shift count is not from 0 to 63"),
        ("x >>= y", [(1, -1), (1, 64)], "a shift count is not from 0 to 63"),
    ],
)
def test_checked_mode_reports_file_and_line(define_function, statement, invalid_arguments, reason):
    function = define_function(f"{statement}\nreturn x")
    with enable_checks():
        checked = compile_function(function)
        assert checked(8, 2) == function(8, 2)
    for arguments in invalid_arguments:
        with pytest.raises(AssertionError, match=f"program.py:{FIRST_BODY_LINE}: {reason}"), enable_checks():
            checked(*arguments)


def test_unchecked_function_ignores_assertions(define_function):
    function = define_function("assert x > 0\nreturn x + y")
    unchecked = compile_function(function)
    with enable_checks():
        compile_function(function)
        assert unchecked(-1, 5) == compile_function(function)(1, 3) == 4
