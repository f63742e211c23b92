"""The disk cache of object code. Any failure here is a cache miss, never an error.

Numba's own cache misses edits in other files, trusts corrupt entries and takes longer to start than
importing NumPy. Here each fingerprint has a subdirectory, and each entry is one atomically written file:
a signature, a checksum over the fingerprint, the key and the payload, and the payload.
"""

from __future__ import annotations

import hashlib
import os
import re
import stat
import sys
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from jitgemm.jit.fingerprint import get_fingerprint
from jitgemm.jit.lock import import_lazily
from jitgemm.jit.numba_runtime import get_numba_setting

MAX_UNUSED_SECONDS = 30 * 24 * 3600
_SIGNATURE = b"jitgemm\0"
_HEADER_BYTES = len(_SIGNATURE) + hashlib.sha256().digest_size
_SUBDIRECTORY_NAME = re.compile(r"[0-9a-f]{16}")
_ENTRY_NAME = re.compile(r"[0-9a-f]{32}")
_TEMPORARY_SUFFIX = ".jitgemm-tmp"


def get_cache_directory() -> Path | None:
    """Return None if no directory is configured and the user has no home directory."""
    if directory := os.environ.get("JITGEMM_CACHE_DIR"):
        return Path(directory)
    if directory := get_numba_setting("CACHE_DIR"):
        return Path(directory, "jitgemm")
    try:
        default_directory = import_lazily("platformdirs").user_cache_path("jitgemm")
    except RuntimeError:
        return None
    return default_directory if default_directory.is_absolute() else None  # not an unexpanded "~"


def read_entry(key: str) -> bytes | None:
    """Return the payload, or None if the entry is missing, corrupt, or writable by another user."""
    if (path := _get_entry_path(key)) is None:
        return None
    _maintain_once(path.parent)
    try:
        content = _read_trusted_file(path)
    except OSError:
        return None
    payload = content[_HEADER_BYTES:]
    return payload if content[:_HEADER_BYTES] == _make_header(key, payload) else None


def write_entry(key: str, payload: bytes) -> None:
    """Store `payload` under `key` if the cache directory is writable."""
    if (path := _get_entry_path(key)) is None:
        return
    # Not tempfile: on Windows it retries up to TMP_MAX times when an ACL denies access.
    temporary_path = path.with_suffix(f".{os.urandom(8).hex()}{_TEMPORARY_SUFFIX}")
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, 0o644)) as file:
                file.write(_make_header(key, payload) + payload)
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


def _get_entry_path(key: str) -> Path | None:
    directory, fingerprint = get_cache_directory(), get_fingerprint()
    if directory is None or fingerprint is None:
        return None
    return directory / fingerprint[:16] / hashlib.sha256(key.encode()).hexdigest()[:32]


def _make_header(key: str, payload: bytes) -> bytes:
    return _SIGNATURE + hashlib.sha256(f"{get_fingerprint()}{key}".encode() + payload).digest()


def _read_trusted_file(path: Path) -> bytes:
    """Raise OSError unless `path` is a regular file that only this user or root can have written."""
    if sys.platform == "win32":  # `stat` reports no owner and no ACL; the default directory is private
        return path.read_bytes()
    # O_NONBLOCK: opening a FIFO would block. The checks use the descriptor, so the file cannot be swapped.
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK)) as file:
        status = os.fstat(file.fileno())
        is_writable_by_others = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        if not stat.S_ISREG(status.st_mode) or status.st_uid not in (0, os.geteuid()) or is_writable_by_others:
            raise PermissionError(f"{path} is not a regular file that only this user or root can write")
        return file.read()


@cache
def _maintain_once(active_subdirectory: Path) -> None:
    """Record that `active_subdirectory` is in use, and remove the long-unused ones of other fingerprints."""
    with suppress(OSError):
        os.utime(active_subdirectory)
    cutoff_time = time.time() - MAX_UNUSED_SECONDS
    with suppress(OSError):
        for name in os.listdir(active_subdirectory.parent):
            if _SUBDIRECTORY_NAME.fullmatch(name) and name != active_subdirectory.name:
                with suppress(OSError):
                    _remove_if_unused(active_subdirectory.with_name(name), cutoff_time)


def _remove_if_unused(subdirectory: Path, cutoff_time: float) -> None:
    """Remove `subdirectory` if this user owns it, it holds only entries, and its last use precedes `cutoff_time`."""
    status = subdirectory.lstat()
    is_owned = sys.platform == "win32" or status.st_uid == os.geteuid()
    if not (is_owned and stat.S_ISDIR(status.st_mode) and status.st_mtime < cutoff_time):
        return
    paths = list(subdirectory.iterdir())
    # Users who can only read the cache cannot update st_mtime, but their reads update st_atime.
    if paths and all(path.lstat().st_atime < cutoff_time for path in paths) and all(map(_is_cache_file, paths)):
        for path in paths:
            path.unlink()
        subdirectory.rmdir()


def _is_cache_file(path: Path) -> bool:
    """In every version's entries, the first 128 bytes name the package, in the signature or in a symbol."""
    if path.name.endswith(_TEMPORARY_SUFFIX):
        return True
    return bool(_ENTRY_NAME.fullmatch(path.name)) and b"jitgemm" in _read_trusted_file(path)[:128]
