"""`ItemProgram`: what a traced function computes for one item, as a list of instructions on real scalars."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jitgemm.spec.shapes import Shape

MAX_INSTRUCTION_COUNT = 50_000


class Instruction(NamedTuple):
    """Its index in the program stands for its value.

    "input" has the literal (operand, element, component), and "constant" a float's hexadecimal form or a bool. A loop
    is a "loop", a "carry" for each variable with its initial value, the body, and a "repeat". That has the condition
    to continue, and the next value of each variable; its literal is the index of the "loop".
    """

    opcode: str
    type_character: str  # of NumPy: "f", "d" or "?"
    arguments: tuple[int, ...]
    literal: object = None


class ItemArray(NamedTuple):
    shape: Shape
    dtype: np.dtype
    values: tuple[tuple[int, ...], ...] = ()  # of a result: the components of each element


@dataclass(frozen=True)
class ItemProgram:
    digest: str  # identifies the other fields, also in the disk cache
    instructions: dict[int, Instruction] = field(repr=False, compare=False)  # the live ones, by index
    inputs: Sequence[ItemArray] = field(repr=False, compare=False)
    results: Sequence[ItemArray] = field(repr=False, compare=False)
    is_suspect: int = field(repr=False, compare=False)  # the value that hands an item to NumPy

    @property
    def has_suspects(self) -> bool:
        return self.instructions[self.is_suspect].opcode != "constant"


class ProgramBuilder:
    def __init__(self, precision: np.dtype) -> None:
        self.precision = precision  # of a float that no operand gives one
        self.instructions: list[Instruction] = []
        self._indices: dict[Instruction, int] = {}
        self.is_suspect = self.append("constant", "?", (), False)

    def append(self, opcode: str, type_character: str, arguments: tuple[int, ...], literal: object = None) -> int:
        """Return the index of the instruction, which is that of an equal earlier one if there is any."""
        instruction = Instruction(opcode, type_character, arguments, literal)
        index = self._indices.setdefault(instruction, len(self.instructions))
        if index == len(self.instructions):
            self.check_capacity(1)
            self.instructions.append(instruction)
        return index

    def check_capacity(self, instruction_count: int) -> None:
        if len(self.instructions) + instruction_count > MAX_INSTRUCTION_COUNT:
            raise ValueError(
                f"the function takes more than {MAX_INSTRUCTION_COUNT:,} scalar operations for one item: for matrices "
                "of this size, apply jitgemm.batch_matmul, jitgemm.einsum and jitgemm.linalg to the whole batch"
            )

    def check_array_size(self, element_count: int) -> None:
        """An array's elements may share instructions, so its size is limited on its own."""
        self.check_capacity(element_count - len(self.instructions))

    def finish(self, inputs: Sequence[ItemArray], results: Sequence[ItemArray]) -> ItemProgram:
        """Drop the instructions that no result needs."""
        dependencies: dict[int, tuple[int, ...]] = {}  # of a "carry", besides its initial value
        for index, (opcode, _, arguments, loop) in enumerate(self.instructions):
            if opcode == "repeat":
                assert isinstance(loop, int)
                dependencies[index] = loop, arguments[0]
                dependencies |= {loop + 1 + offset: (value, index) for offset, value in enumerate(arguments[1:])}
        live = set()
        pending = [self.is_suspect, *(index for result in results for element in result.values for index in element)]
        while pending:
            if (index := pending.pop()) not in live:
                live.add(index)
                instruction = self.instructions[index]
                pending += dependencies.get(index, ())
                pending += instruction.arguments if instruction.opcode != "repeat" else ()
        instructions = {index: self.instructions[index] for index in sorted(live)}
        description = repr(
            (list(instructions), list(map(tuple, instructions.values())), inputs, results, self.is_suspect)
        )
        return ItemProgram(
            hashlib.sha256(description.encode()).hexdigest(), instructions, inputs, results, self.is_suspect
        )
