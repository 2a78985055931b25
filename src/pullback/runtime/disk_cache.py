"""The persistent cache of machine code.

An entry is a file named by its key. It is written to a temporary file and renamed, so writes are
atomic. It starts with a checksum of its key and contents, so a truncated or moved file is a miss.
I/O errors only cause misses.
"""

import contextlib
import functools
import hashlib
import os
import re
import stat
import sys
import time
from collections.abc import Callable

import numpy as np

from pullback.loops.llvm_binding import using_llvm

MAX_CACHE_BYTES = 256 << 20
_BLOCK_BYTES = 4096
_ENTRY_NAME_PATTERN = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]+)?\.code")
_IMPORTED_AT = time.time()


def get_cache_directory() -> str:
    """Return the cache directory, or "" if the cache is disabled."""
    configured = os.environ.get("PULLBACK_CACHE_DIR")
    return _get_default_directory() if configured is None else os.path.expanduser(configured)


@functools.cache
def _get_default_directory() -> str:
    import platformdirs

    try:
        return platformdirs.user_cache_dir("pullback")
    except (KeyError, RuntimeError):  # This user has no home.
        return ""


@functools.cache
def _hash_toolchain() -> bytes:
    """Return a digest of pullback's source and the versions of LLVM, NumPy and Python."""
    with using_llvm() as llvm:
        versions = llvm.llvm_version_info, sys.modules["llvmlite"].__version__, np.__version__
    digest = hashlib.sha256(repr((versions, sys.version, sys.abiflags)).encode())
    mtimes = []
    try:
        for path in _list_source_files():
            with open(path, "rb", buffering=0) as file:
                digest.update(file.read())
                mtimes.append(os.fstat(file.fileno()).st_mtime)
    except OSError:
        mtimes.clear()
    # A file that changed since this process began may not be what the process runs.
    if not mtimes or any(_IMPORTED_AT - 2 < mtime <= time.time() for mtime in mtimes):
        return os.urandom(32)
    return digest.digest()


def _list_source_files() -> list[str]:
    paths = []
    for parent, subdirectories, names in os.walk(os.path.dirname(os.path.dirname(__file__))):
        subdirectories[:] = set(subdirectories) - {"__pycache__"}
        paths += [os.path.join(parent, name) for name in names if name.endswith(".py")]
    return sorted(paths)


class Entry:
    """The cache entry keyed by `parts`, whose `repr` must be the same in every process."""

    def __init__(self, *parts: object) -> None:
        self.directory = get_cache_directory()
        source = _hash_toolchain() + repr(parts).encode() if self.directory else b""
        self.key = hashlib.sha256(source).digest()
        self.path = os.path.join(self.directory, f"{self.key.hex()}.code")

    def _compute_checksum(self, contents: bytes) -> bytes:
        return hashlib.sha256(self.key + contents).digest()

    def read(self) -> bytes | None:
        """Return the contents if the checksum matches and only this user can write the file."""
        if not self.directory:
            return None
        with contextlib.suppress(OSError), open(self.path, "rb", opener=_open_private) as file:
            status = os.fstat(file.fileno())
            is_private = status.st_uid == os.geteuid() and not status.st_mode & 0o022
            if is_private and stat.S_ISREG(status.st_mode) and status.st_size <= MAX_CACHE_BYTES:
                checksum, contents = file.read(32), file.read()
                if checksum == self._compute_checksum(contents):
                    with contextlib.suppress(OSError):
                        os.utime(file.fileno())  # The least recently used go first.
                    return contents
        return None

    def write(self, contents: bytes) -> None:
        if not self.directory:
            return
        temporary_path = self.path.removesuffix("code") + f"{os.urandom(8).hex()}.code"
        try:
            os.makedirs(self.directory, 0o700, exist_ok=True)
            with open(temporary_path, "xb", opener=_open_private) as file:
                file.write(self._compute_checksum(contents) + contents)
            os.replace(temporary_path, self.path)
            # Listing is slow, so sample by key: once per 1/64 of the limit written.
            if int.from_bytes(self.key) % (MAX_CACHE_BYTES // 64) < len(contents) + _BLOCK_BYTES:
                _evict_entries(self.directory)
        except OSError:
            _remove_file(temporary_path)

    def read_or_build(self, build: Callable[[], bytes]) -> bytes:
        if (contents := self.read()) is None:
            self.write(contents := build())
        return contents


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


def _remove_file(path: str) -> None:
    with contextlib.suppress(OSError):
        os.remove(path)


def _evict_entries(directory: str) -> None:
    """Remove the least recently used entries until 3/4 of `MAX_CACHE_BYTES` remains."""
    entries = []
    for name in filter(_ENTRY_NAME_PATTERN.fullmatch, os.listdir(directory)):
        with contextlib.suppress(OSError):  # Another process may be trimming too.
            status = os.lstat(path := os.path.join(directory, name))
            entries.append((status.st_mtime, status.st_size, path))
    remaining_bytes = MAX_CACHE_BYTES * 3 // 4
    for _, size, path in sorted(entries, reverse=True):
        if (remaining_bytes := remaining_bytes - size - _BLOCK_BYTES) < 0:
            _remove_file(path)
