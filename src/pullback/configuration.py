"""`config` and the context managers: JAX's options, implemented on `core.settings`.

An option is either implemented or ignored. An ignored option tunes a component that pullback does
not have, so it cannot change a result. An unimplemented option that would change results or add a
check accepts only the value that matches pullback's behavior.
"""

import contextlib
import itertools
import os
import sys
from collections.abc import Iterator
from typing import Any

from pullback.compiler import cache
from pullback.control import debug_nans as _nan_tracking  # noqa: F401  (It assigns its hook.)
from pullback.core import allocator, nan_payloads, options, settings, tracebacks
from pullback.core.errors import append_error_note, make_error
from pullback.core.types import as_integer
from pullback.eager.dispatch import clear_eager_cache
from pullback.placement import as_default_device, select_platform
from pullback.transforms.jit import Jitted

_BOOLEAN_CHOICES = (False, True)
_SETTINGS: dict[str, tuple[Any, ...]] = {
    "jax_enable_x64": _BOOLEAN_CHOICES,
    "jax_default_device": (),
    "jax_default_matmul_precision": (
        None, "default", "high", "highest", "bfloat16", "tensorfloat32", "float32", "F16_F16_F16",
        "F16_F16_F32", "BF16_BF16_BF16", "BF16_BF16_F32", "BF16_BF16_F32_X3", "BF16_BF16_F32_X6",
        "BF16_BF16_F32_X9", "TF32_TF32_F32", "TF32_TF32_F32_X3", "F32_F32_F32", "F64_F64_F64",
    ),
    "jax_default_prng_impl": ("threefry2x32", "rbg", "unsafe_rbg"),
    "jax_random_seed_offset": (),
    "jax_disable_jit": _BOOLEAN_CHOICES,
    "jax_debug_nans": _BOOLEAN_CHOICES,
    "jax_debug_infs": _BOOLEAN_CHOICES,
    "jax_check_static_indices": _BOOLEAN_CHOICES,
    "jax_check_tracer_leaks": _BOOLEAN_CHOICES,
    "jax_explicit_x64_dtypes": ("warn", "allow", "error"),
    "jax_legacy_prng_key": ("allow", "warn", "error"),
    "jax_legacy_random_uniform": _BOOLEAN_CHOICES,
    "jax_high_dynamic_range_gumbel": _BOOLEAN_CHOICES,
    "jax_random_normal_mode": ("low", "high", "highest"),
    "jax_numpy_rank_promotion": ("allow", "warn", "raise"),
    "jax_numpy_dtype_promotion": ("standard", "strict"),
}  # fmt: skip
_DIAGNOSTICS = dict.fromkeys(
    ["jax_explain_cache_misses", "jax_log_compiles", "jax_no_tracing"], _BOOLEAN_CHOICES
)
_FIXED_OPTIONS: dict[str, tuple[Any, ...]] = {
    "jax_allow_f16_reductions": (True,),
    "jax_array_garbage_collection_guard": (None, "allow"),
    "jax_cpu_flush_subnormals": (False,),
    "jax_debug_key_reuse": (False,),
    "jax_disallow_mesh_context_manager": (False,),
    "jax_enable_custom_prng": (False,),
    "jax_error_checking_behavior_divide": ("ignore",),
    "jax_error_checking_behavior_nan": ("ignore",),
    "jax_error_checking_behavior_oob": ("ignore",),
    "jax_no_execution": (False,),
    "jax_threefry_partitionable": (True,),
}
_IGNORED_OPTIONS: dict[str, Any] = {
    "jax_captured_constants_warn_bytes": 2 * 10**9,
    "jax_compilation_cache_dir": None,
    "jax_compilation_cache_max_size": -1,
    "jax_cpu_collectives_implementation": "gloo",
    "jax_cpu_enable_async_dispatch": True,
    "jax_debug_log_modules": None,
    "jax_disable_most_optimizations": False,
    "jax_enable_checks": False,
    "jax_enable_compilation_cache": True,
    "jax_include_full_tracebacks_in_locations": True,
    "jax_logging_level": "NOTSET",
    "jax_memory_fitting_level": "O2",
    "jax_optimization_level": "UNKNOWN",
    "jax_persistent_cache_enable_xla_caches": None,
    "jax_persistent_cache_min_compile_time_secs": 1.0,
    "jax_persistent_cache_min_entry_size_bytes": 0,
    "jax_raise_persistent_cache_errors": False,
    "jax_softmax_custom_jvp": False,
    "jax_transfer_guard": None,
    "jax_transfer_guard_device_to_device": None,
    "jax_transfer_guard_device_to_host": None,
    "jax_transfer_guard_host_to_device": None,
    "jax_use_shardy_partitioner": True,
}
_PLATFORMS = {"jax_platform_name": "", "jax_platforms": None}
_CHOICES = _SETTINGS | _DIAGNOSTICS | _FIXED_OPTIONS
_process_options = options.process_values
_process_options |= (
    _IGNORED_OPTIONS
    | _PLATFORMS
    | {name: v[0] for name, v in (_DIAGNOSTICS | _FIXED_OPTIONS).items()}
)
_process_options["jax_num_cpu_devices"] = -1
_process_options["jax_traceback_filtering"] = tracebacks.filtering
tracebacks.install_hooks()


