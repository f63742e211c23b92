"""The disk cache under other ABIs, packagings, users and permissions, and the removal of unused entries."""

import os
import shutil
import sys
import time
import zipfile
from importlib import machinery

import pytest
from numba.core import config

from jitgemm.jit import cache, fingerprint
from tests.support.process import PACKAGE_DIRECTORY, run_in_subprocess

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="POSIX owners and modes")
EXPIRED_TIME = time.time() - cache.MAX_UNUSED_SECONDS - 60
ENTRY_NAME = "a" * 32


@pytest.fixture
def entry_path(tmp_path, monkeypatch):
    monkeypatch.setenv("JITGEMM_CACHE_DIR", str(tmp_path))
    cache.write_entry("key", b"code")
    [path] = tmp_path.glob("*/*")
    return path


def test_free_threaded_abi_has_another_fingerprint(monkeypatch):
    fingerprints = set()
    for suffix in (".cpython-314-x86_64-linux-gnu.so", ".cpython-314t-x86_64-linux-gnu.so"):
        monkeypatch.setattr(machinery, "EXTENSION_SUFFIXES", [suffix, ".so"])
        fingerprints.add(fingerprint.get_fingerprint.__wrapped__())
    assert len(fingerprints) == 2


def test_source_digest_covers_new_nested_modules(tmp_path, monkeypatch):
    package = shutil.copytree(PACKAGE_DIRECTORY, tmp_path / "jitgemm", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(fingerprint.resources, "files", lambda _: package)
    for name, is_covered in [("new/nested/module.py", True), ("new/sourceless.pyc", True), ("cli/new.py", False)]:
        previous_digest = fingerprint._compute_source_digest()
        (package / name).parent.mkdir(parents=True, exist_ok=True)
        (package / name).touch()
        assert (fingerprint._compute_source_digest() != previous_digest) == is_covered


def test_zip_archive_has_the_fingerprint_of_its_source(tmp_path):
    def get_fingerprint():
        from jitgemm.jit import fingerprint

        assert ".zip" in fingerprint.__file__
        return fingerprint.get_fingerprint()

    with zipfile.ZipFile(tmp_path / "app.zip", "w") as archive:
        for path in PACKAGE_DIRECTORY.rglob("*.py"):
            archive.write(path, path.relative_to(PACKAGE_DIRECTORY.parent))
    assert run_in_subprocess(get_fingerprint, PYTHONPATH=tmp_path / "app.zip") == fingerprint.get_fingerprint()


def test_unreadable_source_disables_the_cache(entry_path, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "frozen", True, raising=False)
        assert fingerprint._compute_source_digest() is None
    for directory in (entry_path.parent, tmp_path / "missing"):
        monkeypatch.setattr(fingerprint.resources, "files", lambda _, directory=directory: directory)
        assert fingerprint._compute_source_digest() is None
    monkeypatch.setattr(fingerprint, "_SOURCE_DIGEST", None)
    monkeypatch.setattr(cache, "get_fingerprint", fingerprint.get_fingerprint.__wrapped__)
    cache.write_entry("other", b"code")
    assert cache.read_entry("key") is None
    assert list(tmp_path.glob("*/*")) == [entry_path]


@posix_only
def test_no_home_directory_is_a_miss(tmp_path, monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME", "JITGEMM_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(config, "CACHE_DIR", "")
    monkeypatch.setattr("pwd.getpwuid", lambda uid: {}[uid])
    monkeypatch.chdir(tmp_path)
    assert cache.get_cache_directory() is None
    cache.write_entry("key", b"code")
    assert cache.read_entry("key") is None
    assert not list(tmp_path.iterdir())


@posix_only
@pytest.mark.parametrize("mode", [0o664, 0o646])
def test_an_entry_that_others_can_write_is_ignored_and_replaced(entry_path, mode):
    entry_path.chmod(mode)
    assert cache.read_entry("key") is None
    previous_umask = os.umask(0)
    cache.write_entry("key", b"code")
    os.umask(previous_umask)
    assert cache.read_entry("key") == b"code"
    assert entry_path.stat().st_mode & 0o777 == 0o644


@posix_only
@pytest.mark.parametrize(("owner", "expected"), [(1000, b"code"), (0, b"code"), (1001, None)])
def test_only_entries_of_this_user_and_root_are_read(entry_path, monkeypatch, owner, expected):
    status = entry_path.stat()
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: 1000)
        patch.setattr(os, "fstat", lambda _: os.stat_result((*status[:4], owner, *status[5:])))
        assert cache.read_entry("key") == expected


@posix_only
def test_a_symbolic_link_or_fifo_is_a_miss(entry_path):
    entry_path.symlink_to(entry_path.rename(entry_path.with_name("target")))
    assert cache.read_entry("key") is None
    entry_path.unlink()
    os.mkfifo(entry_path)
    assert cache.read_entry("key") is None


def test_denied_access_is_not_retried(entry_path, monkeypatch):
    attempts = []

    def deny_access(path, *args):
        attempts.append(path)
        raise PermissionError

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", deny_access)
        cache.write_entry("key", b"other code")
    assert len(attempts) == 1
    assert cache.read_entry("key") == b"code"


def make_subdirectory(path, files, modified_time=EXPIRED_TIME, accessed_time=EXPIRED_TIME):
    path.mkdir()
    for name, content in files.items():
        (path / name).write_bytes(content)
        (path / name).chmod(0o644)
        os.utime(path / name, (accessed_time, EXPIRED_TIME))
    os.utime(path, (modified_time, modified_time))
    return path


@posix_only
def test_only_long_unused_subdirectories_of_entries_are_removed(entry_path, tmp_path):
    entries = {ENTRY_NAME: entry_path.read_bytes()}
    make_subdirectory(tmp_path / ("0" * 16), {**entries, f"{ENTRY_NAME}.1.jitgemm-tmp": b""})
    make_subdirectory(tmp_path / ("1" * 16), {ENTRY_NAME: bytes(32) + b"cfunc._ZN7jitgemm"})
    kept = [
        make_subdirectory(tmp_path / "other", entries),
        make_subdirectory(tmp_path / ("2" * 16), entries, modified_time=time.time()),
        make_subdirectory(tmp_path / ("3" * 16), entries, accessed_time=time.time()),
        make_subdirectory(tmp_path / ("4" * 16), {**entries, "notes.txt": b"jitgemm"}),
        make_subdirectory(tmp_path / ("5" * 16), {ENTRY_NAME: b"another program's entry"}),
        make_subdirectory(tmp_path / ("6" * 16), {}),
        entry_path.parent,
    ]
    (tmp_path / ("7" * 16)).symlink_to(kept[0])
    os.utime(tmp_path / ("7" * 16), (EXPIRED_TIME, EXPIRED_TIME), follow_symlinks=False)
    os.utime(entry_path.parent, (EXPIRED_TIME, EXPIRED_TIME))
    expected = {path: set(path.iterdir()) for path in (*kept, tmp_path / ("7" * 16))}
    assert cache.read_entry("key") == b"code"
    assert {path: set(path.iterdir()) for path in tmp_path.iterdir()} == expected
    assert entry_path.parent.stat().st_mtime > EXPIRED_TIME + 60


@posix_only
def test_another_user_s_subdirectory_is_not_removed(entry_path, tmp_path, monkeypatch):
    subdirectory = make_subdirectory(tmp_path / ("0" * 16), {ENTRY_NAME: entry_path.read_bytes()})
    monkeypatch.setattr(os, "geteuid", lambda: subdirectory.stat().st_uid + 1)
    cache.read_entry("key")
    assert (subdirectory / ENTRY_NAME).exists()
