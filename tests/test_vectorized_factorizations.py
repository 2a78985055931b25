"""QR, `eigh` and SVD of large batches of small matrices, which are vectorized across the batch."""

import functools

import numpy as np
import pytest
import scipy.linalg
from fuzz import checks
from fuzz.compiler_configs import CompilerConfig
from numpy.testing import assert_allclose, assert_array_equal

import pullback.numpy as jnp
from pullback import enable_x64, explain, grad, jit, vmap
from pullback.core.array import as_array
from pullback.numpy import linalg

DTYPES = [np.float32, np.float64]
BATCH_SIZE = 67
compute_eigh = functools.partial(linalg.eigh, symmetrize_input=False)


@pytest.fixture(autouse=True)
def allow_float64():
    with enable_x64():
        yield


def transpose(a):
    return np.swapaxes(a, -1, -2)


def make_hard_matrices(shape, dtype, seed=0, count=12):
    """Return `count` finite matrices of each of many difficult kinds."""
    rng, (m, n), k, info = np.random.default_rng(seed), shape, min(shape), np.finfo(dtype)
    normal = rng.normal(size=(count, m, n))
    u, v = (np.linalg.qr(rng.normal(size=(count, size, k)))[0] for size in shape)

    def sample_scales(decades, *shape):
        return 10 ** rng.uniform(-decades, decades, (count, *shape))

    decades = np.log10(info.max) - 2
    band = np.abs(np.subtract.outer(range(m), range(n))) <= 1
    spectra = np.logspace(0, -2 * info.precision, k), np.arange(k) // 3, np.ones(k), np.eye(k)[0]
    kinds = [
        normal,
        *[(u * s) @ transpose(u if m == n else v) for s in spectra],
        *[normal * x for x in (info.max / 100, info.tiny, info.smallest_subnormal, 0)],
        normal * sample_scales(decades / 3, m, 1) * sample_scales(decades / 3, 1, n),
        *[normal * sample_scales(x, m, n) * mask for x in (3, 15, decades) for mask in (1, band)],
        normal * sample_scales(decades, m, n) * band * (1 - np.eye(m, n)),
        *[rng.integers(-1, 2, normal.shape) * mask for mask in (1, band, np.eye(m, n))],
        normal * (rng.random(normal.shape) < 0.2),
        np.eye(m, n) + normal * info.eps * sample_scales(2, 1, 1),
    ]
    return np.concatenate(kinds).astype(dtype)


def assert_orthonormal(q):
    tolerance, q = 8 * len(q[0]) * np.finfo(q.dtype).eps, np.asarray(q, np.float64)
    assert np.abs(transpose(q) @ q - np.eye(q.shape[-1])).max() <= tolerance


def assert_backward_stable(actual, expected, a, axis=(1, 2)):
    """Assert that the error is a few roundings of the largest element of `a` along `axis`."""
    info, scale = np.finfo(a.dtype), np.abs(a).max(axis, keepdims=True).astype(np.float64)
    # In float64, LAPACK's SVD neglects off-diagonal elements of up to 50 * eps.
    bound = (50 + 8 * max(a.shape[1:])) * (info.eps * scale + info.smallest_subnormal)
    assert (np.abs(np.float64(actual) - expected) <= bound).all()


def check_eigh(a):
    symmetric = np.tril(a) + transpose(np.tril(a, -1))
    w, v = map(np.asarray, jit(compute_eigh)(a))
    assert (w[:, 1:] >= w[:, :-1]).all()
    assert_orthonormal(v)
    assert_backward_stable((np.float64(v) * w[:, None]) @ transpose(v), symmetric, symmetric)


def check_svd(a, full):
    u, s, vh = map(np.asarray, jit(linalg.svd, static_argnums=1)(a, full))
    assert (s[:, 1:] <= s[:, :-1]).all() and not np.signbit(s).any()
    assert_orthonormal(u)
    assert_orthonormal(transpose(vh))
    k = s.shape[-1]
    assert_backward_stable((np.float64(u[..., :k]) * s[:, None]) @ vh[:, :k], a, a)


def check_qr(a, mode):
    q, r = map(np.asarray, jit(linalg.qr, static_argnums=1)(a, mode))
    assert_array_equal(r, np.triu(r))
    assert_orthonormal(q)
    assert_backward_stable(np.float64(q) @ r, a, a, axis=1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [2, 3, 9])
