"""`DispatchCache`: the table from argument types to call sites, and the policy of the calls that go through it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jitgemm.dispatch.hash_table import (
    HashTable,
    TableEntry,
    allocate_entries,
)
from jitgemm.dispatch.python_entry import SiteAddress, SiteTableOwner, call_from_python
from jitgemm.dispatch.sites import Site, SitePolicy
from jitgemm.runtime.cpython import make_builtin
from jitgemm.runtime.state import MAX_THREADS

_MIN_CAPACITY, _MAX_CAPACITY = 8, 1024


class DispatchCache:
    """`call(*arguments, operation_class)` runs a known combination of argument types without executing Python code.

    Otherwise it calls `operation_class.resolve(cache, arguments)`, which returns the call's result, or a `Site` if all
    arrays are plain ndarrays and all other arguments are canonical objects whose identity stands for their value.
    """

    requires_site = False  # no call may be computed in Python instead

    def __init__(self, max_threads: int = MAX_THREADS) -> None:
        self.policy = SitePolicy(max_threads)
        self.call: Callable[..., Any] = self._create_table_and_call

    def clear(self) -> None:
        self.call = self._create_table_and_call

    def check_call(self, operation: Any, operands: Sequence[Any], dtype: np.dtype) -> None:
        """Raise if a valid call may not go through this cache."""

    def register_site(self, site: Site) -> None:
        """Called with each new site before its first call."""

    def _create_table_and_call(self, *arguments: object) -> Any:
        self._replace_table(_MIN_CAPACITY)
        return self.call(*arguments)

    def _replace_table(self, capacity: int) -> None:
        """Calls in progress keep the old table, and with it their sites."""
        references: list[object] = []

        def resolve(*arguments: Any) -> object:
            site = arguments[-1].resolve(self, arguments[:-1])
            if not isinstance(site, Site):
                return site
            self.register_site(site)
            references.append([site, *(x for x in arguments if not hasattr(x, "shape") or isinstance(x, np.dtype))])
            if len(references) == capacity // 2 + 1:
                self._replace_table(min(4 * capacity, _MAX_CAPACITY))
            return SiteAddress(site.address)

        owner = SiteTableOwner()
        table = HashTable()
        owner.table = np.frombuffer(memoryview(table), np.int64)
        references.append(allocate_entries(table, TableEntry, capacity))
        owner.resolve = resolve
        self.call = make_builtin(call_from_python, owner)


class PlannedDispatchCache(DispatchCache):
    """A new site loads every kernel that it can need, and the first call its specialized one. Nothing else compiles."""

    def __init__(self) -> None:
        super().__init__()
        self.policy = SitePolicy(is_planned=True, specializes_hot_shapes=False)
        self._has_site = False

    def register_site(self, site: Site) -> None:
        site.load_all_kernels()
        if not self._has_site:
            site.specialize_next_call()
        self._has_site = True


DEFAULT_CACHE = DispatchCache()
