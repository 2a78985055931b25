"""Loops tiled along the batch axis, compared with the same loops on the full batch."""

from unittest import mock

import numpy as np
import pytest
from fuzz import checks
from fuzz.compiler_configs import CompilerConfig

import pullback.numpy as jnp
from pullback import lax, vmap
from pullback.backends.cpu import tuning
from pullback.backends.cpu.tiling import loops
from pullback.compiler.stages.ir import LoopKernel
from pullback.core.array import as_array

TABLE = np.int32([3, 1, 4, 1, 5])


def collatz(x):
    step = lambda s: (jnp.where(s[0] % 2, 3 * s[0] + 1, s[0] // 2), s[1] + 1)
    return lax.while_loop(lambda s: s[0].max() > 4, step, (x, 0))


def fori_with_indexing(x):
    def step(i, x):
        gathered = jnp.take(TABLE, x[0], mode="clip") + x.at[i % 2].get(mode="clip") % 7
        return x.at[i % 3].add(gathered + i, mode="drop")

    return [lax.fori_loop(0, 5, step, x)]


def scan_with_unbatched_carry(x):
    step = lambda carry, n: ((carry[0] * n % 11, carry[1] + n), (carry[0].sum(), carry[1]))
    (last, total), rows = lax.scan(step, (x, 0), jnp.arange(1, 5))
    return last, total, *rows


def scan_with_complex_outputs(x):
    step = lambda z, n: (z * 1j + n, z)
    return lax.scan(step, x * (1 + 1j), jnp.arange(7.0))


def mix_batch_elements(xs):
    return [lax.fori_loop(0, 3, lambda _, xs: xs + xs[::-1], xs)]


@pytest.mark.parametrize("max_task_cycles", [1e9, 60])
@pytest.mark.parametrize(
    ("f", "is_tiled"),
    [
        (vmap(collatz), True),
        (vmap(fori_with_indexing), True),
        (vmap(scan_with_unbatched_carry), True),
        (vmap(scan_with_complex_outputs, out_axes=(0, 1)), True),
        (mix_batch_elements, False),
    ],
)
def test_tiled_loop_matches_untiled(f, is_tiled, max_task_cycles):
    args, list_outputs = [as_array(np.arange(1, 70, dtype="i4").reshape(23, 3))], lambda x: [*f(x)]
    spy = mock.patch.object(
        loops._LoopTiling, "apply_tiled", autospec=True, side_effect=loops._LoopTiling.apply_tiled
    )
    with spy as in_tiles, mock.patch.object(tuning, "MAX_LOOP_TASK_CYCLES", max_task_cycles):
        actual = checks.run_compiled(list_outputs, args, CompilerConfig(1, "", 2, ("tiled loops",)))
    for actual_leaf, expected_leaf in zip(
        actual, checks.run_reference(list_outputs, args, exact=True), strict=True
    ):
        np.testing.assert_array_equal(actual_leaf, expected_leaf, strict=True)
    assert in_tiles.called == is_tiled or max_task_cycles < 1e9


def test_out_of_place_scan_outputs_stay_within_tile():
    args, f = (
        [as_array(np.arange(69, dtype="i4").reshape(23, 3))],
        vmap(scan_with_complex_outputs, 0, (0, 1)),
    )
    with mock.patch.object(LoopKernel, "get_copy_source", return_value=None):
        _, actual = checks.run_compiled(
            lambda x: [*f(x)], args, CompilerConfig(1, "", 2, ("tiled loops",))
        )
    np.testing.assert_array_equal(
        actual, checks.run_reference(lambda x: [*f(x)], args, exact=True)[1]
    )