def _normalize_name(name: str) -> str:
    """Add the "jax_" prefix to `name` if it is an option that pullback documents without it."""
    allows_short_name = name in ("debug_nans", "traceback_filtering", "default_device")
    return f"jax_{name}" if allows_short_name else name


def _make_unknown_option_error(name: str) -> Exception:
    from difflib import get_close_matches

    close_matches = get_close_matches(name, [*_SETTINGS, *_process_options], 1, 0.75)
    fix = (
        f"Did you mean {close_matches[0]!r}?"
        if close_matches
        else "config.values lists pullback's options."
    )
    return make_error(AttributeError, f"Unrecognized config option: {name}", fix=fix)


def _validate_option(name: str, value: Any) -> Any:
    if name not in _SETTINGS and name not in _process_options:
        raise _make_unknown_option_error(name)
    if name == "jax_default_device":
        return as_default_device(value)
    if name == "jax_num_cpu_devices" and not (type(value) is int and (value > 0 or value == -1)):
        raise make_error(ValueError, f"{name} must be a positive integer or -1, but got {value!r}.")
    if name == "jax_random_seed_offset":
        return as_integer(value)
    if name not in _CHOICES:
        return value
    choices = _CHOICES[name]
    if value not in choices:
        allowed = " or ".join(map(repr, choices))
        raise make_error(ValueError, f"In pullback, {name} can be {allowed}, but not {value!r}.")
    return choices[choices.index(value)]  # So that 1 becomes True.


class Config:
    """The options, by JAX's names. Read one as an attribute, and change it with `update`."""

    __slots__ = ()

    def update(self, name: str, val: Any) -> None:
        """Set an option for the whole process."""
        name = _normalize_name(name)
        value = _validate_option(name, val)
        if name == "jax_traceback_filtering":
            tracebacks.set_filtering(value)
        elif name in _PLATFORMS and value:
            settings.update(default_device=select_platform(value))
        if name in _SETTINGS:
            settings.update(**{name.removeprefix("jax_"): value})
        else:
            _process_options[name] = value

    def read(self, name: str) -> Any:
        """Return the value of the option `name` in this thread."""
        name = _normalize_name(name)
        if name in _SETTINGS:
            return getattr(settings.active.settings, name.removeprefix("jax_"))
        if name not in _process_options:
            raise _make_unknown_option_error(name)
        return options.get_option(name)

    __getattr__ = read

    def __setattr__(self, name: str, value: Any) -> None:
        fix = f"Write config.update({name!r}, {value!r})."
        raise make_error(AttributeError, "An option cannot be assigned to.", fix=fix)

    @property
    def values(self) -> dict[str, Any]:
        return {name: self.read(name) for name in [*_SETTINGS, *_process_options]}

    @property
    def x64_enabled(self) -> bool:
        return settings.active.settings.enable_x64

    def parse_flags_with_absl(self) -> None:
        """Set options from arguments in `sys.argv`: --jax_name=value, --jax_name, --nojax_name."""
        for argument in itertools.takewhile("--".__ne__, sys.argv[1:]):
            name, _, text = argument.removeprefix("--").partition("=")
            if argument.startswith("--jax_"):
                self.update(name, _parse_value(name, text or "true"))
            elif argument.startswith("--nojax_"):
                self.update(name.removeprefix("no"), False)

    def config_with_absl(self) -> None:
        """Accepted from programs that use absl. No flag is defined, so absl rejects --jax_name."""


