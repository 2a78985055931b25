"""Contractions over arbitrary axes and layouts, compared with a term-by-term oracle."""

import functools

import numpy as np
import oracles
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import FLOAT_DTYPES, MODES, SIZES

from pullback import lax
from pullback.primitives.contraction import Contract

FEWER_EXAMPLES = settings(
    max_examples=max(settings().max_examples // 3, 1)
)  # These compile several kernels.


@st.composite
def contraction_cases(draw, max_terms=300_000):
    """Draw the extent of each label, and the labels of both operands and the result."""
    # A label's role lists its arrays (lhs, rhs, out): batch, contracted or free axis.
    counts = {"lro": (0, 1, 0, 2), "lr": (1, 1, 2, 0), "lo": (1, 1, 2, 0), "ro": (1, 1, 2, 0)}
    roles = [role for role in counts for _ in range(draw(st.sampled_from(counts[role])))]
    sizes = st.one_of(SIZES, SIZES, st.sampled_from([47, 48, 64, 65, 100, 129]))
    extents = oracles.shrink_sizes([draw(sizes) for _ in roles], max_terms)
    if roles and draw(st.integers(0, 11)) == 7:
        extents[draw(st.integers(0, len(roles) - 1))] = 0
    list_labels = lambda array: [label for label, role in enumerate(roles) if array in role]
    return tuple(extents), *[tuple(draw(st.permutations(list_labels(array)))) for array in "lro"]


def make_function_and_oracle(case):
    return Contract(*case).__call__, oracles.make_einsum_oracle(*case)


@FEWER_EXAMPLES
@given(contraction_cases(5_000))
def test_oracle_matches_einsum(case):
    oracle = oracles.make_einsum_oracle(*case)
    x, y, _ = oracle.make_data(np.float32)
    np.testing.assert_array_equal(oracle(x, y), np.einsum(x, case[1], y, case[2], case[3]))


@given(contraction_cases(), FLOAT_DTYPES, MODES)
def test_value(case, dtype, mode):
    oracles.check_value(*make_function_and_oracle(case), dtype, mode)


@FEWER_EXAMPLES
@given(
    contraction_cases(20_000),
    st.sampled_from(["int32", "uint8", "int64", "bool", "complex64"]),
    MODES,
)
def test_value_in_other_dtypes(case, dtype, mode):
    oracles.check_value(*make_function_and_oracle(case), dtype, mode)


@given(contraction_cases(), FLOAT_DTYPES, MODES)
def test_gradients(case, dtype, mode):
    oracles.check_gradients(*make_function_and_oracle(case), dtype, mode)


@FEWER_EXAMPLES
@given(contraction_cases(), FLOAT_DTYPES, MODES)
def test_jvp(case, dtype, mode):
    oracles.check_jvp(*make_function_and_oracle(case), dtype, mode)


@FEWER_EXAMPLES
@given(contraction_cases(), FLOAT_DTYPES, MODES)
def test_second_derivatives(case, dtype, mode):
    oracles.check_second_derivatives(*make_function_and_oracle(case), dtype, mode)


@given(contraction_cases(30_000), FLOAT_DTYPES, MODES, oracles.vmap_configs())
def test_vmap_of_value_and_gradients(case, dtype, mode, mapping):
    oracles.check_vmap(*make_function_and_oracle(case), dtype, mode, mapping)


@given(contraction_cases(5_000))
def test_dot_general_orders_batch_axes_before_free_axes(case):
    extents, lhs, rhs, out = case
    batch = [label for label in out if label in lhs and label in rhs]
    contracted = [label for label in rhs if label not in out]
    free = [label for label in lhs + rhs if label not in batch + contracted]
    pairs = [
        [list(map(side.index, labels)) for side in (lhs, rhs)] for labels in (contracted, batch)
    ]
    function = functools.partial(lax.dot_general, dimension_numbers=lax.DotDimensionNumbers(pairs))
    oracle = oracles.make_einsum_oracle(extents, lhs, rhs, batch + free)
    oracles.check_value(function, oracle, np.float32, "eager")


@pytest.mark.parametrize(("dtype", "preferred_dtype"), [("int8", "int32"), ("float16", "float32")])
def test_preferred_element_type_avoids_overflow(dtype, preferred_dtype):
    x = np.full(50, 100, dtype)
    assert lax.dot(x, x, preferred_element_type=preferred_dtype) == 500_000


def test_shape_error_names_mismatched_axes():
    inputs, weights = np.ones((5, 7), np.float32), np.ones((3, 7), np.float32)
    with pytest.raises(TypeError, match=r"(?s)\[7\] and \[3\].*`inputs`.*5,7.*`weights`.*3,7"):
        lax.dot(inputs, weights)
