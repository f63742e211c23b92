"""The disk cache: a corrupt, stale or unwritable cache causes recompilation, never an error."""

import shutil
from pathlib import Path

import pytest
from numba.core import config

from jitgemm.jit import cache
from tests.support.process import PACKAGE_DIRECTORY, run_in_subprocess, start_subprocess, wait_for_result


def count_compilations(size):
    from unittest import mock

    import numba.core.event
    import numpy as np

    import jitgemm
    from jitgemm.jit import compiler

    jitgemm.set_num_threads(2)
    a = np.ones((size, size), np.float32)
    with (
        numba.core.event.install_recorder("numba:run_pass") as numba_passes,
        mock.patch.object(compiler, "_compile_entry", wraps=compiler._compile_entry) as compile_entry,
    ):
        assert (jitgemm.batch_matmul(a, a) == size).all()
    return compile_entry.call_count + len(numba_passes.buffer)


def list_entries(directory):
    return sorted(path for path in directory.rglob("*") if path.is_file())


@pytest.fixture(scope="module")
def populated_cache(tmp_path_factory):
    """A cache directory that three processes have written concurrently."""
    cache_directory = tmp_path_factory.mktemp("populated")
    writers = [start_subprocess(count_compilations, 16, JITGEMM_CACHE_DIR=cache_directory) for _ in range(3)]
    assert any([wait_for_result(writer) for writer in writers])  # noqa: C419  waits for all
    return cache_directory


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("JITGEMM_CACHE_DIR", str(tmp_path))
    return tmp_path


def test_second_process_compiles_nothing(populated_cache):
    assert run_in_subprocess(count_compilations, 16, JITGEMM_CACHE_DIR=populated_cache) == 0
    assert {entry.parent for entry in list_entries(populated_cache)} == set(
        populated_cache.iterdir()
    )  # no temporary file remains


@pytest.mark.parametrize("pool_size", [2, 4])  # only the larger pool uses `prange`
def test_second_process_loads_parallel_kernels_from_cache(pool_size):
    assert [run_in_subprocess(count_compilations, 400, NUMBA_NUM_THREADS=pool_size) for _ in range(2)][1] == 0


def test_corrupt_machine_code_is_recompiled_and_replaced(populated_cache, tmp_path):
    cache_copy = shutil.copytree(populated_cache, tmp_path / "copy")
    for entry in list_entries(cache_copy):
        data = entry.read_bytes()
        entry.write_bytes(data[:300] + b"\xcc" * (len(data) - 300))
    assert run_in_subprocess(count_compilations, 16, JITGEMM_CACHE_DIR=cache_copy) > 0
    assert run_in_subprocess(count_compilations, 16, JITGEMM_CACHE_DIR=cache_copy) == 0


def test_compiles_without_a_cache_directory_and_with_numba_disable_jit(tmp_path):
    (tmp_path / "file").touch()
    environment = {"JITGEMM_CACHE_DIR": tmp_path / "file" / "cache", "NUMBA_DISABLE_JIT": 1}
    assert run_in_subprocess(count_compilations, 16, **environment) > 0


@pytest.mark.parametrize(
    "corrupt", [lambda x: b"", lambda x: x[:20], lambda x: x[:-1], lambda x: x + b"\0", lambda x: x[:-1] + b"?"]
)
def test_corrupt_entry_is_cache_miss(cache_directory, corrupt):
    cache.write_entry("key", b"machine code")
    assert cache.read_entry("key") == b"machine code"
    [entry] = list_entries(cache_directory)
    entry.write_bytes(corrupt(entry.read_bytes()))
    assert cache.read_entry("key") is None


def test_entry_stored_under_another_key_is_cache_miss(cache_directory):
    cache.write_entry("one", b"1")
    cache.write_entry("two", b"2")
    first, second = list_entries(cache_directory)
    shutil.copy(first, second)
    assert (cache.read_entry("one"), cache.read_entry("two")) in [(b"1", None), (None, b"2")]


def test_unwritable_entry_is_cache_miss(cache_directory):
    cache.write_entry("key", b"code")
    [entry] = list_entries(cache_directory)
    entry.unlink()
    entry.mkdir()
    cache.write_entry("key", b"code")
    assert cache.read_entry("key") is None
    assert list(entry.parent.iterdir()) == [entry]


def exchange_entry(edited_after_import=None):
    """Return the cached value of "key", then overwrite it."""
    from pathlib import Path

    from jitgemm.jit import cache

    if edited_after_import:
        Path(edited_after_import).write_text(Path(edited_after_import).read_text() + "# a later version\n")
    cached_value = cache.read_entry("key")
    cache.write_entry("key", b"code")
    return cached_value and cached_value.decode()


def test_entries_of_another_cpu_or_version_are_not_used(cache_directory):
    cache.write_entry("key", b"ours")
    assert run_in_subprocess(exchange_entry, NUMBA_CPU_NAME="generic") is None
    assert cache.read_entry("key") == b"ours"
    source = shutil.copytree(PACKAGE_DIRECTORY, cache_directory / "site" / "jitgemm") / "kernels" / "driver.py"
    assert run_in_subprocess(exchange_entry, str(source), PYTHONPATH=cache_directory / "site") == "ours"
    assert run_in_subprocess(exchange_entry, PYTHONPATH=cache_directory / "site") is None


def test_cache_directory_precedence(cache_directory, monkeypatch):
    monkeypatch.setattr(config, "CACHE_DIR", "numba")
    assert cache.get_cache_directory() == cache_directory
    monkeypatch.delenv("JITGEMM_CACHE_DIR")
    assert cache.get_cache_directory() == Path("numba", "jitgemm")
    monkeypatch.setattr(config, "CACHE_DIR", "")
    assert cache.get_cache_directory().is_absolute()
