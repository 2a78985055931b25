"""Linear algebra and FFTs on ill-conditioned data, repeated spectra and extreme magnitudes."""

import ctypes
from unittest import mock

import mpmath
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose, assert_array_equal

import pullback.numpy as jnp
from pullback import enable_x64, grad, hessian, jit, jvp, vmap
from pullback.core.staging import trace_closed
from pullback.core.types import ArrayType
from pullback.numpy import linalg
from pullback.primitives.linalg import lapack, spectral
from pullback.primitives.linalg.factorizations import QR
from pullback.primitives.linalg.spectral import SVD, Eigh
from pullback.scipy import linalg as scipy_linalg


def draw_normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def estimate_gradient(f, a, step=1e-6):
    directions = np.eye(a.size).reshape(a.size, *a.shape)
    derivatives = [(f(a + step * e) - f(a - step * e)) / (2 * step) for e in directions]
    return np.reshape(derivatives, a.shape + np.shape(derivatives[0]))


def make_matrix(row_count, column_count, singular_values):
    u = np.linalg.qr(draw_normal(row_count, len(singular_values), seed=1))[0]
    v = np.linalg.qr(draw_normal(column_count, len(singular_values), seed=2))[0]
    return u * singular_values @ v.T


LEAST_SQUARES_MATRICES = {
    "orthogonal columns": np.array([[1.0, 1], [1, -1], [1, 1], [1, -1]]),
    "orthogonal rows": np.eye(2, 3),
    "repeated up to rounding": make_matrix(4, 3, [2, 2, 1]),
    "repeated zeros": np.diag([3.0, 0, 0]),
    "truncated": make_matrix(4, 3, [2, 2, 0.15]),
    "truncated and wide": make_matrix(3, 4, [2, 0.15, 0.15]),
}
LEAST_SQUARES_SOLVERS = {
    "lstsq": lambda xp, a, b: xp.linalg.lstsq(a, b, rcond=0.1)[0],
    "pinv": lambda xp, a, b: xp.linalg.pinv(a, rtol=0.1) @ b,
}


@pytest.mark.parametrize("solve", LEAST_SQUARES_SOLVERS.values(), ids=LEAST_SQUARES_SOLVERS)
@pytest.mark.parametrize("a", LEAST_SQUARES_MATRICES.values(), ids=LEAST_SQUARES_MATRICES)
def test_least_squares_gradient_matches_finite_differences_at_any_scale(a, solve):
    b, weights = draw_normal(len(a), seed=3), draw_normal(a.shape[1], seed=4)
    expected = estimate_gradient(lambda a: solve(np, a, b) @ weights, a)
    gradient = grad(lambda a, b: solve(jnp, a, b) @ np.float32(weights))
    for scale in 1, 1e-25, 1e25:
        actual = gradient(np.float32(a * scale), np.float32(b * scale))
        assert_allclose(np.float64(actual) * scale, expected, atol=1e-5)


@pytest.mark.parametrize("solve", LEAST_SQUARES_SOLVERS.values(), ids=LEAST_SQUARES_SOLVERS)
@pytest.mark.parametrize("a", [np.eye(3, 2), make_matrix(3, 2, [2, 0.15])])
def test_least_squares_hessian_matches_finite_differences(a, solve):
    loss = lambda a: (solve(jnp, a, np.array([1.0, 2, 3])) ** 3).sum()
    assert_allclose(hessian(loss)(a), estimate_gradient(grad(loss), a), atol=1e-6)


SIMPLE_VECTORS = {
    "eigh": (np.diag([2.0, 2, 5]), lambda xp, a: xp.linalg.eigh((a + a.T) / 2)[1][:, -1]),
    "eig": (np.diag([2.0, 2, 5]), lambda xp, a: xp.linalg.eig(a)[1][:, -1].real),
    "left singular": (np.eye(4, 3) * [5, 2, 2], lambda xp, a: xp.linalg.svd(a, False)[0][:, 0]),
    "rank 1": (np.eye(3, 4) * [5, 0, 0, 0], lambda xp, a: xp.linalg.svd(a, False)[2][0]),
}


@pytest.mark.parametrize(("a", "get_vector"), SIMPLE_VECTORS.values(), ids=SIMPLE_VECTORS)
def test_simple_eigenvector_gradient_with_other_eigenvalues_repeated(a, get_vector):
    def compute_loss(xp, a):
        vector = get_vector(xp, a)
        return (vector @ np.arange(1.0, len(vector) + 1)) ** 2

    def compute_expected(a):  # A perturbation can reorder the eigenvalues of `eig`.
        if get_vector is not SIMPLE_VECTORS["eig"][1]:
            return compute_loss(np, a)
        w, v = np.linalg.eig(a)
        return (v[:, w.real.argmax()].real @ [1, 2, 3]) ** 2

    gradient = grad(lambda a: compute_loss(jnp, a))
    for f in gradient, jit(gradient):
        assert_allclose(f(a), estimate_gradient(compute_expected, a), atol=1e-6)


