"""Winograd convolution matches direct convolution: exactly on integers, else up to rounding."""

from unittest import mock

import numpy as np
import oracles
import pytest
from fuzz.compiler_configs import CompilerConfig
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_array_equal
from oracles import FLOAT_DTYPES
from test_convolution import convolution_cases, make_function_and_oracle

import pullback
from pullback import jit, lax, nn
from pullback.backends.cpu import pipeline
from pullback.backends.cpu.contraction.winograd import stages
from pullback.compiler.options import CompileOptions
from pullback.core.array import as_array
from pullback.core.staging import trace_closed
from pullback.loops import target


@pytest.fixture(autouse=True, scope="module")
def reduce_precision():
    with pullback.default_matmul_precision("tensorfloat32"):
        yield


THREE_TAPS = convolution_cases(taps=(3, 3, 3, 1, 6), steps=(1, 1, 1, 1, 1, 2))
MACHINES = st.builds(
    CompilerConfig,
    st.integers(0, 99),
    st.sampled_from(["", *target.NAMED_TARGETS]),
    st.sampled_from([2, 1, 3]),
    st.sampled_from([("winograd",), ("winograd", "random tiling", "random block sizes")]),
)


@given(THREE_TAPS, FLOAT_DTYPES, MACHINES)
def test_value_and_gradients_match_oracle_for_any_tiling(case, dtype, machine):
    with machine.activate():
        oracles.check_value(*make_function_and_oracle(case), dtype, "jit")
        oracles.check_gradients(*make_function_and_oracle(case), dtype, "jit")


@given(THREE_TAPS, oracles.vmap_configs(), MACHINES)
def test_vmap_matches_oracle_for_any_tiling(case, mapping, machine):
    with machine.activate():
        oracles.check_vmap(*make_function_and_oracle(case), np.float32, "jit", mapping)


def apply_convolution(x, w):
    return nn.conv(x, w, padding=1)


def convolve_directly(x, w):
    windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
    return np.einsum("ncyxij,kcij->nkyx", windows, w, dtype=np.float64)


def make_operands(batch=3, channels=64, filters=72, side=17, dtype=np.float32):
    rng = np.random.default_rng(0)
    shapes = (batch, channels, side, side), (filters, channels, 3, 3)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def uses_winograd(f, *args):
    graph = trace_closed(lambda *xs: [f(*xs)], [as_array(x).aval for x in args])
    with mock.patch.object(stages, "build_stages", wraps=stages.build_stages) as spy:
        pipeline.build_stages(graph, CompileOptions(target.NAMED_TARGETS["avx2"], 2))
    return spy.called


def test_winograd_is_selected_for_large_float_layers_with_many_channels():
    assert uses_winograd(apply_convolution, *make_operands())
    assert uses_winograd(
        pullback.grad(lambda x, w: (x * apply_convolution(x, w)).sum()), *make_operands(filters=64)
    )
    assert not uses_winograd(apply_convolution, *make_operands(dtype=np.int32))
    assert not uses_winograd(apply_convolution, *make_operands(batch=64, channels=3))
    assert not uses_winograd(apply_convolution, *make_operands(batch=1, side=5))


@pytest.mark.parametrize("precision", [None, "default", "highest", "float32", "F32_F32_F32"])
def test_full_precision_excludes_winograd(precision):
    with pullback.default_matmul_precision(precision):
        assert not uses_winograd(apply_convolution, *make_operands())


@pytest.mark.parametrize("precision", ["high", "bfloat16", "highest", lax.Precision.DEFAULT])
def test_precision_argument_overrides_default(precision):
    convolve = lambda x, w: lax.conv(x, w, (1, 1), "SAME", precision)
    assert uses_winograd(convolve, *make_operands()) == (precision in ("high", "bfloat16"))


def test_error_is_within_two_epsilons():
    x, w = make_operands()
    # Relative to the sum of absolute terms, direct convolution errs by up to 0.5 epsilon here.
    error = abs(jit(apply_convolution)(x, w) - convolve_directly(x, w)) / convolve_directly(
        abs(x), abs(w)
    )
    assert error.max() < 2 * np.finfo(np.float32).eps


@pytest.mark.parametrize("outlier", [np.nan, np.inf, 1e30])
def test_outlier_affects_only_overlapping_windows(outlier):
    x, w = make_operands()
    outlier_mask = np.zeros_like(x)
    for index in (0, 5, 0, 0), (0, 9, 7, 8), (1, 0, 16, 15), (2, 63, 4, 16), (2, 1, 11, 3):
        outlier_mask[index] = 1
    is_unaffected = convolve_directly(outlier_mask, np.ones_like(w)) == 0
    clean, perturbed = (
        np.asarray(jit(apply_convolution)(y, w)) for y in (x, np.where(outlier_mask, outlier, x))
    )
    assert_array_equal(perturbed[is_unaffected], clean[is_unaffected])
    assert not (abs(perturbed[~is_unaffected]) < 1e20).any()


def test_result_is_bitwise_independent_of_thread_count():
    results = []
    for threads in 1, 2, 7:
        with CompilerConfig(0, "", threads, ()).activate():
            results.append(np.asarray(jit(apply_convolution)(*make_operands())).tobytes())
    assert len(set(results)) == 1
