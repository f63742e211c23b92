"""Scalar operations and control flow over llvmlite's IR builder, and the intrinsics that are made of them.

By convention `e` is the emitter. An address is a 64-bit integer (a word), not an LLVM pointer.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from llvmlite import ir

from jitgemm.jit.structs import WORD, CType, emit_alloca, emit_assignment, emit_field_pointer

I32 = ir.IntType(32)

Value: TypeAlias = ir.Value
WordLike: TypeAlias = ir.Value | int  # a word, or a constant that is known during code generation
LoopBody: TypeAlias = Callable[[Value, list[Value]], list[Value]]  # (index, state) -> next state
FieldConstants: TypeAlias = Sequence[tuple[str, int]]  # (dotted field path, value)


def as_word(value: WordLike) -> Value:
    return WORD(value) if isinstance(value, int) else value


class ScalarEmitter(ir.IRBuilder):
    """An IR builder with word arithmetic, memory access by address, and structured control flow."""

    def call_external(self, name: str, return_type: ir.Type, *args: Value) -> Value:
        """Call the function or LLVM intrinsic `name`, declaring it on first use."""
        function_type = ir.FunctionType(return_type, [arg.type for arg in args])
        function = self.module.globals.get(name) or ir.Function(self.module, function_type, name)
        return self.call(function, args)

    def offset_address(self, address: Value, index: WordLike, stride: WordLike = 1) -> Value:
        """Return `address + index * stride`."""
        return self.add(address, self.mul(as_word(index), as_word(stride)))

    def compare(self, lhs: WordLike, predicate: str, rhs: WordLike) -> Value:
        """Compare two signed words. `predicate` is an operator such as "<=" or "!="."""
        return self.icmp_signed(predicate, as_word(lhs), as_word(rhs))

    def smin(self, lhs: WordLike, rhs: WordLike) -> Value:
        return self.select(self.compare(lhs, "<", rhs), as_word(lhs), as_word(rhs))

    def smax(self, lhs: WordLike, rhs: WordLike) -> Value:
        return self.select(self.compare(lhs, ">", rhs), as_word(lhs), as_word(rhs))

    def load_unaligned(self, address: Value, value_type: ir.Type) -> Value:
        return self.load(self.inttoptr(address, value_type.as_pointer()), align=1)

    def store_unaligned(self, address: Value, value: Value) -> None:
        self.store(value, self.inttoptr(address, value.type.as_pointer()), align=1)

    def prefetch(self, address: Value, locality: int = 3) -> None:
        """Prefetch for reading. `locality` ranges from 0 (non-temporal) to 3 (keep in every cache level)."""
        pointer = self.inttoptr(address, WORD.as_pointer())
        self.call_external("llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(locality), I32(1))

    def make_opaque(self, address: Value) -> Value:
        """Return `address` through an optimization barrier.

        Without it, loop strength reduction spends a register on each address that is derived from this one.
        """
        return self.asm(ir.FunctionType(WORD, [WORD]), "", "=r,0", [address], side_effect=True)

    def outline_function(self, emit: Callable[..., None], *structs: StructProxy) -> None:
        """Emit `emit(e, *structs)` as a non-inlined function, so that it gets its own register allocation.

        The function receives local copies of `structs`.
        """
        function_type = ir.FunctionType(ir.VoidType(), [struct.struct_pointer.type for struct in structs])
        function = ir.Function(self.module, function_type, self.module.get_unique_name("outlined"))
        function.linkage = "internal"
        function.attributes.add("noinline")
        e = type(self)(function.append_basic_block())
        parameters = zip(structs, function.args, strict=True)
        emit(e, *(StructProxy(e, struct.struct_class, pointer).copy_to_stack() for struct, pointer in parameters))
        e.ret_void()
        self.call(function, [struct.struct_pointer for struct in structs])

    def emit_conditional(
        self, condition: Value, emit_true: Callable[[], Value], emit_false: Callable[[], Value]
    ) -> Value:
        """Emit a conditional expression. Unlike `select`, it evaluates only the branch that is taken."""
        incoming = []
        with self.if_else(condition) as branches:
            for branch, emit in zip(branches, (emit_true, emit_false), strict=True):
                with branch:
                    incoming.append((emit(), self.block))
        result = self.phi(incoming[0][0].type)
        for value, block in incoming:
            result.add_incoming(value, block)
        return result

    @contextmanager
    def emit_case(self, condition: Value, exit_block: ir.Block) -> Iterator[None]:
        """Emit one branch of an if-elif chain whose branches rejoin at `exit_block`."""
        with self.if_then(condition):
            yield
            self.branch(exit_block)

    def switch_on_power_of_two(self, count: Value, max_size: int, min_size: int, emit: Callable[[int], None]) -> None:
        """Run the code of `emit(size)` for the largest power of two `size <= count` in [min_size, max_size].

        Both limits are powers of two, and `count >= min_size`.
        """
        exit_block = self.append_basic_block("switch.exit")
        size = max_size
        while size > min_size:
            with self.emit_case(self.compare(count, ">=", size), exit_block):
                emit(size)
            size //= 2
        emit(min_size)
        self.branch(exit_block)
        self.position_at_end(exit_block)

    def emit_loop(self, trip_count: Value, state: list[Value], body: LoopBody, unroll_count: int = 1) -> list[Value]:
        """Emit `for index in range(trip_count): state = body(index, state)`, and return the final state.

        The state is carried in phi nodes, so it stays in registers.
        """
        entry_block = self.block
        body_block, exit_block = self.append_basic_block("loop.body"), self.append_basic_block("loop.exit")
        self.cbranch(self.compare(trip_count, ">", 0), body_block, exit_block)
        self.position_at_end(body_block)
        index, *carried_state = (self.phi(value.type) for value in (WORD(0), *state))
        next_state = body(index, carried_state)
        next_index = self.add(index, WORD(1), flags=["nsw"])
        latch_block = self.block
        back_edge = self.cbranch(self.compare(next_index, "<", trip_count), body_block, exit_block)
        back_edge.set_metadata("llvm.loop", self._make_unroll_metadata(unroll_count))
        self.position_at_end(exit_block)
        final_state = [self.phi(value.type) for value in state]
        phis = [index, *carried_state, *final_state]
        entry_values = [WORD(0), *state, *state]
        latch_values = [next_index, *next_state, *next_state]
        for phi, entry_value, latch_value in zip(phis, entry_values, latch_values, strict=True):
            phi.add_incoming(entry_value, entry_block)
            phi.add_incoming(latch_value, latch_block)
        return final_state

    def _make_unroll_metadata(self, unroll_count: int) -> ir.MDValue:
        hint = self.module.add_metadata(["llvm.loop.unroll.count", I32(unroll_count)])
        loop_id = ir.MDValue(self.module, [], name=str(len(self.module.metadata)))
        loop_id.operands = (loop_id, hint)  # LLVM requires a loop ID to refer to itself
        return loop_id


class StructProxy:
    """A struct during code generation. Reading a word field emits a load; a nested struct gives another proxy."""

    def __init__(self, e: ScalarEmitter, struct_class: CType, struct_pointer: Value) -> None:
        self._emitter, self.struct_class, self.struct_pointer = e, struct_class, struct_pointer

    def __getattr__(self, name: str) -> Any:
        ctype, pointer = emit_field_pointer(self._emitter, self.struct_class, self.struct_pointer, name)
        return self._emitter.load(pointer) if ctype is ctypes.c_int64 else StructProxy(self._emitter, ctype, pointer)

    def copy_to_stack(self) -> StructProxy:
        """Return a local copy. No store can alias it, so LLVM keeps its fields in registers."""
        pointer = emit_alloca(self._emitter, self.struct_class)
        emit_assignment(self._emitter, self.struct_class, pointer, self.struct_pointer)
        return StructProxy(self._emitter, self.struct_class, pointer)

    def bind_constants(self, constants: FieldConstants) -> StructProxy:
        """Return a local copy in which the fields named in `constants` are compile-time constants."""
        copy = self.copy_to_stack()
        for path, value in constants:
            ctype, pointer = copy.struct_class, copy.struct_pointer
            for name in path.split("."):
                ctype, pointer = emit_field_pointer(self._emitter, ctype, pointer, name)
            self._emitter.store(WORD(value), pointer)
        return copy


class Intrinsic:
    def __init__(self, emit: Callable[..., Value | StructProxy | None]) -> None:
        self.emit = emit
        self.__name__ = emit.__name__

    def __call__(self, *args: object) -> Any:
        raise TypeError(f"{self.__name__} can be called from compiled code only")


def make_intrinsic(emit: Callable[..., Value | StructProxy | None]) -> Callable[..., Any]:
    """Make `emit(e, *args)` callable from `jitable` code as `f(*args)`. Its IR is emitted at each call site.

    `e` is an instance of the `ScalarEmitter` class that its annotation names. Each argument is a word, a struct, a
    struct's class or a constant string. The return annotation is None, `Value` for a word, or `StructProxy` for a
    struct of the first argument's class.
    """
    return Intrinsic(emit)
