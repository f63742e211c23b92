"""Emits an `ItemProgram` as vector code in which each lane is one item.

The kernel works on a buffer that holds a block of items, with one row for each element of each operand.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate
from math import prod

import numpy as np
from llvmlite import ir

from jitgemm.codegen.element import Element
from jitgemm.codegen.emitter import Emitter
from jitgemm.codegen.item_program import Instruction, ItemArray, ItemProgram
from jitgemm.jit.builder import I32, Value
from jitgemm.jit.lock import cached_property
from jitgemm.jit.sizes import round_up
from jitgemm.jit.structs import WORD
from jitgemm.targets import CACHE_LINE_BYTES, CpuTarget

_BLOCK_BYTES = 24 << 10  # the buffer should stay in the L1 cache
_MIN_BLOCK_VECTORS, _MAX_BLOCK_VECTORS = 3, 63
_LANE_TYPES = {"f": ir.FloatType(), "d": ir.DoubleType(), "?": ir.IntType(1)}
_COMPARISONS = ("<", "<=", "==")
_BUILDER_METHODS = ("fadd", "fsub", "fmul", "fdiv", "fneg", "and_", "or_", "xor", "not_", "select")
_VECTOR_INTRINSICS = ("fabs", "sqrt", "copysign", "floor", "ceil")


@dataclass(frozen=True)
class ItemKernel:
    target: CpuTarget
    program: ItemProgram

    @cached_property
    def arrays(self) -> list[ItemArray]:
        """The inputs, the results, and last the flag of a suspect item."""
        flag = ItemArray((), np.dtype(bool), ((self.program.is_suspect,),))
        return [*self.program.inputs, *self.program.results, flag]

    @cached_property
    def lane_count(self) -> int:
        has_float64 = any(x.type_character == "d" for x in self.program.instructions.values())
        return self.target.vector_bytes // (8 if has_float64 else 4)

    @cached_property
    def block_size(self) -> int:
        """An odd number of vectors, so that the rows map to different cache sets."""
        vector_count = _BLOCK_BYTES // (self.lane_count * sum(prod(x.shape) * x.dtype.itemsize for x in self.arrays))
        return self.lane_count * (min(max(vector_count, _MIN_BLOCK_VECTORS), _MAX_BLOCK_VECTORS) | 1)

    @cached_property
    def offsets(self) -> list[int]:
        """Of each of `arrays` in the buffer, and then the buffer's size."""
        sizes = (round_up(prod(x.shape) * x.dtype.itemsize * self.block_size, CACHE_LINE_BYTES) for x in self.arrays)
        return list(accumulate(sizes, initial=0))

    def emit_block(self, e: Emitter, buffer: Value, vector_count: Value) -> Value:
        """Run the program on the first `vector_count` vectors of each row. Return whether any item is suspect."""

        def emit_vector(index: Value, state: list[Value]) -> list[Value]:
            emitter = _VectorEmitter(self, e, buffer, e.mul(index, WORD(self.lane_count)))
            return [e.or_(state[0], emitter.emit_program())]

        no_lane = ir.VectorType(ir.IntType(1), self.lane_count)(None)
        return e.zext(_is_any_lane_set(e, e.emit_loop(vector_count, [no_lane], emit_vector)[0]), WORD)


def _is_any_lane_set(e: Emitter, mask: Value) -> Value:
    bits = e.bitcast(mask, ir.IntType(mask.type.count))
    return e.icmp_unsigned("!=", bits, bits.type(0))


