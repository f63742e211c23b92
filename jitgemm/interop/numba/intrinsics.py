"""Intrinsics for the caller's side of a call from `@njit` code: they store Numba's values in structs."""

from __future__ import annotations

import ctypes
from collections.abc import Callable

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.imputils import impl_ret_borrowed
from numba.core.typing import Signature
from numba.extending import intrinsic

from jitgemm.interop.numba.abi import Array
from jitgemm.jit.builder import Value
from jitgemm.jit.numba_types import TypedIntrinsic
from jitgemm.jit.structs import WORD, WORD_BYTES, emit_alloca, emit_field_pointer


@intrinsic
def borrow_array(typing_context: object, value: types.Type) -> TypedIntrinsic:
    """Return an array without its meminfo, valid until the function returns, or any other value unchanged.

    Reference counting is atomic, and would take longer than a small matmul.
    """

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[Value]) -> Value:
        if not isinstance(value, types.Array):
            return impl_ret_borrowed(context, builder, value, args[0])
        array = context.make_array(value)(context, builder, args[0])
        array.meminfo = array.meminfo.type(None)
        return array._getvalue()

    return value(value), generate


@intrinsic
def get_meminfo_address(typing_context: object, value: types.Type) -> TypedIntrinsic:
    """Return the address of an array's meminfo, or 0 for any other value."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[Value]) -> Value:
        if not isinstance(value, types.Array):
            return WORD(0)
        return builder.ptrtoint(context.make_array(value)(context, builder, args[0]).meminfo, WORD)

    return types.int64(value), generate


@intrinsic
def restore_meminfo(typing_context: object, value: types.Type, meminfo_address: types.Type) -> TypedIntrinsic:
    """Undo `borrow_array`. If the caller discards the result, Numba prunes the incref and the decref."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[Value]) -> Value:
        array = context.make_array(value)(context, builder, args[0])
        array.meminfo = builder.inttoptr(args[1], array.meminfo.type)
        return impl_ret_borrowed(context, builder, value, array._getvalue())

    return value(value, types.int64), generate


def _emit_store_array(
    context: BaseContext, builder: ir.IRBuilder, struct: Value, array_type: types.Array, array: Value
) -> None:
    value = context.make_array(array_type)(context, builder, array)
    rank = array_type.ndim
    fields = {"data": [builder.ptrtoint(value.data, WORD)], "ndim": [WORD(rank)], "itemsize": [value.itemsize]}
    fields |= {name: cgutils.unpack_tuple(builder, getattr(value, name), rank) for name in ("shape", "strides")}
    for name, elements in fields.items():
        _, field_pointer = emit_field_pointer(builder, Array, struct, name)
        for index, element in enumerate(elements):
            builder.store(element, builder.gep(field_pointer, [WORD(index)]))


@intrinsic
def store_array(typing_context: object, struct: types.Type, array: types.Type) -> TypedIntrinsic:
    """Fill an `Array` struct."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[Value]) -> None:
        _emit_store_array(context, builder, args[0], array, args[1])

    return types.none(struct, array), generate


@intrinsic
def store_inputs(typing_context: object, arrays: types.Type, scalars_address: types.Type) -> TypedIntrinsic:
    """Return the address of an `Array` struct for each array of a tuple, and one for the scalars.

    They are valid until the function returns.
    """

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[Value]) -> Value:
        structs = emit_alloca(builder, Array * (len(arrays) + 1))
        for index, array in enumerate(cgutils.unpack_tuple(builder, args[0], len(arrays))):
            struct = builder.gep(structs, [WORD(index * ctypes.sizeof(Array) // WORD_BYTES)])
            _emit_store_array(context, builder, struct, arrays[index], array)
        struct = builder.gep(structs, [WORD(len(arrays) * ctypes.sizeof(Array) // WORD_BYTES)])
        for name, value in (("data", args[1]), ("ndim", WORD(0)), ("itemsize", WORD(0))):
            builder.store(value, emit_field_pointer(builder, Array, struct, name)[1])
        return builder.ptrtoint(structs, WORD)

    return types.int64(arrays, types.int64), generate


@intrinsic
def keep_alive(typing_context: object, value: types.Type) -> TypedIntrinsic:
    """Numba releases an array after its last use. This is a use, for one whose address is in a struct."""
    return types.none(value), lambda context, builder, signature, args: context.get_dummy_value()


def make_tuple_reader(length: int) -> Callable[[object], tuple[int, ...]]:
    """Return an intrinsic that reads the first `length` elements of an array field as a tuple."""

    @intrinsic
    def read_tuple(typing_context: object, elements: types.Type) -> TypedIntrinsic:
        result = types.Tuple([types.int64] * length)

        def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[Value]) -> Value:
            return context.make_tuple(
                builder, result, [builder.load(builder.gep(args[0], [WORD(i)])) for i in range(length)]
            )

        return result(elements), generate

    return read_tuple


@intrinsic
def store_scalar(typing_context: object, struct: types.Type, number: types.Type) -> TypedIntrinsic:
    """Fill the fields real and imag with the bits of two float64."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[Value]) -> None:
        wide_type = types.complex128 if isinstance(number, types.Complex) else types.float64
        value = context.cast(builder, context.cast(builder, args[1], number, wide_type), wide_type, types.complex128)
        for name in ("real", "imag"):
            part = getattr(context.make_complex(builder, types.complex128, value), name)
            builder.store(builder.bitcast(part, WORD), emit_field_pointer(builder, struct.ctype, args[0], name)[1])

    return types.none(struct, number), generate
