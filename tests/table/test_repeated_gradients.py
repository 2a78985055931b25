"""A gradient outside `jit` has the same bits before and after its operations are cached."""

from unittest import mock

import numpy as np
import pytest

import pullback
import pullback.numpy as jnp
from pullback.core import dtypes
from pullback.core.admission_cache import AdmissionCache, clear_admission_caches
from pullback.core.array import as_array
from table.test_table import CASES, Call

LABELS = [label for label, case in CASES.items() if case.traceable and case.smooth]


def compute_gradients(call):
    """Return the bytes of the gradients by `grad` and by a tape, in each inexact operand."""
    arrays = [as_array(x) for x in call.arrays]
    indices = tuple(index for index, x in enumerate(arrays) if dtypes.is_inexact(x.dtype))

    def compute_loss(*arrays):
        results = pullback.tree.leaves(call.run_pullback(*arrays))
        inexact = [
            y for y in results if isinstance(y, pullback.Array) and dtypes.is_inexact(y.dtype)
        ]
        return sum([jnp.sum(jnp.sin(jnp.real(y))) for y in inexact], jnp.zeros(()))

    sources = [arrays[index] for index in indices]
    with pullback.GradientTape() as tape:
        tape.watch(sources)
        loss = compute_loss(*arrays)
    gradients = (
        *tape.gradient(loss, sources, None, "zero"),
        *pullback.grad(compute_loss, indices)(*arrays),
    )
    return [(x.aval, repr(np.asarray(x).tolist())) for x in gradients]


@pytest.mark.parametrize("label", LABELS[::13])
def test_cached_gradient_has_the_same_bits(label):
    call = Call(CASES[label])
    clear_admission_caches()
    with mock.patch.object(AdmissionCache, "admission_threshold", np.inf):
        expected = compute_gradients(call)
    with mock.patch.object(AdmissionCache, "admission_threshold", 0):
        assert [compute_gradients(call) for _ in range(2)] == [expected] * 2
