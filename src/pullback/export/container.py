"""The file: a safetensors container of a JSON document, byte tensors and a checksum."""

import hashlib
import json
import re
from collections.abc import Mapping

import numpy as np
import safetensors
import safetensors.numpy

from pullback.core.array import Values
from pullback.core.errors import make_error
from pullback.export.schema import FormatError, Json, format_value, require

FORMAT_VERSION = 1
_VERSION_KEY = "pullback_export_version"
_DOCUMENT, _CHECKSUM = "document", "sha256"
_LENGTH_BYTES = 8


def _compute_checksum(tensors: Mapping[str, Values]) -> bytes:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode() + b"\0" + tensors[name].size.to_bytes(_LENGTH_BYTES, "little"))
        digest.update(tensors[name].data)
    return digest.digest()


def write_container(document: Json, tensors: Mapping[str, Values]) -> bytearray:
    text = json.dumps(document, separators=(",", ":"), allow_nan=False)
    contents = {**tensors, _DOCUMENT: np.frombuffer(text.encode(), np.uint8)}
    contents[_CHECKSUM] = np.frombuffer(_compute_checksum(contents), np.uint8)
    return bytearray(safetensors.numpy.save(contents, {_VERSION_KEY: str(FORMAT_VERSION)}))


def _check_version(blob: bytes) -> None:
    """Read the version before anything else, since a newer file may differ in all the rest."""
    require(blob, "it is empty")
    require(not blob.startswith(b"version https://git-lfs"), "it is a Git LFS pointer")
    require(blob[_LENGTH_BYTES:].startswith(b"{"), "it is not in pullback's export format")
    header_end = _LENGTH_BYTES + int.from_bytes(blob[:_LENGTH_BYTES], "little")
    require(header_end <= len(blob), "it is truncated, or not in pullback's export format")
    match _parse_json(blob[_LENGTH_BYTES:header_end]):
        case {"__metadata__": dict() as metadata} if _VERSION_KEY in metadata:
            version = metadata[_VERSION_KEY]
        case _:
            raise FormatError("it is a safetensors file that holds no exported function")
    is_number = type(version) is str and re.fullmatch("[1-9][0-9]{0,8}", version)
    require(is_number, f"its version is {format_value(version)}")
    if int(version) > FORMAT_VERSION:
        raise make_error(
            ValueError,
            f"The exported function has format version {version}, but this release of pullback "
            f"reads up to version {FORMAT_VERSION}.",
            fix="Upgrade pullback.",
        )


def _parse_json(data: bytes) -> Json:
    try:
        return json.loads(data.decode())
    except ValueError as error:
        raise FormatError(f"its JSON is invalid: {error}") from None


def read_container(blob: bytes) -> tuple[Json, dict[str, Values]]:
    """Return the document and the tensors. They take memory in proportion to `blob`."""
    _check_version(blob)
    try:
        entries = safetensors.deserialize(blob)  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        raise FormatError(f"it is truncated or damaged ({error})") from None
    require(all(x["dtype"] == "U8" for _, x in entries), "a tensor does not have the dtype U8")
    tensors = {name: np.frombuffer(x["data"], np.uint8) for name, x in entries}
    require({_DOCUMENT, _CHECKSUM} <= tensors.keys(), "it lacks its document or its checksum")
    checksum = tensors.pop(_CHECKSUM).tobytes()
    require(checksum == _compute_checksum(tensors), "it is damaged: its checksum does not match")
    return _parse_json(tensors.pop(_DOCUMENT).tobytes()), tensors
