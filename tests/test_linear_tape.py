"""Un-jitted gradients have the same bits for any partition of the tape into cached blocks."""

import gc
import weakref
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pullback
import pullback.numpy as jnp
from pullback import GradientTape, Variable, grad, jit, jvp, nn, vjp, vmap
from pullback.core.admission_cache import AdmissionCache, clear_admission_caches
from pullback.interpreters import transpose_cache

OPERATIONS = [
    lambda x, y, condition: x * y,
    lambda x, y, condition: x + y,
    lambda x, y, condition: x + 0.25,  # Forwards its tangent.
    lambda x, y, condition: -x,
    lambda x, y, condition: jnp.tanh(x @ y),
    lambda x, y, condition: nn.relu(x) - y.T,
    lambda x, y, condition: jnp.where(condition, x, y),
    lambda x, y, condition: jnp.where(condition, x, 0),
    lambda x, y, condition: jnp.where(x > 0.5, jnp.sqrt(x), y),  # NaN where it is masked.
    lambda x, y, condition: jnp.maximum(x, y[0]),
]
jitted_sine = jit(jnp.sin)


def make_program(seed, length=24):
    """Return a random scalar function of two 3 by 3 matrices, whose values have several uses."""
    choices = np.random.default_rng(seed).integers(0, [len(OPERATIONS), 3, 3], (length, 3))

    def compute_loss(x, y):
        values, condition = [x, y, jitted_sine(x) if seed % 2 else x], x > y
        for index, left, right in choices:
            values.append(OPERATIONS[index](values[-1 - left], values[-1 - right], condition))
        return jnp.sum(values[-1] + values[-2])

    return compute_loss


def compute_gradients(loss, x, y):
    with GradientTape() as tape:
        tape.watch([x, y])
        value = loss(x, y)
    return [
        tape.gradient(value, [x, y], None, "zero"),
        grad(loss, (0, 1))(x, y),
        vjp(loss, x, y)[1](1.0),
        [dx[0] for dx in vmap(grad(loss, (0, 1)))(x[None], y[None])],
    ]


@pytest.mark.parametrize(("seed", "dtype"), [(0, "float32"), (1, "float32"), (2, "float16")])
def test_partition_does_not_change_bits(seed, dtype):
    loss = make_program(seed)
    x, y = jnp.asarray(np.random.default_rng(seed).uniform(-1, 1, (2, 3, 3)), dtype)

    def compute_with(threshold, block_sizes):
        clear_admission_caches()
        with (
            mock.patch.object(AdmissionCache, "admission_threshold", threshold),
            mock.patch.object(transpose_cache, "_BLOCK_STEP_COUNTS", block_sizes),
        ):
            return np.array(compute_gradients(loss, x, y))

    expected = compute_with(np.inf, ())
    for threshold, block_sizes in [(np.inf, (1,)), (0, (1,)), (0, (16, 4, 1)), (1, (5, 1))]:
        assert compute_with(threshold, block_sizes).tobytes() == expected.tobytes()
    direction = jnp.ones_like(x)
    slope = jvp(loss, (x, y), (direction, direction))[1]
    tolerance = 30 * np.finfo(dtype).eps * np.abs(expected[0]).sum()
    assert_allclose(expected.sum((1, 2, 3), float), float(slope), atol=tolerance)


def test_branches_and_side_effects_run_on_every_call():
    def count_factors(x, limit):
        y, exponent = x, 1
        while y < limit:
            y, exponent = y * x, exponent + 1
        exponents.append(exponent)
        return y

    exponents = []
    slopes = [grad(count_factors)(1.25, float(limit)) for limit in range(2, 2000, 60)]
    assert len({*exponents}) > 10
    assert_allclose(slopes, [n * 1.25 ** (n - 1) for n in exponents], 1e-5)


def test_tape_separates_sources_that_share_a_tangent():
    x = jnp.asarray(2.0)
    for _ in range(12):
        with GradientTape() as tape:
            tape.watch(x)
            y = x + 1
            z = y * y + x * (y + 2)
        assert_array_equal(tape.gradient(z, [x, y]), [13, 8])


def test_caches_do_not_retain_residuals():
    for _ in range(12):
        x = jnp.arange(3.0)
        grad(lambda x: jnp.sum(x * x))(x)
    reference = weakref.ref(x)
    del x
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("convert", [np.asarray, Variable])
def test_repeated_operator_reads_its_operand_again(convert):
    x = jnp.arange(3.0)
    for factor in range(12):
        weights = convert(np.full(3, factor, np.float32))
        assert_array_equal(x - weights, np.arange(3) - factor)
    weights = convert(np.ones(4, np.float32))
    with pytest.raises(TypeError, match="`weights`"):
        x - weights


def test_transposition_error_names_the_line_after_repeated_calls():
    @pullback.custom_jvp
    def identity(x):
        return x

    @identity.defjvp
    def square_tangent(primals, tangents):
        return primals[0], tangents[0] * tangents[0]

    for _ in range(12):
        with pytest.raises(NotImplementedError, match=r"tangents\[0\] \* tangents\[0\]"):
            grad(lambda x: jnp.sin(identity(x)))(1.0)