config = Config()


class Option:
    """A context manager and decorator: `option(value)` overrides the option in this thread."""

    def __init__(self, name: str) -> None:
        self.name = name

    @property
    def value(self) -> Any:
        return config.read(self.name)

    def get_global(self) -> Any:
        """Return the value for the process, whatever this thread overrides it with."""
        if self.name in _SETTINGS:
            return getattr(type(settings.active).settings, self.name.removeprefix("jax_"))
        return _process_options[self.name]

    @contextlib.contextmanager
    def __call__(self, new_val: Any = True) -> Iterator[None]:
        value = _validate_option(self.name, new_val)
        if self.name in _SETTINGS:
            with settings.override(**{self.name.removeprefix("jax_"): value}):
                yield
        else:
            with options.override_option(self.name, value):
                yield


class _DebugNans(Option):
    @contextlib.contextmanager
    def __call__(self, new_val: Any = True) -> Iterator[None]:
        with super().__call__(new_val):
            yield
        if new_val and not self.value:
            nan_payloads.check_unread_nans()


enable_x64 = Option("jax_enable_x64")
numpy_rank_promotion = Option("jax_numpy_rank_promotion")
numpy_dtype_promotion = Option("jax_numpy_dtype_promotion")
default_matmul_precision = Option("jax_default_matmul_precision")
default_device = Option("jax_default_device")
default_prng_impl = Option("jax_default_prng_impl")
threefry_partitionable = Option("jax_threefry_partitionable")
checking_leaks = check_tracer_leaks = Option("jax_check_tracer_leaks")
debug_infs = Option("jax_debug_infs")
debug_nans = _DebugNans("jax_debug_nans")
array_garbage_collection_guard = Option("jax_array_garbage_collection_guard")
enable_custom_prng = Option("jax_enable_custom_prng")
enable_checks = Option("jax_enable_checks")
log_compiles = Option("jax_log_compiles")
explain_cache_misses = Option("jax_explain_cache_misses")
legacy_prng_key = Option("jax_legacy_prng_key")
no_tracing = Option("jax_no_tracing")
transfer_guard = Option("jax_transfer_guard")
transfer_guard_device_to_device = Option("jax_transfer_guard_device_to_device")
transfer_guard_device_to_host = Option("jax_transfer_guard_device_to_host")
transfer_guard_host_to_device = Option("jax_transfer_guard_host_to_device")
debug_key_reuse = Option("jax_debug_key_reuse")
softmax_custom_jvp = Option("jax_softmax_custom_jvp")

_BOOLEAN_SPELLINGS = dict.fromkeys(["true", "t", "yes", "y", "on"], True)
_BOOLEAN_SPELLINGS |= dict.fromkeys(["false", "f", "no", "n", "off"], False)


_applied_variables: dict[str, str] = {}


def _parse_value(name: str, text: str) -> Any:
    """Parse `text`, case-insensitively, as a value of the option `name`."""
    text = text.lower()
    if text.lstrip("-").isdigit():
        return int(text)
    spellings = _BOOLEAN_SPELLINGS | {
        str(choice).lower(): choice for choice in _CHOICES.get(name, ())
    }
    return spellings.get(text, text)


def read_environment() -> None:
    """Apply each variable, such as JAX_ENABLE_X64, that has changed since it was last read."""
    # JAX_DEFAULT_DEVICE overrides JAX_PLATFORMS.
    for name in ["jax_num_cpu_devices", *_PLATFORMS, *_CHOICES]:
        text = os.environ.get(name.upper(), "")
        if text and text != _applied_variables.get(name):
            try:
                config.update(name, _parse_value(name, text))
            except ValueError as exception:
                append_error_note(exception, f"The environment has {name.upper()}={text}.")
                raise
            _applied_variables[name] = text


def adopt_jax_dialect() -> None:
    """Switch the process to JAX's semantics, and reread variables set before `import jax`."""
    settings.update(**settings.JAX_DIALECT)
    read_environment()


def clear_dispatch_caches() -> None:
    """Clear the caches of `jit` and of eager execution, but keep the compiled code."""
    for jitted in Jitted.instances.values():
        jitted.clear_cache()
    clear_eager_cache()


def clear_caches() -> None:
    """Clear all cached traces and compiled code, and release the memory of freed arrays."""
    clear_dispatch_caches()
    cache.clear()
    allocator.release_idle_memory()
