"""The hash table of compiled code: keys of words, open addressing, a fixed capacity and no lock.

A table is used in one of two ways. With `find_value` and `insert_value`, an entry never changes once it has a value.
With `acquire_entry`, a thread owns an entry while it uses it, and may replace its key.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Annotated

import numpy as np

from jitgemm.jit.compiler import jitable
from jitgemm.jit.globals import define_global, make_immortal
from jitgemm.jit.intrinsics import always_inline, atomic_exchange, load_acquire, store_release
from jitgemm.jit.pointers import cast_to_struct, get_field_address
from jitgemm.jit.structs import Struct

MAX_KEY_WORDS = 96
_MAX_PROBE_COUNT = 8
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D  # odd, with evenly spread bits
_WELL_MIXED_SHIFT = 40  # a multiplication mixes only the high bits well


class TableKey(Struct):
    hash: int
    word_count: int  # 0 for a key that equals no other
    words: Annotated[list[int], MAX_KEY_WORDS]


class TableEntry(Struct):
    """The first field of each table's own entry."""

    value: int
    is_acquired: bool
    key: TableKey


class HashTable(Struct):
    entries: int  # address
    entry_bytes: int
    capacity: int  # a power of two, at most 2**24


def allocate_entries(table: HashTable, entry_class: type[Struct], capacity: int) -> np.ndarray:
    """Make `table` empty, and return the memory that it refers to. Pages take none until they are written."""
    entries = np.zeros((capacity, ctypes.sizeof(entry_class)), np.uint8)
    table.entries = entries.ctypes.data
    table.capacity, table.entry_bytes = entries.shape
    return entries


def define_table(name: str, entry_class: type[Struct], capacity: int) -> tuple[HashTable, Callable[[], HashTable]]:
    """`define_global` for a table."""
    table, get_table = define_global(name, HashTable)
    make_immortal(allocate_entries(table, entry_class, capacity))
    return table, get_table


@jitable
def mix_hash(hash_value: int, word: int) -> int:
    always_inline()
    return (hash_value ^ word) * _HASH_MULTIPLIER


@jitable
def reduce_hash(hash_value: int, capacity: int) -> int:
    return hash_value >> _WELL_MIXED_SHIFT & capacity - 1


@jitable
def finish_key(key: TableKey, word_count: int, seed: int) -> None:
    """Call it once `key.words` is filled. Equal keys with different seeds take different entries."""
    always_inline()
    hash_value = seed
    for index in range(word_count):
        hash_value = (hash_value << 5) + hash_value + key.words[index]
    key.word_count = word_count
    key.hash = mix_hash(mix_hash(0, hash_value) >> 32, hash_value)


@jitable
def has_key(entry: TableEntry, key: TableKey) -> bool:
    always_inline()
    if entry.key.hash != key.hash or entry.key.word_count != key.word_count:
        return False
    difference = 0
    for index in range(key.word_count):
        difference |= entry.key.words[index] ^ key.words[index]
    return difference == 0 and key.word_count != 0


@jitable
def store_key(entry: TableEntry, key: TableKey) -> None:
    entry.key.hash = key.hash
    entry.key.word_count = key.word_count
    for index in range(key.word_count):
        entry.key.words[index] = key.words[index]


@jitable
def _get_entry(table: HashTable, key: TableKey, probe: int) -> TableEntry:
    always_inline()
    index = reduce_hash(key.hash, table.capacity) + probe & table.capacity - 1
    return cast_to_struct(TableEntry, table.entries + index * table.entry_bytes)


@jitable
def find_value(table: HashTable, key: TableKey) -> int:
    """Return the value that was inserted with `key`, or 0."""
    always_inline()
    for probe in range(_MAX_PROBE_COUNT):
        entry = _get_entry(table, key, probe)
        value = load_acquire(get_field_address(entry, "value"))
        if value == 0 or has_key(entry, key):
            return value
    return 0


@jitable
def insert_value(table: HashTable, key: TableKey, value: int) -> None:
    """It does nothing if all entries near that of `key` are taken."""
    assert value != 0
    for probe in range(_MAX_PROBE_COUNT):
        entry = _get_entry(table, key, probe)
        if atomic_exchange(get_field_address(entry, "is_acquired"), 1) == 0:
            store_key(entry, key)
            store_release(get_field_address(entry, "value"), value)
            return
        if load_acquire(get_field_address(entry, "value")) and has_key(entry, key):
            return


@jitable
def acquire_entry(table: HashTable, key: TableKey) -> TableEntry:
    """Return the entry of `key`, or if another thread has that the next free one. It may hold another key."""
    always_inline()
    probe = 0
    while atomic_exchange(get_field_address(_get_entry(table, key, probe), "is_acquired"), 1):
        probe += 1
    return _get_entry(table, key, probe)


@jitable
def release_entry(entry: TableEntry) -> None:
    always_inline()
    store_release(get_field_address(entry, "is_acquired"), 0)