class _VectorEmitter:
    """The program for one vector of items. Inputs are loaded and results stored near their use, to spare registers."""

    def __init__(self, kernel: ItemKernel, e: Emitter, buffer: Value, first_item: Value) -> None:
        self._kernel = kernel
        self._e = e
        self._values: dict[int, Value] = {}
        self._loop_blocks: dict[int, tuple[ir.Block, ir.Block]] = {}  # the block before the loop, and its first one
        itemsizes = {x.dtype.itemsize for x in kernel.arrays}
        self._origins = {
            size: e.inttoptr(e.offset_address(buffer, first_item, size), ir.IntType(8).as_pointer())
            for size in sorted(itemsizes)
        }

    def emit_program(self) -> Value:
        """Return the mask of the suspect items."""
        program = self._kernel.program
        stores = defaultdict(list)  # by the index of the last instruction that they need
        for operand, array in enumerate(self._kernel.arrays):
            for element, components in enumerate(array.values):
                stores[max(components)].append((operand, element, components))
        for index, instruction in program.instructions.items():
            if instruction.opcode in ("loop", "carry", "repeat"):
                self._emit_loop_part(index, instruction)
            elif instruction.opcode != "input":
                self._values[index] = self._emit_operation(instruction, *map(self._get_value, instruction.arguments))
            for store in stores[index]:
                self._store_element(*store)
        return self._values[program.is_suspect]

    def _get_value(self, index: int) -> Value:
        if index not in self._values:
            literal = self._kernel.program.instructions[index].literal
            assert isinstance(literal, tuple)
            self._values[index] = self._load_component(*literal)
        return self._values[index]

    def _get_pointer(self, operand: int, element: int, vector_type: ir.VectorType) -> Value:
        itemsize = self._kernel.arrays[operand].dtype.itemsize
        offset = self._kernel.offsets[operand] + element * self._kernel.block_size * itemsize
        return self._e.bitcast(self._e.gep(self._origins[itemsize], [WORD(offset)]), vector_type.as_pointer())

    def _load_component(self, operand: int, element_index: int, component: int) -> Value:
        e = self._e
        element = Element.from_dtype(self._kernel.arrays[operand].dtype)
        vector_type = ir.VectorType(element.lane_type, self._kernel.lane_count * element.component_count)
        vector = e.load(self._get_pointer(operand, element_index, vector_type), align=1)
        if element.kind == "b":
            return e.icmp_unsigned("!=", vector, vector_type(None))
        return e.shuffle(range(component, vector_type.count, 2), vector) if element.kind == "c" else vector

    def _store_element(self, operand: int, element: int, components: tuple[int, ...]) -> None:
        e = self._e
        lane_count = self._kernel.lane_count
        vector, *imaginary = map(self._get_value, components)
        if imaginary:
            vector = e.shuffle(
                [lane // 2 + lane % 2 * lane_count for lane in range(2 * lane_count)], vector, *imaginary
            )
        elif vector.type.element == ir.IntType(1):
            vector = e.zext(vector, ir.VectorType(ir.IntType(8), lane_count))
        e.store(vector, self._get_pointer(operand, element, vector.type), align=1)

    def _emit_loop_part(self, index: int, instruction: Instruction) -> None:
        """The body runs at least once, and again while the condition holds in any lane."""
        e = self._e
        instructions = self._kernel.program.instructions
        opcode, _, arguments, loop = instruction
        if opcode == "loop":
            for carry in instructions.values():  # no load may come between the phi nodes
                if carry.opcode == "carry" and carry.literal[0] == index:  # type: ignore[index]
                    self._get_value(carry.arguments[0])
            self._loop_blocks[index] = e.block, e.append_basic_block("iteration")
            e.branch(self._loop_blocks[index][1])
            e.position_at_end(self._loop_blocks[index][1])
        elif opcode == "carry":
            initial_value = self._values[arguments[0]]
            self._values[index] = e.phi(initial_value.type)
            self._values[index].add_incoming(initial_value, self._loop_blocks[loop[0]][0])  # type: ignore[index]
        else:
            assert isinstance(loop, int)
            for carry_index, next_index in enumerate(arguments[1:], loop + 1):
                if carry_index in instructions:
                    self._values[carry_index].add_incoming(self._get_value(next_index), e.block)
            exit_block = e.append_basic_block("iteration.exit")
            e.cbranch(_is_any_lane_set(e, self._get_value(arguments[0])), self._loop_blocks[loop][1], exit_block)
            e.position_at_end(exit_block)

    def _emit_operation(self, instruction: Instruction, *operands: Value) -> Value:
        e = self._e
        opcode, type_character, _, literal = instruction
        vector_type = ir.VectorType(_LANE_TYPES[type_character], self._kernel.lane_count)
        if opcode in _BUILDER_METHODS:
            return getattr(e, opcode)(*operands)
        if opcode == "fma":
            if self._kernel.target.has_fma:
                return e.call_vector_intrinsic("fma", *operands)
            return e.fadd(e.fmul(*operands[:2]), operands[2])
        if opcode == "constant":
            return vector_type([float.fromhex(literal) if isinstance(literal, str) else literal] * vector_type.count)
        if opcode in _COMPARISONS:
            return e.fcmp_ordered(opcode, *operands)
        if opcode in _VECTOR_INTRINSICS:
            return e.call_vector_intrinsic(opcode, *operands)
        if opcode == "convert":
            return self._convert(operands[0], vector_type)
        return self._convert(self._call_math_library(opcode, operands), vector_type)

    def _convert(self, value: Value, vector_type: ir.VectorType) -> Value:
        if value.type == vector_type:
            return value
        is_widening = vector_type.element == ir.DoubleType()
        return self._e.fpext(value, vector_type) if is_widening else self._e.fptrunc(value, vector_type)

    def _call_math_library(self, name: str, operands: tuple[Value, ...]) -> Value:
        """Call the C function on each lane, in float64."""
        e = self._e
        result = ir.VectorType(ir.DoubleType(), self._kernel.lane_count)(None)
        wide_operands = [self._convert(operand, result.type) for operand in operands]
        for lane in range(self._kernel.lane_count):
            arguments = [e.extract_element(operand, I32(lane)) for operand in wide_operands]
            result = e.insert_element(result, e.call_external(name, ir.DoubleType(), *arguments), I32(lane))
        return result
