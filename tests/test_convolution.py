"""Convolutions compared with a loop over kernel taps, and their error messages."""

import functools

import jax
import numpy as np
import oracles
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import FLOAT_DTYPES, MODES, SIZES, SMALL_SIZES

import pullback
from pullback import lax

FEWER_EXAMPLES = settings(
    max_examples=max(settings().max_examples // 3, 1)
)  # These compile several kernels.


@st.composite
def convolution_cases(draw, max_terms=200_000, taps=(3, 1, 2, 3, 5), steps=(1, 1, 2, 3)):
    """Draw the operand shapes and the other arguments of `conv_general_dilated`."""
    spatial = "HWD"[: draw(st.sampled_from([2, 1, 2, 1, 3, 0]))]
    draw_per_axis = lambda *choices: [draw(st.sampled_from(choices)) for _ in spatial]
    groups = draw(st.sampled_from([1, 2, 1, 3, 4, 1, 8, 17]))
    feature_groups, batch_groups = draw(st.sampled_from([(groups, 1), (groups, 1), (1, groups)]))
    taps = draw_per_axis(*taps)
    sizes = [draw(st.one_of(SMALL_SIZES, SIZES)), *[draw(SIZES) for _ in "IO" + spatial]]
    sizes = oracles.shrink_sizes(sizes, max(max_terms // groups // np.prod(taps), 1))
    if draw(st.integers(0, 11)) == 7:
        sizes[draw(st.integers(0, len(sizes) - 1))] = 0
    batch, depth, filters, *image = sizes

    padding = draw(st.sampled_from(["pairs", "SAME", "pairs", "VALID", "SAME_LOWER"]))
    lhs_dilation = draw_per_axis(*steps) if padding == "pairs" else draw_per_axis(1)
    if padding == "pairs":
        lows, highs = draw_per_axis(1, 0, 2, 4, -1, -2), draw_per_axis(1, 0, 2, 5, -1, -2)
        padding = [(low, max(high, -size - low)) for size, low, high in zip(image, lows, highs)]

    standard_layouts = [
        ("NC" + spatial, "OI" + spatial, "NC" + spatial),
        (f"N{spatial}C", spatial + "IO", f"N{spatial}C"),
    ]
    shuffled = st.tuples(*[st.permutations(layout).map("".join) for layout in standard_layouts[0]])
    layouts = draw(st.one_of(*map(st.just, standard_layouts), shuffled))
    spatial_order = [letter for letter in layouts[1] if letter in spatial]
    lhs = dict(zip(spatial_order, image), N=batch * batch_groups, C=depth * feature_groups)
    rhs = dict(zip(spatial_order, taps), O=filters * groups, I=depth)
    return (
        tuple(lhs[letter] for letter in layouts[0]),
        tuple(rhs[letter] for letter in layouts[1]),
        {
            "window_strides": draw_per_axis(*steps),
            "padding": padding,
            "lhs_dilation": lhs_dilation,
            "rhs_dilation": draw_per_axis(*steps),
            "dimension_numbers": layouts,
            "feature_group_count": feature_groups,
            "batch_group_count": batch_groups,
        },
    )


def make_function_and_oracle(case):
    lhs_shape, rhs_shape, options = case
    function = functools.partial(lax.conv_general_dilated, **options)
    return function, oracles.make_convolution_oracle(lhs_shape, rhs_shape, **options)


@FEWER_EXAMPLES
@given(convolution_cases(max_terms=5_000))
def test_oracle_matches_jax(case):
    oracle = make_function_and_oracle(case)[1]
    x, k, _ = oracle.make_data(np.float32)
    expected = jax.lax.conv_general_dilated(x, k, **case[2])
    np.testing.assert_array_equal(oracle(x, k), expected, strict=True)


@given(convolution_cases(), FLOAT_DTYPES, MODES)
def test_value(case, dtype, mode):
    oracles.check_value(*make_function_and_oracle(case), dtype, mode)


@FEWER_EXAMPLES
@given(convolution_cases(20_000), st.sampled_from(["int32", "int8", "int64", "complex64"]), MODES)
def test_value_in_other_dtypes(case, dtype, mode):
    oracles.check_value(*make_function_and_oracle(case), dtype, mode)


@given(convolution_cases(), FLOAT_DTYPES, MODES)
def test_gradients(case, dtype, mode):
    oracles.check_gradients(*make_function_and_oracle(case), dtype, mode)


@FEWER_EXAMPLES
@given(convolution_cases(), FLOAT_DTYPES, MODES)
def test_jvp(case, dtype, mode):
    oracles.check_jvp(*make_function_and_oracle(case), dtype, mode)


@FEWER_EXAMPLES
@given(convolution_cases(), FLOAT_DTYPES, MODES)
def test_second_derivatives(case, dtype, mode):
    oracles.check_second_derivatives(*make_function_and_oracle(case), dtype, mode)


@given(convolution_cases(30_000), FLOAT_DTYPES, MODES, oracles.vmap_configs())
def test_vmap_of_value_and_gradients(case, dtype, mode, mapping):
    oracles.check_vmap(*make_function_and_oracle(case), dtype, mode, mapping)


@pytest.mark.parametrize("padding", [(-3, 2), (2, -3), (-1, -1), (-6, 3)])
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_negative_padding_does_not_read_adjacent_row(layout, padding):
    shape = tuple({"N": 2, "H": 5, "W": 6, "C": 16}[letter] for letter in layout)
    options = {"window_strides": (1, 1), "padding": [(0, 0), padding]}
    options |= {"lhs_dilation": (1, 1), "rhs_dilation": (1, 1)}
    case = shape, (1, 1, 16, 16), options | {"dimension_numbers": (layout, "HWIO", layout)}
    oracles.check_value(*make_function_and_oracle(case), np.float32, "jit")


def test_nan_propagates_only_to_overlapping_windows():
    x = np.zeros((1, 1, 40), np.float32)
    x[0, 0, 20] = np.nan
    y = lax.conv_general_dilated(x, np.ones((1, 1, 3), np.float32), (2,), [(1, 1)], (2,), (2,))
    assert np.isnan(y).sum() == 0  # An odd padding keeps these windows between the elements.
    y = lax.conv_general_dilated(x, np.ones((1, 1, 3), np.float32), (1,), "SAME")
    assert np.flatnonzero(np.isnan(y)).tolist() == [19, 20, 21]


def test_convolution_traces_to_one_contraction_and_reshapes():
    layouts = "NHWC", "HWIO", "NCHW"
    f = lambda x, k: lax.conv_general_dilated(
        x, k, (2, 1), [(1, -1), (2, 2)], (2, 1), (1, 3), layouts, feature_group_count=2
    )
    text = str(pullback.make_jaxpr(f)(np.ones((2, 9, 9, 4)), np.ones((3, 3, 2, 6))))
    assert (text.count(" = "), text.count("Reshape"), text.count("Contract")) == (4, 3, 1)


@pytest.mark.parametrize(
    ("image", "kernel", "options", "error_type", "fragments"),
    [
        ((4, 28, 28, 1), (8, 1, 5, 5), {}, ValueError,
         ["`photos`", "f32[4,28,28,1]", "`filters`", "f32[8,1,5,5]", "NCHW", "28 channels",
          "expects 1", "`photos` looks like NHWC", "('NHWC', 'OIHW', 'NHWC')"]),
        ((4, 2, 28, 28), (5, 5, 2, 8), {}, ValueError, ["`filters` looks like HWIO"]),
        ((4, 28, 28, 2), (5, 5, 2, 8), {}, ValueError, ["('NHWC', 'HWIO', 'NHWC')"]),
        ((4, 2, 28, 28), (5, 5, 2, 8), {"dimension_numbers": ("NHWC", "HWIO", "NHWC")}, ValueError,
         ["read as NHWC", "`photos` looks like NCHW"]),
        ((4, 8, 24, 24), (8, 1, 5, 5), {}, ValueError, ["output passed", "feature_group_count=8"]),
        ((4, 8, 9, 9), (6, 4, 3, 3), {}, ValueError, ["feature_group_count=2"]),
        ((4, 8, 9, 9), (6, 4, 3, 3), {"feature_group_count": 3}, ValueError,
         ["8 channels", "expects 12 (3 groups of 4)"]),
        ((4, 8, 9, 9), (5, 4, 3, 3), {"feature_group_count": 2}, ValueError, ["5 output channels"]),
        ((3, 4, 9, 9), (6, 4, 3, 3), {"batch_group_count": 2}, ValueError, ["batch of 3"]),
        ((4, 4, 9, 9), (6, 4, 3, 3), {"feature_group_count": 0}, ValueError, ["positive"]),
        ((4, 9, 9), (6, 4, 3, 3), {}, ValueError, ["[4,9,9]", "[6,4,3,3]", "batch axis"]),
        ((1, 4, 9, 9), (6, 4, 3, 3), {"window_strides": (1,)}, ValueError, ["2 spatial axes"]),
        ((1, 4, 9, 9), (6, 4, 3, 3), {"window_strides": (1, 0)}, TypeError, ["1 or more"]),
        ((1, 4, 9, 9), (6, 4, 3, 3), {"padding": (1, 1)}, ValueError, ["[(1, 1), (1, 1)]"]),
        ((1, 4, 9, 9), (6, 4, 3, 3), {"padding": "FULL"}, RuntimeError, ["'SAME_LOWER'"]),
        ((1, 4, 9, 9), (6, 4, 3, 3), {"padding": [(-5, -5)] * 2}, ValueError, ["crops more"]),
        ((1, 4, 9, 9), (6, 4, 3, 3), {"lhs_dilation": (2, 2)}, ValueError, ["conv_transpose"]),
        ((1, 4, 9, 9), (6, 4, 3, 3), {"dimension_numbers": ("NCHW", "OIHW", "NCHH")}, TypeError,
         ["'NCHH'", "N, C, H, W"]),
        ((1, 4, 9, 9), (6, 4, 3, 3), {"dimension_numbers": ("NCH", "OIH", "NCH")}, TypeError,
         ["4 axes"]),
        ((1, 4, 9, 9), (6, 4, 3, 3), {"precision": "best"}, ValueError, ["'highest'"]),
    ],
)  # fmt: skip
def test_errors(image, kernel, options, error_type, fragments):
    photos, filters = np.ones(image, np.float32), np.ones(kernel, np.float32)
    options = {"window_strides": (1, 1), "padding": "VALID"} | options
    with pytest.raises(error_type, match=r"test_convolution\.py:\d+") as exc_info:
        lax.conv_general_dilated(photos, filters, **options)
    assert [fragment for fragment in fragments if fragment not in str(exc_info.value)] == []
