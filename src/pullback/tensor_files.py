"""Reading safetensors files, and writing them atomically and durably."""

import contextlib
import errno
import json
import os
import stat
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np
import safetensors

from pullback.core import dtypes
from pullback.core.array import Values
from pullback.core.errors import make_error

_DTYPES = {
    "BOOL": "bool", "U8": "uint8", "U16": "uint16", "U32": "uint32", "U64": "uint64", "I8": "int8",
    "I16": "int16", "I32": "int32", "I64": "int64", "F16": "float16", "BF16": "bfloat16",
    "F32": "float32", "F64": "float64", "C64": "complex64",
}  # fmt: skip
DTYPE_CODES = {name: code for code, name in _DTYPES.items()}
METADATA_KEY = "__metadata__"
_HEADER_LENGTH_BYTES = 8
_HEADER_ALIGNMENT_BYTES = 8
_CHUNK_ELEMENTS = 1 << 18


def write_tensors(
    path: str | os.PathLike[str], arrays: Mapping[str, Values], metadata: Mapping[str, str]
) -> None:
    """Write `arrays` to `path` from their own memory, converting at most one chunk at a time."""
    # Wider elements come first, so that every array is aligned.
    names = sorted(arrays, key=lambda name: (-arrays[name].itemsize, name))
    header: dict[str, object] = {METADATA_KEY: metadata}
    offset = 0
    for name in names:
        values = arrays[name]
        offsets = [offset, offset := offset + values.nbytes]
        dtype_code = DTYPE_CODES[values.dtype.name]
        header[name] = {"dtype": dtype_code, "shape": values.shape, "data_offsets": offsets}
    header_bytes = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    header_bytes += b" " * (-len(header_bytes) % _HEADER_ALIGNMENT_BYTES)
    with _replace_atomically(path) as file:
        file.write(len(header_bytes).to_bytes(_HEADER_LENGTH_BYTES, "little") + header_bytes)
        for name in names:
            _write_array(file, arrays[name])


def _write_array(file: BinaryIO, values: Values) -> None:
    elements = values.reshape(-1) if values.flags.c_contiguous else values.flat
    for start in range(0, values.size, _CHUNK_ELEMENTS):
        chunk = elements[start : start + _CHUNK_ELEMENTS]
        file.write(chunk.astype(chunk.dtype.newbyteorder("<"), copy=False).view(np.uint8).data)


@contextlib.contextmanager
def _replace_atomically(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path`, or the target of its link, on success."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        problem = f"Cannot save {path}: the directory {target.parent} does not exist."
        raise make_error(FileNotFoundError, problem, fix="Create the directory first.")
    mode = os.stat(path).st_mode if os.path.exists(path) else None
    if mode is not None and not stat.S_ISREG(mode):
        problem = f"Cannot save {path}: it exists and is not a regular file."
        exception_type = IsADirectoryError if stat.S_ISDIR(mode) else FileExistsError
        raise make_error(
            exception_type, problem, fix="Pass the path of a regular file, or a new path."
        )
    temporary_path = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with temporary_path.open("xb") as file:
            if mode is not None:
                temporary_path.chmod(mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)
    _sync_directory(target.parent)


def _sync_directory(directory: Path) -> None:
    """Make a rename in `directory` durable, unless it is unreadable or cannot be synced."""
    try:
        descriptor = os.open(directory, os.O_RDONLY)
    except PermissionError:
        return
    try:
        os.fsync(descriptor)
    except OSError as exception:
        if exception.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def read_tensors(path: str | os.PathLike[str]) -> tuple[dict[str, Values], dict[str, str]]:
    """Return the arrays in `path` by name, and its metadata."""
    contents = Path(path).read_bytes()
    try:
        entries = safetensors.deserialize(contents)  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as exception:
        fix = "It may be cut short, or of another format. Pickles (.pt, .pkl) are never loaded."
        if contents.startswith(b"version https://git-lfs"):
            fix = "It is a Git LFS pointer. Fetch the real file with `git lfs pull`."
        problem = f"{path} is not a safetensors file: {exception}."
        raise make_error(ValueError, problem, fix=fix) from None
    arrays = {}
    for name, entry in entries:
        if (dtype := _DTYPES.get(entry["dtype"])) is None:
            raise make_error(
                TypeError, f"In {path}, {name!r} has the unknown dtype {entry['dtype']}."
            )
        stored = dtypes.bfloat16() if dtype == "bfloat16" else np.dtype(dtype)
        values = np.frombuffer(entry["data"], stored).reshape(entry["shape"])
        arrays[name] = values.view(np.uint8) != 0 if dtype == "bool" else values
    header_length = int.from_bytes(contents[:_HEADER_LENGTH_BYTES], "little")
    header = json.loads(contents[_HEADER_LENGTH_BYTES : _HEADER_LENGTH_BYTES + header_length])
    return arrays, header.get(METADATA_KEY) or {}
