"""An order for dict keys that `<` does not sort, such as enum members and frozensets."""

import itertools
import numbers
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from pullback.core.errors import make_error


def is_strictly_sorted(keys: Sequence[Any]) -> bool:
    """Whether `keys` increase by value, or by type name and then value, as optree sorts them."""
    typed_keys = ((_get_type_name(key), key) for key in keys)
    return _is_increasing(keys) or _is_increasing(typed_keys)


def _is_increasing(values: Iterable[Any]) -> bool:
    try:
        return all(a < b for a, b in itertools.pairwise(values))
    except TypeError:
        return False


def sort_canonically[K: Hashable](keys: Iterable[K]) -> list[K]:
    """Return `keys` in an order that depends on their values alone."""
    sorted_keys = sorted(keys, key=_compute_sort_key)
    for a, b in itertools.pairwise(sorted_keys):
        if _compute_sort_key(a) == _compute_sort_key(b):
            message = f"The dict keys {a!r} and {b!r} cannot be ordered by <, repr or hash."
            raise make_error(
                ValueError, message, fix="Define __lt__ for them, or use an OrderedDict."
            )
    return sorted_keys


def _compute_sort_key(key: Any) -> tuple[Any, ...]:
    if isinstance(key, numbers.Complex) and key == key:  # 1, 1.0 and True are one key.
        return 0, key.real, key.imag
    if isinstance(key, str):
        return 1, key
    if isinstance(key, tuple):
        return 2, *map(_compute_sort_key, key)
    if isinstance(key, frozenset):
        return 3, *sorted(map(_compute_sort_key, key))
    # The default repr shows an address, which differs between equal keys.
    text = "" if type(key).__repr__ is vars(object)["__repr__"] else repr(key)
    return 4, _get_type_name(key), text, hash(key)


def _get_type_name(key: Any) -> str:
    return f"{type(key).__module__}.{type(key).__qualname__}"
