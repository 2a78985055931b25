"""NaN provenance. Under `debug_nans`, each NaN carries the ID of its origin.

The ID is in the NaN's payload bits, so it moves with the element, and disappears when `where`
discards it. `control.nan_tracking` writes the IDs. This module reads and reports them.
"""

import threading
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pullback.core import dtypes
from pullback.core.errors import make_error
from pullback.core.locks import intern_lock
from pullback.core.source_info import Source
from pullback.core.weak_table import WeakValueTable

OriginIds = NDArray[np.int32]
"""The origin ID of each element, or `UNKNOWN` or `NOT_NAN`. Earlier origins have lower IDs."""
UNKNOWN, NOT_NAN = 2**31 - 2, 2**31 - 1
_MAX_PAYLOAD_BITS = 16


class Origin(NamedTuple):
    source: Source | None
    event: str
    fix: str


_origin_ids: dict[Hashable, int] = {}
_origins: dict[int, Origin] = {}
_payload_tables: dict[dtypes.DType, OriginIds] = {}


class _UnreadArrays(threading.local):
    """The arrays with NaNs that no operation has read, and so none has discarded."""

    def __init__(self) -> None:
        self.alive = WeakValueTable[int, Any]()
        self.latest: Iterable[Any] = ()


unread_arrays = _UnreadArrays()


def register_origin(operation: Hashable, origin: Origin) -> int:
    """Return the ID of `origin`, which is unique per `operation` and source line."""
    with intern_lock:
        origin_id = _origin_ids.setdefault((operation, origin.source), len(_origin_ids))
        _origins[origin_id] = origin
    return origin_id


def _get_payload_table(dtype: dtypes.DType) -> OriginIds:
    """Return the latest origin ID for each payload of `dtype`. bfloat16 has only 63 payloads."""
    if dtype not in _payload_tables:
        size = 1 << min(dtypes.finfo(dtype).nmant - 1, _MAX_PAYLOAD_BITS)
        _payload_tables.setdefault(dtype, np.full(size, UNKNOWN, np.int32))
    return _payload_tables[dtype]


def _view_bits(component: NDArray[Any]) -> NDArray[Any]:
    return component.view(f"u{component.itemsize}")


def _list_real_components(values: NDArray[Any]) -> list[NDArray[Any]]:
    kind = dtypes.get_kind(values.dtype)
    return [values.real, values.imag] if kind == "c" else [values] * (kind == "f")


def has_nan(values: NDArray[Any]) -> bool:
    return dtypes.is_inexact(values.dtype) and bool((values != values).any())


def read_origin_ids(values: NDArray[Any]) -> OriginIds:
    origin_ids = np.full(values.shape, NOT_NAN, np.int32)
    for component in _list_real_components(values):
        table = _get_payload_table(component.dtype)
        np.minimum(
            origin_ids,
            table[_view_bits(component) & len(table) - 1],
            out=origin_ids,
            where=component != component,
        )
    return origin_ids


def write_origin_ids(values: NDArray[Any], origin_ids: OriginIds) -> NDArray[Any]:
    """Return a copy of `values` whose NaN payloads encode `origin_ids`."""
    values = values.copy()
    for component in _list_real_components(values):
        table, is_nan, bits = (
            _get_payload_table(component.dtype),
            component != component,
            _view_bits(component),
        )
        payloads = origin_ids[is_nan] % (len(table) - 1) + 1
        table[payloads] = origin_ids[is_nan]
        bits[is_nan] = _view_bits(np.array(np.nan, component.dtype)) | payloads.astype(bits.dtype)
    return values


def check_nans(results: Iterable[NDArray[Any]], destination: str) -> None:
    """Raise if any of `results` holds a NaN of known origin, and name the earliest."""
    candidates = [
        (int(read_origin_ids(values).min()), values) for values in results if has_nan(values)
    ]
    origin_id, values = min(candidates, key=lambda pair: pair[0], default=(UNKNOWN, None))
    if origin_id == UNKNOWN or values is None:
        return
    unread_arrays.alive.clear()
    unread_arrays.latest = ()
    origin, indices = _origins[origin_id], np.argwhere(read_origin_ids(values) == origin_id)
    count = f"{len(indices)} of its {values.size} elements, from index {indices[0].tolist()}"
    raise make_error(
        FloatingPointError,
        f"invalid value (nan) encountered in {origin.event}.",
        [f"It reached {destination}" + f", in {count}" * bool(values.ndim) + "."],
        fix=origin.fix,
        source=origin.source,
    )


def check_unread_nans() -> None:
    arrays, unread_arrays.latest = [*unread_arrays.alive.values(), *unread_arrays.latest], ()
    unread_arrays.alive.clear()
    check_nans([x.values for x in arrays], "the end of the debug_nans block")