@pytest.mark.parametrize(
    "f", [lambda a: linalg.eigh(a)[0][-1], lambda a: linalg.norm(a, 2), linalg.cond]
)
def test_simple_eigenvalue_hessian_with_other_eigenvalues_repeated(f):
    a = np.diag([1.0, 2, 2, 5])
    assert_allclose(hessian(f)(a), estimate_gradient(grad(f), a), atol=1e-6)


@pytest.mark.parametrize("shape", [(2, 2), (3, 2)])
def test_polar_of_singular_matrix_propagates_zero_cotangent(shape):
    a = np.stack([np.eye(*shape), np.zeros(shape)])
    assert_array_equal(grad(lambda a: scipy_linalg.polar(a)[0][0].sum())(a)[1], 0)


def test_degenerate_eigenvector_gradient_is_not_finite():
    assert not np.isfinite(grad(lambda a: linalg.eigh(a)[1][:, 0].sum())(jnp.eye(2))).all()


@pytest.mark.parametrize("scale", [1e-25, 1e25])
@pytest.mark.parametrize("shape", [(3, 2), (2, 3)])
def test_svd_derivatives_are_scale_invariant(shape, scale):
    def compute_polar_factor(xp, a):
        u, _, vh = xp.linalg.svd(a, full_matrices=False)
        return u @ vh

    a, da = draw_normal(2, *shape)
    expected = np.tensordot(da, estimate_gradient(lambda a: compute_polar_factor(np, a), a))
    primals, tangents = (np.float32(a * scale),), (np.float32(da * scale),)
    actual = jvp(lambda a: compute_polar_factor(jnp, a), primals, tangents)[1]
    assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "offset"), [(np.float32, 3e4), (np.complex64, 3e4j), (np.float64, 1e11)]
)
def test_small_determinant_error_is_linear_in_condition_number(dtype, offset):
    a = (draw_normal(12, 3, 3) + offset).astype(dtype)
    with mpmath.workdps(60):
        expected = np.array([complex(mpmath.det(mpmath.matrix(x.tolist()))) for x in a])
    sensitivity = (abs(a) * abs(np.linalg.inv(a.astype(complex)).mT)).sum((1, 2)) * abs(expected)
    for f in linalg.det, jit(vmap(linalg.det)):
        assert (abs(np.asarray(f(a)) - expected) <= 2 * np.finfo(dtype).eps * sensitivity).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_small_determinants_of_integers_are_exact(dtype):
    a = np.random.default_rng(0).integers(-3, 4, (200, 3, 3)).astype(dtype)
    assert_array_equal(linalg.det(a), np.linalg.det(a).round())


@pytest.mark.parametrize(("dtype", "large"), [(np.float32, 1e25), (np.float64, 1e200)])
@pytest.mark.parametrize("powers", [[-1, 1, 1], [-1, -1, 1], [1, 1, -1, -1], [-1] * 5 + [1] * 5])
def test_determinant_avoids_intermediate_overflow_and_underflow(powers, dtype, large):
    a = np.diag(large ** np.float64(powers)).astype(dtype)
    for f in linalg.det, jit(linalg.det):
        assert_allclose(f(a), large ** sum(powers), rtol=1e-6)


def test_determinant_gradient_avoids_intermediate_overflow_and_underflow():
    a = np.diag(np.float32([1e25, 1e25, 1e-25, 1e-25]))
    assert_allclose(jit(grad(linalg.det))(a), np.diag(1 / np.diag(a)), rtol=1e-6)


@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_batched_elimination_propagates_non_finite_values_like_lapack(value):
    a, b = draw_normal(32, 9, 9) + 9 * np.eye(9), draw_normal(32, 9, 1)
    a[:, 5, -1] = b[:, 5] = value
    f = lambda a, b: (scipy_linalg.solve_triangular(a, b, lower=True), scipy_linalg.lu_factor(a)[0])
    x, lu = jit(f)(a, b)
    assert_allclose(x[:, :5], np.linalg.solve(np.tril(a[:, :5, :5]), b[:, :5]), atol=1e-12)
    expected = scipy.linalg.lu_factor(np.nan_to_num(a, posinf=0))[0]
    assert_allclose(lu[:, :5], expected[:, :5], atol=1e-12)
    assert_allclose(lu[..., :-1], expected[..., :-1], atol=1e-12)


