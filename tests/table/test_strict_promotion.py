"""The strict promotion modes reject a case of the table only where JAX rejects it too."""

import jax
import numpy as np
import pytest

import pullback
from pullback.core import settings
from pullback.core.array import as_array
from table.test_table import CASE_MODULES, Call, resolve

STRICT_MODES = {"numpy_dtype_promotion": "strict", "numpy_rank_promotion": "raise"}


def violates_strict_mode(function, *arrays):
    try:
        function(*arrays)
    except (TypeError, ValueError) as exception:
        if "_promotion" not in str(exception):
            raise
        return True
    return False


def is_rejected_by_jax(call, needs_x64):
    apply_jax = lambda *arrays: call.apply(resolve(f"jax.{call.case.name}"), *arrays)
    function = (lambda *xs: jax.eval_shape(apply_jax, *xs)) if call.case.traceable else apply_jax
    with (
        jax.enable_x64(needs_x64),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
    ):
        return violates_strict_mode(function, *call.arrays)


@pytest.mark.parametrize("module", CASE_MODULES, ids=lambda module: module.__name__)
def test_strict_modes_ignore_library_internals(module):
    rejected_cases = []
    for case in module.CASES:
        call = Call(case)
        needs_x64 = any(x.dtype.name.endswith(("t64", "128")) for x in call.arrays)
        with settings.override(enable_x64=needs_x64, **STRICT_MODES):
            # Tracing runs all of the function's Python, and compiles nothing.
            run = call.run_pullback
            function = (
                (lambda *xs, run=run: pullback.eval_shape(run, *xs)) if case.traceable else run
            )
            is_rejected = violates_strict_mode(function, *map(as_array, call.arrays))
        if is_rejected and not is_rejected_by_jax(call, needs_x64):
            rejected_cases.append((case.name, [(x.dtype.name, np.shape(x)) for x in call.arrays]))
    assert not rejected_cases, str(rejected_cases)
