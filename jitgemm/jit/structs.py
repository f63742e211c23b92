"""C structs that Python and compiled code read and write with the same attribute syntax.

A `Struct` subclass declares its fields as annotations:

    int, bool, IntEnum, IntFlag       a 64-bit word, read as int64; `int` also holds addresses
    a Struct subclass                 a nested struct
    Annotated[list[item], length]     an inline array, without bounds checks in compiled code

In compiled code a struct value is a pointer: binding it to a variable aliases it, and assigning it to a field copies.
"""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias, TypeVar, get_args, get_origin, get_type_hints

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.imputils import lower_builtin, lower_getattr_generic, lower_setattr_generic
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, Signature, infer_getattr, infer_global
from numba.extending import intrinsic, models, register_model, typeof_impl

WORD = ir.IntType(64)
WORD_BYTES = 8

CType: TypeAlias = type[Any]  # ctypes.c_int64, a Struct subclass, or a ctypes array of either


class _StructMeta(type(ctypes.Structure)):  # type: ignore[misc]
    def __init__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, object]) -> None:
        super().__init__(name, bases, namespace)
        if annotations := get_type_hints(cls, include_extras=True):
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


class StructPointer(types.Type):
    """The Numba type of a pointer to a struct or to an array field."""

    def __init__(self, ctype: CType) -> None:
        self.ctype = ctype
        self.is_array = issubclass(ctype, ctypes.Array)
        named = ctype._type_ if self.is_array else ctype
        super().__init__(f"{named.__module__}.{named.__name__}{'[]' * self.is_array}")


def _get_numba_type(ctype: CType) -> types.Type:
    return types.int64 if ctype is ctypes.c_int64 else StructPointer(ctype)


@register_model(StructPointer)
class _StructPointerModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, numba_type: StructPointer) -> None:
        super().__init__(manager, numba_type, WORD.as_pointer())


@typeof_impl.register(_StructMeta)
def _typeof_struct_class(cls: CType, _: object) -> types.Type:
    return types.TypeRef(StructPointer(cls))


def get_field_offset(cls: type[Struct], name: str) -> int:
    """Return the offset in bytes of field `name`. Not callable from compiled code."""
    return getattr(cls, name).offset