def test_eigh_is_backward_stable(size, dtype):
    check_eigh(make_hard_matrices((size, size), dtype, count=60))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("shape", "full"), [((2, 2), True), ((7, 9), False), ((8, 3), True)])
def test_svd_and_qr_are_backward_stable(shape, full, dtype):
    a = make_hard_matrices(shape, dtype)
    check_svd(a, full)
    check_qr(a, "complete" if full else "reduced")


def test_singular_values_of_a_bidiagonal_matrix_have_small_relative_errors():
    rng = np.random.default_rng(0)
    a = np.float32(np.triu(np.tril(10 ** rng.uniform(-3, 3, (BATCH_SIZE, 5, 5)), 1)))
    assert_allclose(linalg.svdvals(a), np.linalg.svdvals(np.float64(a)), rtol=1e-5)


def make_lapack_eigh(lower):
    return functools.partial(scipy.linalg.eigh, lower=lower, driver="evd")


@pytest.mark.parametrize(
    ("function", "oracle", "shape"),
    [
        (compute_eigh, make_lapack_eigh(True), (4, 4)),
        (functools.partial(compute_eigh, UPLO="U"), make_lapack_eigh(False), (4, 4)),
        *[(linalg.svd, scipy.linalg.svd, x) for x in [(1, 3), (3, 3), (5, 4), (4, 5), (3, 6)]],
        *[(linalg.qr, np.linalg.qr, x) for x in [(10, 10), (3, 5)]],
    ],
)
def test_signs_match_lapack(function, oracle, shape):
    a = np.random.default_rng(0).normal(size=(BATCH_SIZE, *shape))
    a[0], a[1], a[2] = 0, np.eye(*shape), np.eye(*shape) * a[2]
    for actual, expected in zip(jit(function)(a), zip(*map(oracle, a)), strict=True):
        assert_allclose(actual, expected, atol=1e-11)


def test_values_without_vectors_match_lapack():
    a = np.random.default_rng(0).normal(size=(7, 11, 6, 6))
    symmetric = a + transpose(a)
    assert_allclose(linalg.eigvalsh(symmetric), np.linalg.eigvalsh(symmetric), atol=1e-13)
    assert_allclose(linalg.svdvals(a), np.linalg.svdvals(a), atol=1e-13)


@pytest.mark.parametrize("function", [compute_eigh, linalg.svd, linalg.qr])
def test_bits_do_not_depend_on_other_matrices_or_on_jit(function):
    a = make_hard_matrices((5, 5), np.float32)
    assert "vectorized_" in explain(function)(a).form("stages")
    order = np.random.default_rng(0).permutation(len(a))
    shuffled, is_invalid = a[order], np.arange(len(a)) % 5 == 0
    shuffled[is_invalid, 3, 1] = np.resize([np.nan, np.inf, -np.inf], is_invalid.sum())
    for actual, expected in zip(jit(function)(shuffled), function(a), strict=True):
        actual, expected = np.asarray(actual), np.asarray(expected)[order]
        assert actual[~is_invalid].tobytes() == expected[~is_invalid].tobytes()
        assert not np.isfinite(actual[is_invalid].reshape(is_invalid.sum(), -1)).all(1).any()


def test_bits_do_not_depend_on_the_thread_count():
    a = as_array(make_hard_matrices((4, 4), np.float32, count=41))
    serial, parallel = (
        checks.run_compiled(linalg.svd, [a], CompilerConfig(1, "avx512", count, ()))
        for count in (1, 3)
    )
    assert [x.tobytes() for x in serial] == [x.tobytes() for x in parallel]


@pytest.mark.parametrize("function", [linalg.eigh, linalg.svd, linalg.qr])
def test_gradient_matches_finite_differences(function):
    def compute_loss(a):
        return sum(jnp.sin(y + 1).sum() for y in function(a))

    a, direction = np.random.default_rng(0).normal(size=(2, BATCH_SIZE, 3, 3))
    actual = (jit(vmap(grad(compute_loss)))(a) * direction).sum((1, 2))
    above, below = (jit(vmap(compute_loss))(a + step * direction) for step in (1e-6, -1e-6))
    assert_allclose(actual, (above - below) / 2e-6, rtol=1e-5, atol=1e-7)
