"""C structs that Python and compiled code read and write with the same attribute syntax.

A `Struct` subclass declares its fields as annotations:

    int, bool, IntEnum, IntFlag       a 64-bit word, read as int64; `int` also holds addresses
    a Struct subclass                 a nested struct
    Annotated[list[item], length]     an inline array, without bounds checks in compiled code

In compiled code a struct value is a pointer: binding it to a variable aliases it, and assigning it to a field copies.
"""

from __future__ import annotations

import ctypes
import inspect
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias, get_args, get_origin

from llvmlite import ir

WORD = ir.IntType(64)
WORD_BYTES = 8

CType: TypeAlias = type[Any]  # ctypes.c_int64, a Struct subclass, or a ctypes array of either


class _StructMeta(type(ctypes.Structure)):  # type: ignore[misc]
    def __init__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, object]) -> None:
        super().__init__(name, bases, namespace)
        if annotations := inspect.get_annotations(cls, eval_str=True):
            cls._fields_ = [(field, _get_ctype(annotation)) for field, annotation in annotations.items()]


def _get_ctype(annotation: type) -> CType:
    if get_origin(annotation) is Annotated:
        list_type, length = get_args(annotation)
        return _get_ctype(get_args(list_type)[0]) * length
    return ctypes.c_int64 if issubclass(annotation, int) else annotation


if TYPE_CHECKING:
    Struct = ctypes.Structure
else:

    class Struct(ctypes.Structure, metaclass=_StructMeta):
        """Base class of the structs."""


def get_field_offset(cls: type[Struct], name: str) -> int:
    """Return the offset in bytes of field `name`. Not callable from compiled code."""
    return getattr(cls, name).offset


def emit_field_pointer(builder: ir.IRBuilder, cls: CType, struct: ir.Value, name: str) -> tuple[CType, ir.Value]:
    """Return the C type of field `name` and a pointer to it."""
    word_offset = WORD(get_field_offset(cls, name) // WORD_BYTES)
    return dict(cls._fields_)[name], builder.gep(struct, [word_offset], inbounds=True)


def emit_assignment(builder: ir.IRBuilder, ctype: CType, pointer: ir.Value, value: ir.Value) -> None:
    """Store the word `value`, or copy the struct that it points to, as ctypes does."""
    if ctype is ctypes.c_int64:
        builder.store(value, pointer)
    else:
        memmove = builder.module.declare_intrinsic("llvm.memmove", [pointer.type, value.type, WORD])
        builder.call(memmove, [pointer, value, WORD(ctypes.sizeof(ctype)), ir.IntType(1)(0)])


def emit_alloca(builder: ir.IRBuilder, ctype: CType) -> ir.Value:
    """Allocate a struct in the entry block, so that the stack does not grow inside a loop."""
    with builder.goto_entry_block():
        return builder.alloca(WORD, ctypes.sizeof(ctype) // WORD_BYTES)