def emit_field_pointer(builder: ir.IRBuilder, cls: CType, struct: ir.Value, name: str) -> tuple[CType, ir.Value]:
    """Return the C type of field `name` and a pointer to it."""
    word_offset = WORD(get_field_offset(cls, name) // WORD_BYTES)
    return dict(cls._fields_)[name], builder.gep(struct, [word_offset], inbounds=True)


def _emit_item_pointer(
    builder: ir.IRBuilder, array_type: StructPointer, array: ir.Value, index: ir.Value
) -> tuple[CType, ir.Value]:
    item_ctype = array_type.ctype._type_
    word_offset = builder.mul(index, WORD(ctypes.sizeof(item_ctype) // WORD_BYTES))
    return item_ctype, builder.gep(array, [word_offset], inbounds=True)


def _emit_read(builder: ir.IRBuilder, ctype: CType, pointer: ir.Value) -> ir.Value:
    return builder.load(pointer) if ctype is ctypes.c_int64 else pointer


def emit_assignment(builder: ir.IRBuilder, ctype: CType, pointer: ir.Value, value: ir.Value) -> None:
    """Store the word `value`, or copy the struct that it points to, as ctypes does."""
    if ctype is ctypes.c_int64:
        builder.store(value, pointer)
    else:
        cgutils.raw_memmove(builder, pointer, value, WORD(ctypes.sizeof(ctype)), 1)


def emit_alloca(builder: ir.IRBuilder, ctype: CType) -> ir.Value:
    """Allocate a struct in the entry block, so that the stack does not grow inside a loop."""
    with builder.goto_entry_block():
        return builder.alloca(WORD, ctypes.sizeof(ctype) // WORD_BYTES)


@infer_getattr
class _FieldTemplate(AttributeTemplate):
    key = StructPointer

    def generic_resolve(self, struct_type: StructPointer, name: str) -> types.Type | None:
        ctype = dict(getattr(struct_type.ctype, "_fields_", ())).get(name)
        return None if ctype is None else _get_numba_type(ctype)


@lower_getattr_generic(StructPointer)
def _lower_getattr(
    context: BaseContext, builder: ir.IRBuilder, struct_type: StructPointer, struct: ir.Value, name: str
) -> ir.Value:
    return _emit_read(builder, *emit_field_pointer(builder, struct_type.ctype, struct, name))


@lower_setattr_generic(StructPointer)
def _lower_setattr(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value], name: str
) -> None:
    ctype, pointer = emit_field_pointer(builder, signature.args[0].ctype, args[0], name)
    emit_assignment(builder, ctype, pointer, context.cast(builder, args[1], signature.args[1], _get_numba_type(ctype)))


@infer_global(operator.getitem)
class _GetItemTemplate(AbstractTemplate):
    def generic(self, args: Sequence[types.Type], _: object) -> Signature | None:
        if isinstance(args[0], StructPointer) and args[0].is_array:
            return _get_numba_type(args[0].ctype._type_)(args[0], types.int64)
        return None


@infer_global(operator.setitem)
class _SetItemTemplate(AbstractTemplate):
    def generic(self, args: Sequence[types.Type], _: object) -> Signature | None:
        if isinstance(args[0], StructPointer) and args[0].is_array:
            return types.none(args[0], types.int64, _get_numba_type(args[0].ctype._type_))
        return None


@lower_builtin(operator.getitem, StructPointer, types.int64)
def _lower_getitem(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]) -> ir.Value:
    return _emit_read(builder, *_emit_item_pointer(builder, signature.args[0], *args))


@lower_builtin(operator.setitem, StructPointer, types.int64, types.Any)
def _lower_setitem(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]) -> ir.Value:
    ctype, pointer = _emit_item_pointer(builder, signature.args[0], args[0], args[1])
    emit_assignment(builder, ctype, pointer, args[2])
    return context.get_dummy_value()


# These are callable from compiled code only.
if TYPE_CHECKING:
    StructT = TypeVar("StructT", bound=Struct)

    def stack_allocate(cls: type[StructT]) -> StructT: ...
    def cast_to_struct(cls: type[StructT], address: int) -> StructT: ...
    def get_address(struct: Struct | Sequence[object]) -> int: ...
    def get_field_address(struct: Struct, name: str) -> int: ...

    def copy_struct(target: StructT, source: StructT) -> None: ...

else:

    @intrinsic
    def stack_allocate(typing_context, cls):
        """Return an uninitialized struct that is valid until the calling function returns."""
        struct_type = cls.instance_type
        return struct_type(cls), lambda context, builder, signature, args: emit_alloca(builder, struct_type.ctype)

    @intrinsic
    def cast_to_struct(typing_context, cls, address):
        """Return the struct at `address`, which must be aligned to a word."""
        signature = cls.instance_type(cls, types.int64)
        return signature, lambda context, builder, signature, args: builder.inttoptr(args[1], WORD.as_pointer())

    @intrinsic
    def get_address(typing_context, struct):
        """Return the address of a struct or of an array field."""
        return types.int64(struct), lambda context, builder, signature, args: builder.ptrtoint(args[0], WORD)

    @intrinsic
    def get_field_address(typing_context, struct, name):
        """Return the address of the field `name`, which must be a constant."""
        offset = WORD(get_field_offset(struct.ctype, name.literal_value))
        return types.int64(struct, name), lambda _, builder, __, args: builder.add(
            builder.ptrtoint(args[0], WORD), offset
        )

    @intrinsic
    def copy_struct(typing_context, target, source):
        """Copy all fields of `source` to `target`, which has the same type and may overlap it."""
        signature = types.none(target, target)
        return signature, lambda context, builder, signature, args: emit_assignment(builder, target.ctype, *args)
