"""Running one primitive outside `jit`, on NumPy or as compiled code."""

import functools
from collections.abc import Sequence

import numpy as np

from pullback.core import dtypes, hooks
from pullback.core.admission_cache import clear_admission_caches
from pullback.core.array import Array, Concrete
from pullback.core.options import log_compile
from pullback.core.primitive import Primitive
from pullback.core.tracing import IGNORE_FP_ERRORS, Runner
from pullback.core.types import ArrayType
from pullback.eager.rules import get_eager_rules


@functools.lru_cache(4096)
def get_runner(primitive: Primitive, *types: ArrayType) -> Runner:
    """Return `primitive` as a function of `Concrete` arrays of `types`."""
    results = primitive.wrap_results(primitive.abstract_eval(*types))
    rules = get_eager_rules(primitive)
    if primitive.needs_legalization(types) or not rules.runs_on_numpy(types, results):
        log_compile(primitive.name, types)
        return hooks.listener.compile_primitive(primitive, types, hooks.cpu.compile_primitive)
    impl, storage_dtypes = (
        rules.specialize_impl(*types),
        [dtypes.get_storage_dtype(aval.dtype) for aval in results],
    )

    def run_many(args: Sequence[Concrete]) -> Sequence[Array]:
        values = impl(*[x.values for x in args])
        return [
            Concrete(t, np.asarray(v, d, "C")) for t, v, d in zip(results, values, storage_dtypes)
        ]

    def run_one(args: Sequence[Concrete]) -> Sequence[Array]:
        values = impl(*[x.values for x in args])
        return (Concrete(results[0], np.asarray(values, storage_dtypes[0], "C")),)

    run = run_many if primitive.multiple_results else run_one
    # The cast to the storage dtype may overflow too, so it runs in the same context as `impl`.
    return hooks.listener.wrap_numpy_function(lambda *args: IGNORE_FP_ERRORS.copy().run(run, args))


def clear_eager_cache() -> None:
    get_runner.cache_clear()
    clear_admission_caches()


def is_host_scalar_operation(primitive: Primitive, types: Sequence[ArrayType]) -> bool:
    """Whether `primitive` maps the scalar `types` to scalars on NumPy."""
    results = primitive.wrap_results(primitive.abstract_eval(*types))
    is_scalar = not any(y.shape for y in results)
    return is_scalar and get_eager_rules(primitive).runs_on_numpy(types, results)