@pytest.mark.parametrize("x64", [False, True])
def test_expm_of_stiff_matrices_matches_closed_forms(x64):
    cases = [
        (-1e6 * np.array([[2, 1], [1, 2]]), np.zeros((2, 2))),
        (1e4 * np.array([[-1, 1], [3, -3]]), [[0.75, 0.25]] * 2),
        (1e9 * np.array([[-1, 1], [3, -3]]), [[0.75, 0.25]] * 2),
        ([[-1e25, 1e25], [0, -1]], [[0, np.exp(-1)], [0, np.exp(-1)]]),
        (np.diag([-1e7, -50]), np.diag([0, np.exp(-50)])),
        ([[0, 1e20], [0, 0]], [[1, 1e20], [0, 1]]),
        ([[np.inf, 0], [0, 0]], np.full((2, 2), np.nan)),
    ]
    for a, expected in cases:
        with enable_x64(x64):
            assert_allclose(scipy_linalg.expm(np.float32(a)), expected, rtol=1e-5)


def test_expm_gradient_of_stiff_matrix():
    a = np.float32([[-1e7, 1e7], [0, -1]])
    block = np.block([[a.T, np.ones((2, 2))], [np.zeros((2, 2)), a.T]])
    with mpmath.workdps(40):  # The upper right block of this exponential is the derivative.
        expected = np.array(mpmath.expm(mpmath.matrix(block.tolist())).tolist(), float)[:2, 2:]
    assert_allclose(grad(lambda a: scipy_linalg.expm(a).sum())(a), expected, rtol=1e-5)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_polyfit_column_scaling_avoids_overflow_and_underflow(scale):
    t = np.linspace(1, 2, 6)
    actual = jnp.polyfit(np.float32(t * scale), np.float32(np.polyval([3, -2, 1], t)), 2)
    # The condition number is 100.
    assert_allclose(actual, [3 / scale**2, -2 / scale, 1], rtol=1e-3)


def test_compiled_fft_is_finite_where_numpy_is():
    impulse, constant = np.float32([3e38, 0, 0, 0]), np.full((16, 16), 1e37, np.complex64)
    assert_allclose(jit(jnp.fft.rfft)(impulse), np.fft.rfft(impulse), rtol=1e-6)
    assert_allclose(jit(jnp.fft.ifft2)(constant), np.fft.ifft2(constant), atol=1e31)


def list_routines(primitive, shape, dtype):
    """Return the LAPACK calls of `primitive`, traced without allocating the matrix."""
    graph = trace_closed(primitive.expand_to_lapack, [ArrayType(shape, np.dtype(dtype))])
    return [node.primitive.name for node in graph.nodes if type(node.primitive) is lapack.Lapack]


def test_eigh_selects_routine_with_int32_workspace():
    assert list_routines(Eigh(True), (32766, 32766), np.float32) == ["ssyevd"]
    assert list_routines(Eigh(True), (32767, 32767), np.float32) == ["ssyevr"]
    assert list_routines(Eigh(True), (32767, 32767), np.complex64) == ["cheevr"]


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_eigh_with_linear_workspace_matches_numpy(dtype):
    a = np.tril(draw_normal(2, 5, 5) + (1j * draw_normal(5, 5) if dtype == np.complex128 else 0))
    with mock.patch.object(spectral, "MAX_INTEGER", 0):
        w, v = Eigh(True).expand_to_lapack(jnp.asarray(a.astype(dtype)))
    expected_w, expected_v = np.linalg.eigh(a)
    assert_allclose(w, expected_w, atol=1e-5)
    assert_allclose(abs(v), abs(expected_v), atol=1e-5)


@pytest.mark.parametrize(
    ("primitive", "shape", "dtype"),
    [
        (SVD(True), (26754, 26754), np.float64),
        (SVD(True), (50000, 23170), np.float32),
        (SVD(True), (20724, 20724), np.complex64),
        (SVD(True, driver="gesvd"), (100000, 46341), np.float32),
        (SVD(False), (2**31, 1), np.float32),
        (QR(False), (2, 2**26), np.float32),
        (QR(False, pivoting=True), (2, 2**26), np.float32),
    ],
)
def test_workspace_overflowing_int32_raises(primitive, shape, dtype):
    with pytest.raises(ValueError, match="32-bit integers"):
        list_routines(primitive, shape, dtype)


def test_largest_int32_workspaces_are_accepted():
    assert list_routines(SVD(True), (26753, 26753), np.float32) == ["sgesdd"]
    assert list_routines(SVD(True), (2_000_000, 1000), np.complex64) == ["cgesdd"]


def test_ilp64_scipy_is_rejected():
    signature = b"void (int64_t *, int64_t *, double *, int64_t *, int64_t *, int64_t *)"
    prototype = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
    )
    capsule = prototype(("PyCapsule_New", ctypes.pythonapi))(1, signature, None)
    with (
        mock.patch.object(lapack, "_load_cython_exports", return_value={"dgetrf": capsule}),
        pytest.raises(RuntimeError, match="32-bit integers"),
    ):
        lapack.get_routine_address.__wrapped__("dgetrf")
