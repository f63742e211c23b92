"""Teaches Numba's type inference and lowering about structs and intrinsics."""

from __future__ import annotations

import ctypes
import inspect
import operator
from collections.abc import Callable, Sequence
from types import NoneType
from typing import TypeAlias, TypeVar, get_type_hints

from llvmlite import ir
from numba.core import types
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.imputils import lower_builtin, lower_getattr_generic, lower_setattr_generic
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, Signature, infer_getattr, infer_global
from numba.extending import intrinsic, models, register_model, typeof_impl

from jitgemm.jit.builder import Intrinsic, ScalarEmitter, StructProxy
from jitgemm.jit.structs import WORD, WORD_BYTES, CType, Struct, emit_assignment, emit_field_pointer

T = TypeVar("T")
TypedIntrinsic: TypeAlias = tuple[Signature, Callable[..., ir.Value | None]]  # a call's signature and its emitter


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


@typeof_impl.register(type(Struct))
def _typeof_struct_class(cls: CType, _: object) -> types.Type:
    return types.TypeRef(StructPointer(cls))


def _emit_item_pointer(
    builder: ir.IRBuilder, array_type: StructPointer, array: ir.Value, index: ir.Value
) -> tuple[CType, ir.Value]:
    item_ctype = array_type.ctype._type_
    word_offset = builder.mul(index, WORD(ctypes.sizeof(item_ctype) // WORD_BYTES))
    return item_ctype, builder.gep(array, [word_offset], inbounds=True)


def _emit_read(builder: ir.IRBuilder, ctype: CType, pointer: ir.Value) -> ir.Value:
    return builder.load(pointer) if ctype is ctypes.c_int64 else pointer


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


def type_intrinsic(function: Intrinsic, actual_types: Sequence[types.Type]) -> TypedIntrinsic:
    """Return the signature of a call, and the function that emits it."""
    annotations = get_type_hints(function.emit)
    static_types = (StructPointer, types.TypeRef, types.StringLiteral)
    arg_types = [actual if isinstance(actual, static_types) else types.int64 for actual in actual_types]

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]) -> ir.Value:
        e = annotations["e"](builder.block)
        result = function.emit(e, *(_wrap_argument(e, *pair) for pair in zip(arg_types, values, strict=True)))
        builder.position_at_end(e.block)
        if result is None:
            return context.get_dummy_value()
        return result.struct_pointer if isinstance(result, StructProxy) else result

    return_type: types.Type
    if annotations["return"] is StructProxy:
        return_type = getattr(arg_types[0], "instance_type", arg_types[0])
    else:
        return_type = types.none if annotations["return"] is NoneType else types.int64
    return return_type(*arg_types), generate


def _wrap_argument(e: ScalarEmitter, arg_type: types.Type, value: ir.Value) -> object:
    if isinstance(arg_type, StructPointer):
        return StructProxy(e, arg_type.ctype, value)
    if isinstance(arg_type, types.TypeRef):
        return arg_type.instance_type.ctype
    return arg_type.literal_value if isinstance(arg_type, types.StringLiteral) else value


def export_to_njit(function: Callable[..., T]) -> Callable[..., T]:
    """Return the Numba intrinsic through which ordinary `@njit` code calls the result of `make_intrinsic`."""
    assert isinstance(function, Intrinsic)
    own_intrinsic = function

    def define(typing_context: object, *actual_types: types.Type) -> TypedIntrinsic:
        return type_intrinsic(own_intrinsic, actual_types)

    define.__name__ = function.__name__
    # Numba binds the arguments by this signature; the typing context takes the position of `e`.
    parameters = inspect.signature(function.emit).parameters.values()
    define.__signature__ = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])  # type: ignore[attr-defined]
    return intrinsic(define)
