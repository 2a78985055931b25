"""JAX's programming model on a compiler of its own, fast on ordinary CPUs."""

import importlib as _importlib
import pkgutil as _pkgutil
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

import pullback.core.operating_system as _operating_system  # noqa: F401  It rejects Windows.
from pullback import lax, numpy, tree, tree_util
from pullback.ad_checkpoint import checkpoint, remat
from pullback.compat.importer import install
from pullback.configuration import (
    array_garbage_collection_guard,
    check_tracer_leaks,
    checking_leaks,
    clear_caches,
    config,
    debug_infs,
    debug_key_reuse,
    debug_nans,
    default_device,
    default_matmul_precision,
    default_prng_impl,
    enable_checks,
    enable_custom_prng,
    enable_x64,
    explain_cache_misses,
    legacy_prng_key,
    log_compiles,
    no_tracing,
    numpy_dtype_promotion,
    numpy_rank_promotion,
    softmax_custom_jvp,
    threefry_partitionable,
    transfer_guard,
)
from pullback.configuration import read_environment as _read_environment
from pullback.core import concretization as _conversions  # noqa: F401
from pullback.core.array import Array
from pullback.core.devices import Device
from pullback.core.dtypes import float0
from pullback.core.types import ShapeDtypeStruct
from pullback.custom_derivatives import closure_convert, custom_gradient, custom_jvp, custom_vjp
from pullback.numpy import methods as _methods  # noqa: F401
from pullback.numpy.indexing import make_dynamic_slice as ds
from pullback.placement import (
    block_until_ready,
    copy_to_host_async,
    default_backend,
    device_count,
    device_get,
    device_put,
    devices,
    live_arrays,
    local_device_count,
    local_devices,
    process_count,
    process_index,
    process_indices,
)
from pullback.runtime.state import get_num_threads, set_num_threads
from pullback.sharding import NamedSharding, make_mesh, reshard, set_mesh, typeof
from pullback.sharding import PartitionSpec as P
from pullback.transforms.abstract_eval import eval_shape, make_jaxpr
from pullback.transforms.callbacks import effects_barrier, pure_callback
from pullback.transforms.derivatives import (
    fwd_and_bwd,
    grad,
    jvp,
    linear_transpose,
    linearize,
    value_and_grad,
    vjp,
)
from pullback.transforms.jacobians import hessian, jacfwd, jacobian, jacrev
from pullback.transforms.jit import jit
from pullback.transforms.pmap import pmap
from pullback.transforms.scopes import (
    disable_jit,
    ensure_compile_time_eval,
    named_call,
    named_scope,
)
from pullback.transforms.vmap import vmap

if _TYPE_CHECKING:
    from pullback.distributed.arrays import (
        make_array_from_callback,
        make_array_from_process_local_data,
        make_array_from_single_device_arrays,
    )
    from pullback.distributed.mapping import shard_map, smap
    from pullback.experimental.sparse.jacobians import sparse_hessian as sparse_hessian
    from pullback.experimental.sparse.jacobians import sparse_jacobian as sparse_jacobian
    from pullback.pytree_dataclass import dataclass as dataclass
    from pullback.ref import Ref, empty_ref, free_ref, new_ref
    from pullback.reports import explain as explain
    from pullback.reports.environment import print_environment_info
    from pullback.saving import load as load
    from pullback.saving import save as save
    from pullback.transforms.rowwise import per_example_grad as per_example_grad
    from pullback.transforms.rowwise import rowwise_jacobian as rowwise_jacobian
    from pullback.transforms.tape import GradientTape as GradientTape
    from pullback.transforms.variables import Variable as Variable
    from pullback.tree_view import view as view

_LAZY_EXPORTS = {
    "GradientTape": "transforms.tape", "Variable": "transforms.variables",
    "dataclass": "pytree_dataclass",
    "explain": "reports",
    "Ref": "ref", "empty_ref": "ref", "free_ref": "ref", "new_ref": "ref",
    "load": "saving", "per_example_grad": "transforms.rowwise",
    "rowwise_jacobian": "transforms.rowwise", "save": "saving", "view": "tree_view",
    "make_array_from_callback": "distributed.arrays",
    "make_array_from_process_local_data": "distributed.arrays",
    "make_array_from_single_device_arrays": "distributed.arrays",
    "sparse_hessian": "experimental.sparse.jacobians",
    "sparse_jacobian": "experimental.sparse.jacobians",
    "print_environment_info": "reports.environment",
    "shard_map": "distributed.mapping", "smap": "distributed.mapping",
}  # fmt: skip
"""The module of each public name that is imported on first access."""

__version__ = "0.1.0"
__all__ = [
    "Array",
    "Device",
    "NamedSharding",
    "P",
    "Ref",
    "ShapeDtypeStruct",
    "array_garbage_collection_guard",
    "block_until_ready",
    "check_tracer_leaks",
    "checking_leaks",
    "checkpoint",
    "clear_caches",
    "closure_convert",
    "config",
    "copy_to_host_async",
    "custom_gradient",
    "custom_jvp",
    "custom_vjp",
    "debug_infs",
    "debug_key_reuse",
    "debug_nans",
    "default_backend",
    "default_device",
    "default_matmul_precision",
    "default_prng_impl",
    "device_count",
    "device_get",
    "device_put",
    "devices",
    "disable_jit",
    "ds",
    "effects_barrier",
    "empty_ref",
    "enable_checks",
    "enable_custom_prng",
    "enable_x64",
    "ensure_compile_time_eval",
    "eval_shape",
    "explain_cache_misses",
    "float0",
    "free_ref",
    "fwd_and_bwd",
    "get_num_threads",
    "grad",
    "hessian",
    "install",
    "jacfwd",
    "jacobian",
    "jacrev",
    "jit",
    "jvp",
    "lax",
    "legacy_prng_key",
    "linear_transpose",
    "linearize",
    "live_arrays",
    "local_device_count",
    "local_devices",
    "log_compiles",
    "make_array_from_callback",
    "make_array_from_process_local_data",
    "make_array_from_single_device_arrays",
    "make_jaxpr",
    "make_mesh",
    "named_call",
    "named_scope",
    "new_ref",
    "no_tracing",
    "numpy",
    "numpy_dtype_promotion",
    "numpy_rank_promotion",
    "pmap",
    "print_environment_info",
    "process_count",
    "process_index",
    "process_indices",
    "pure_callback",
    "remat",
    "reshard",
    "set_mesh",
    "set_num_threads",
    "shard_map",
    "smap",
    "softmax_custom_jvp",
    "threefry_partitionable",
    "transfer_guard",
    "tree",
    "tree_util",
    "typeof",
    "value_and_grad",
    "vjp",
    "vmap",
]  # fmt: skip


_read_environment()


def load_ipython_extension(shell: object) -> None:
    """Make `%load_ext pullback` call `install`."""
    install()


def __dir__() -> list[str]:
    modules = (module.name for module in _pkgutil.iter_modules(__path__))
    return sorted({*globals(), *_LAZY_EXPORTS, *modules})


def __getattr__(name: str) -> _Any:
    """Import lazy exports, and submodules such as `nn` and `random`, on first access."""
    if name in _LAZY_EXPORTS:
        return getattr(_importlib.import_module(f"{__name__}.{_LAZY_EXPORTS[name]}"), name)
    if name in ("losses", "metrics"):
        return getattr(_importlib.import_module(f"{__name__}.layers"), name)
    if name.startswith("_") or name not in __dir__():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _importlib.import_module(f"{__name__}.{name}")
