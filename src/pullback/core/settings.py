"""The settings that change what a program means. All of them are part of `jit`'s cache key."""

import dataclasses
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal

from pullback.core.locks import intern_lock

if TYPE_CHECKING:
    from pullback.core.devices import Device

VERIFY = bool(os.environ.get("PULLBACK_VERIFY"))
"""Whether internal invariants are checked, as they are in the tests."""
Strictness = Literal["allow", "warn", "raise"]


@dataclasses.dataclass(frozen=True, eq=False)
class Settings:
    """The defaults are the dialect of `import pullback`; `JAX_DIALECT` holds what differs.

    Equal settings are one object, so that a hot path compares and hashes them by identity.
    """

    check_bounds: bool = True
    """An index out of range, with no `mode=`, raises instead of being clamped or dropped."""
    narrow_64: bool = False
    """64-bit dtypes become 32-bit ones, unless `enable_x64`."""
    sort_dicts: bool = False
    """Dicts come out of a pytree operation with sorted keys, not in insertion order."""
    warn_deprecated: bool = False
    """Calls that JAX deprecates warn, so that a program stays valid for its later versions."""
    enable_x64: bool = False
    """Python scalars, lists, `zeros` and `arange` are 64-bit."""
    explicit_x64_dtypes: Literal["warn", "allow", "error"] = "warn"
    """What a `dtype=` argument of 64 bits does under `narrow_64`."""
    check_static_indices: bool = False
    """A Python integer out of range raises in the mode "promise_in_bounds"."""
    record_index_checks: bool = False
    """Indices get a `Check` node in every mode but "clip", for `checkify` to report."""
    check_tracer_leaks: bool = False
    legacy_prng_key: Literal["allow", "warn", "error"] = "allow"
    legacy_random_uniform: bool = True
    """Uniform samples have as many random bits as the mantissa, not one more."""
    high_dynamic_range_gumbel: bool = False
    """The default `mode` of `random.gumbel` is "high"."""
    random_normal_mode: Literal["low", "high", "highest"] = "low"
    default_prng_impl: str = "threefry2x32"
    random_seed_offset: int = 0
    has_symbolic_sizes: bool = False
    """The graph must have one form at all sizes, so no transform picks an algorithm by size."""
    debug_infs: bool = False
    disable_jit: bool = False
    debug_nans: bool = False
    """A NaN that reaches a result raises. Set it through `config`, which starts the tracking."""
    numpy_rank_promotion: Strictness = "allow"
    numpy_dtype_promotion: Literal["standard", "strict"] = "standard"
    default_matmul_precision: str | None = None
    default_device: "Device | None" = None
    """The GPU for new arrays and for operations on uncommitted arrays. None is the CPU."""
    mesh: Any = None
    """The `Mesh` of `set_mesh`."""
    abstract_mesh: Any = None
    """The `AbstractMesh` of `use_abstract_mesh`."""


JAX_DIALECT = {
    "check_bounds": False,
    "narrow_64": True,
    "sort_dicts": True,
    "warn_deprecated": True,
}

_interned: dict[tuple[Any, ...], Settings] = {}


def _replace_settings(settings: Settings, changes: dict[str, Any]) -> Settings:
    new = dataclasses.replace(settings, **changes)
    return _interned.setdefault(tuple(vars(new).values()), new)


class _ActiveSettings(threading.local):
    """The class holds the process's settings, and an instance a thread's override of them."""

    settings = _replace_settings(Settings(), {})


active = _ActiveSettings()


def update(**changes: Any) -> None:
    """Change settings for the whole process."""
    with intern_lock:
        _ActiveSettings.settings = _replace_settings(_ActiveSettings.settings, changes)
    if "settings" in vars(active):
        active.settings = _replace_settings(active.settings, changes)


def update_thread(**changes: Any) -> None:
    """Change settings for this thread."""
    active.settings = _replace_settings(active.settings, changes)
    if active.settings is _ActiveSettings.settings:
        del active.settings


@contextmanager
def override(**changes: Any) -> Iterator[None]:
    """Change settings for this thread, within a `with` block."""
    outer = vars(active).get("settings")
    active.settings = _replace_settings(active.settings, changes)
    try:
        yield
    finally:
        if outer is None:
            del active.settings
        else:
            active.settings = outer
