"""Intrinsics on structs. They are callable from compiled code only."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeVar

from jitgemm.jit.builder import ScalarEmitter, StructProxy, Value, make_intrinsic
from jitgemm.jit.structs import WORD, CType, Struct, emit_alloca, emit_assignment, get_field_offset

if TYPE_CHECKING:
    StructT = TypeVar("StructT", bound=Struct)

    def stack_allocate(cls: type[StructT]) -> StructT: ...
    def cast_to_struct(cls: type[StructT], address: int) -> StructT: ...
    def get_address(struct: Struct | Sequence[object]) -> int: ...
    def get_field_address(struct: Struct, name: str) -> int: ...
    def copy_struct(target: StructT, source: StructT) -> None: ...
else:

    @make_intrinsic
    def stack_allocate(e: ScalarEmitter, cls: CType) -> StructProxy:
        """Return an uninitialized struct that is valid until the calling function returns."""
        return StructProxy(e, cls, emit_alloca(e, cls))

    @make_intrinsic
    def cast_to_struct(e: ScalarEmitter, cls: CType, address: Value) -> StructProxy:
        """Return the struct at `address`, which must be aligned to a word."""
        return StructProxy(e, cls, e.inttoptr(address, WORD.as_pointer()))

    @make_intrinsic
    def get_address(e: ScalarEmitter, struct: StructProxy) -> Value:
        """Return the address of a struct or of an array field."""
        return e.ptrtoint(struct.struct_pointer, WORD)

    @make_intrinsic
    def get_field_address(e: ScalarEmitter, struct: StructProxy, name: str) -> Value:
        return e.offset_address(e.ptrtoint(struct.struct_pointer, WORD), get_field_offset(struct.struct_class, name))

    @make_intrinsic
    def copy_struct(e: ScalarEmitter, target: StructProxy, source: StructProxy) -> None:
        """Copy all fields of `source` to `target`, which has the same class and may overlap it."""
        emit_assignment(e, target.struct_class, target.struct_pointer, source.struct_pointer)
