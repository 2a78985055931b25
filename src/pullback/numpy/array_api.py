"""The inspection API of the array API standard."""

from typing import Any

from pullback.backends.cpu.device import CPU
from pullback.core import dtypes
from pullback.core.devices import Device
from pullback.core.dtypes import DType
from pullback.numpy.scalar_types import isdtype
from pullback.placement import local_devices

__all__ = ["__array_api_version__", "__array_namespace_info__"]
__array_api_version__ = "2024.12"

_DTYPE_NAMES = [
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float32",
    "float64", "complex64", "complex128",
]  # fmt: skip


class __array_namespace_info__:
    """The devices, dtypes and capabilities under the current settings."""

    def capabilities(self) -> dict[str, Any]:
        # Masks and shapes that depend on values do work, but not under `jit`.
        return {"boolean indexing": False, "data-dependent shapes": False, "max dimensions": 64}

    def default_device(self) -> Device:
        return local_devices()[0]

    def devices(self) -> list[Device]:
        return list(dict.fromkeys([*local_devices(), CPU]))

    def default_dtypes(self, *, device: Any = None) -> dict[str, DType]:
        kinds = {
            "real floating": float,
            "complex floating": complex,
            "integral": int,
            "indexing": int,
        }
        return {kind: dtypes.get_default_dtype(scalar) for kind, scalar in kinds.items()}

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, DType]:
        candidates = map(dtypes.canonicalize, _DTYPE_NAMES)
        return {dtype.name: dtype for dtype in candidates if kind is None or isdtype(dtype, kind)}
