"""Linear algebra properties that the table-driven tests cannot express."""

import itertools
from unittest import mock

import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
from fuzz import checks
from fuzz.compiler_configs import CompilerConfig
from numpy.testing import assert_allclose, assert_array_equal
from table.case import floats

import pullback.numpy as jnp
from pullback import enable_x64, explain, grad, hessian, jacfwd, jit, lax, make_jaxpr, vmap
from pullback.backends.cpu.rewrites import batched_elimination
from pullback.core.array import as_array
from pullback.numpy import linalg
from pullback.primitives.linalg import lapack
from pullback.primitives.linalg.scalarization import MapMatrices
from pullback.scipy import linalg as scipy_linalg
from pullback.scipy.optimize import minimize
from pullback.scipy.sparse.linalg import bicgstab, cg, gmres

SINGULAR = {
    "one zero on the diagonal": np.diag([4.0, 1, 0, 2]),
    "every pivot zero": np.eye(4, k=1),
    "rank 2": np.diag([0.0, 3, 0, 2])[::-1],
    "singular but for rounding": np.arange(16.0).reshape(4, 4) ** 2 / 100,
    "zero": np.zeros((4, 4)),
}


def compute_leibniz_determinant(a):
    """Return the determinant of `a` by the Leibniz formula, a polynomial in its elements."""
    permutations = np.array(list(itertools.permutations(range(len(a)))))
    signs = np.linalg.det(np.eye(len(a))[permutations]).round()
    return (signs * jnp.asarray(a)[np.arange(len(a)), permutations].prod(-1)).sum()


@pytest.mark.parametrize("a", SINGULAR.values(), ids=SINGULAR)
def test_det_higher_derivatives_at_singular_matrix(a):
    assert_allclose(jit(grad(linalg.det))(a), grad(compute_leibniz_determinant)(a), atol=1e-12)
    for derivative in grad, hessian, lambda f: jacfwd(hessian(f)):
        assert_allclose(
            derivative(linalg.det)(a), derivative(compute_leibniz_determinant)(a), atol=1e-12
        )


def test_det_gradient_at_large_singular_matrix():
    a = np.diag(np.float32([0, *[2] * 9]))
    assert_allclose(jit(grad(linalg.det))(a), np.diag([512, *[0] * 9]), atol=1e-4)


@pytest.mark.parametrize(
    ("shape", "order"),
    [*[((3,), p) for p in (None, 1, 3, np.inf)], *[((2, 2), p) for p in ("fro", "nuc", 1, 2)]],
)
def test_norm_gradient_is_zero_at_origin(shape, order):
    for derivative in grad, jacfwd:
        assert_array_equal(derivative(lambda x: linalg.norm(x, order))(jnp.zeros(shape)), 0)


def test_row_norm_gradient_is_finite_with_zero_row():
    gradient = jit(grad(lambda x: linalg.norm(x, axis=1).sum()))(jnp.array([[0.0, 0], [3, 4]]))
    assert_allclose(gradient, [[0, 0], [0.6, 0.8]], rtol=1e-6)


def test_repeated_eigenvalues_have_gradient():
    for values in linalg.eigvalsh, lambda a: linalg.eigh(a)[0], lambda a: linalg.svd(a)[1]:
        assert_allclose(grad(lambda a: values(a).sum())(jnp.eye(3)), np.eye(3), atol=1e-6)  # noqa: B023


def test_complete_qr_gradient_matches_reduced_for_triangular_input():
    leading = lambda a, mode: linalg.qr(a, mode).Q[:, :2].sum()
    gradients = [grad(leading)(jnp.eye(3, 2), mode) for mode in ("complete", "reduced")]
    assert_array_equal(*gradients)


@pytest.mark.parametrize("n", [2, 9, 65])
@pytest.mark.parametrize("function", [linalg.inv, linalg.cholesky])
def test_invalid_matrix_affects_only_its_batch_element(function, n):
    eye = np.eye(n, dtype=np.float32)
    for f in function, jit(function):
        regular, singular, undefined = np.asarray(f(np.stack([eye, 0 * eye, np.nan * eye])))
        assert_array_equal(regular, eye)
        assert not np.isfinite(singular).all() and not np.isfinite(undefined).all()


def test_non_finite_input_bypasses_lapack(capfd):
    a = np.full((3, 3), np.inf, np.float32)
    for f in linalg.svd, linalg.eig, linalg.eigh, scipy_linalg.schur, scipy_linalg.polar:
        assert all(np.isnan(x).all() for x in f(a))
    assert capfd.readouterr() == ("", "")


def test_small_solve_pivots_per_batch_element():
    permutations = np.array(list(itertools.permutations(range(4))))
    a, x = (
        (np.eye(4) + 1e-12 * floats(24, 4, 4))[np.arange(24)[:, None], permutations],
        floats(24, 4, 1),
    )
    assert_allclose(jit(linalg.solve)(a, a @ x), x, rtol=1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("batch_shape", "n", "columns"), [((1,), 1, 1), ((3, 7), 2, 3), ((19,), 5, 1)]
)
def test_scalarized_lowering_matches_row_wise_lowering_exactly(batch_shape, n, columns, dtype):
    rng = np.random.default_rng(0)
    a, b = (rng.normal(size=(*batch_shape, n, k)).astype(dtype) for k in (n, columns))
    a[0] = 0

    def compute_results(a, b):
        x, upper = linalg.solve(a, b), scipy_linalg.solve_triangular(a, b)
        return x, linalg.cholesky(a + 3 * jnp.eye(n, dtype=dtype)), upper[..., 0, 0] * 2

    compiled = lambda: checks.run_compiled(
        compute_results, [as_array(a), as_array(b)], CompilerConfig(1, "", 2, ())
    )
    with mock.patch.object(MapMatrices, "can_scalarize", return_value=False):
        by_rows = compiled()
    with mock.patch.object(
        MapMatrices, "lower", autospec=True, side_effect=MapMatrices.lower
    ) as lower:
        for actual, expected in zip(compiled(), by_rows, strict=True):
            assert_array_equal(actual, expected, strict=True)
    assert lower.called


def test_complex_iota_compiles():
    assert_array_equal(jit(lambda z: jnp.arange(3, dtype="complex64") * z)(1j), [0, 1j, 2j])


def test_batched_right_hand_sides_share_factorization():
    a, b = floats(9, 9), floats(5, 9, 1)
    for solve in linalg.solve, vmap(linalg.solve, (None, 0)):
        assert "[5,9,9]" not in str(make_jaxpr(solve)(a, b))
        assert_allclose(
            solve(a, b), np.linalg.solve(a, b), atol=1e-3
        )  # The condition number is about 100.


def test_tridiagonal_solve_perturb_singular():
    system = *np.float32([[0, 1], [1, 1], [1, 0]]), np.ones((2, 1), np.float32)
    assert np.isnan(lax.linalg.tridiagonal_solve(*system)).all()
    assert_allclose(lax.linalg.tridiagonal_solve(*system, perturb_singular=True).sum(), 1)


def test_schur_sorts_selected_eigenvalues_first():
    a = np.diag(np.float32([-1, 2, -3]))
    t, _ = lax.linalg.schur(a, sort_eig_vals=True, select_callable=lambda w: w.real > 0)
    assert_allclose(np.diag(t), [2, -1, -3])


def test_expm_is_nan_beyond_max_squarings():
    assert np.isnan(scipy_linalg.expm(-1e3 * jnp.eye(2), max_squarings=2)).all()
    assert_allclose(grad(lambda a: scipy_linalg.expm(a).sum())(jnp.zeros((2, 2))), 1, rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "error_type", "pattern"),
    [
        (lambda: linalg.inv(floats(3, 2)), ValueError, r"square matrix[\s\S]*f32\[3,2\]"),
        (lambda: linalg.solve(floats(2, 3, 3), floats(2, 3)), ValueError, r"b\[\.\.\., None\]"),
        (lambda: linalg.solve(floats(2, 3, 3), floats(4, 3, 1)), ValueError, "batch axes"),
        (lambda: linalg.qr(floats(3, 3), "thin"), ValueError, "'reduced'.*got 'thin'"),
        (lambda: linalg.norm(floats(2, 2, 2), 2), ValueError, "vector_norm"),
        (lambda: linalg.eigh(floats(2, 2, dtype=np.float16)), TypeError, "astype"),
        (lambda: grad(lambda a: linalg.svd(a).S[0])(floats(3, 2)), NotImplementedError, "=False"),
        (lambda: cg(floats(3, 2), floats(3)), ValueError, "square matrix or a function"),
        (lambda: minimize(jnp.sum, floats(2), method="CG"), ValueError, "'BFGS'"),
        (lambda: minimize(jnp.sum, floats(2), 1, method="BFGS"), TypeError, r"args=\(value,\)"),
    ],
)
def test_errors(call, error_type, pattern):
    with pytest.raises(error_type, match=pattern) as exc_info:
        call()
    assert "test_linalg.py" in str(exc_info.value)


def restarted_gmres(*args, **kwargs):
    return gmres(*args, restart=3, solve_method="incremental", **kwargs)


@pytest.mark.parametrize("solver", [cg, bicgstab, restarted_gmres])
def test_krylov_solvers_support_complex_pytrees_and_preconditioners(solver):
    root = floats(8, 8, dtype=np.complex64)
    a, b = root @ root.conj().T + 20 * np.eye(8, dtype=np.float32), floats(8, dtype=np.complex64)
    split = lambda v: {"p": v[:2], "q": v[2:].reshape(2, 3)}
    flatten = lambda x: jnp.concatenate([x["p"], x["q"].ravel()])
    matvec, jacobi = lambda x: split(a @ flatten(x)), lambda x: split(flatten(x) / np.diag(a))
    x, _ = solver(matvec, split(b), split(b), M=jacobi)
    assert np.linalg.norm(a @ flatten(x) - b) <= 2e-5 * np.linalg.norm(b)  # tol, and rounding.


@pytest.mark.parametrize("solver", [cg, bicgstab, gmres])
def test_krylov_solvers_stop_at_zero_residual(solver):
    b = np.float32([[2, 0, 0], [0, 0, 0], [np.nan, 0, 0]])
    x = [solver(2 * jnp.eye(3), rhs)[0] for rhs in b]
    assert_array_equal(x, [[1, 0, 0], [0, 0, 0], [np.nan] * 3])


def rosenbrock(x, steepness=100):
    return (steepness * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def test_bfgs_rosenbrock_evaluation_count_is_comparable_to_scipy():
    start = np.array([-1.2, 1, 0.5])
    with enable_x64():
        result = minimize(rosenbrock, start, (100,), method="BFGS")
    assert result.success and result.status == 0
    assert_allclose(result.x, 1, rtol=1e-5)
    expected = scipy.optimize.minimize(rosenbrock, start, jac=scipy.optimize.rosen_der)
    assert result.nfev <= 1.5 * expected.nfev


def test_bfgs_under_vmap_backtracks_from_nan():
    barrier = lambda x, c: (c * x - jnp.log(x)).sum()
    solve = lambda c: minimize(barrier, jnp.full(2, 0.7), (c,), method="BFGS", tol=1e-4)
    result = jit(vmap(solve))(jnp.array([0.5, 9.0]))
    assert result.success.all()
    assert_allclose(result.x, [[2, 2], [1 / 9, 1 / 9]], rtol=1e-3)  # `tol` / minimum curvature.


def test_bfgs_reports_termination_status():
    assert minimize(rosenbrock, jnp.zeros(2), method="BFGS", options={"maxiter": 2}).status == 1
    assert minimize(jnp.sum, jnp.zeros(2), method="BFGS").status == 5


@pytest.mark.parametrize(("batch", "n"), [((5, 7), 9), ((203,), 20)])
def test_batched_elimination_matches_lapack(batch, n):
    a, b = (floats(*batch, n, k, dtype=np.float64) for k in (n, 3))
    a[0] = 0
    nan_upper = np.where(
        np.tri(n, dtype=bool), a @ a.mT + np.eye(n) * (a[..., :1, :1] > -1), np.nan
    )

    def compute_results(a, b, nan_upper):
        solve_lower = lambda **options: scipy_linalg.solve_triangular(
            nan_upper, b, lower=True, **options
        )
        factor = lax.linalg.cholesky(nan_upper, symmetrize_input=False)
        gradient = grad(lambda b: linalg.solve(a, b)[1:].sum())(b)[1:]
        triangular = solve_lower(), solve_lower(trans=1, unit_diagonal=True)
        return *lax.linalg.lu(a), linalg.solve(a, b), gradient, factor, *triangular

    args = list(map(as_array, (a, b, nan_upper)))
    compiled = lambda: checks.run_compiled(compute_results, args, CompilerConfig(1, "", 2, ()))
    with mock.patch.object(batched_elimination, "_should_vectorize", return_value=False):
        expected_outputs = compiled()
    with mock.patch.object(lapack, "get_routine_address", side_effect=AssertionError):
        actual_outputs = compiled()
    for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
        assert_array_equal(np.isfinite(actual), finite := np.isfinite(expected))
        # Some condition numbers are near 1e6.
        assert_allclose(
            np.asarray(actual)[finite], np.asarray(expected)[finite], 1e-7, 1e-9, strict=True
        )


def test_loop_invariant_factorization_is_hoisted():
    a, b = floats(30, 30) + 20 * np.eye(30, dtype=np.float32), floats(30)
    f = lambda a, b: lax.fori_loop(0, 3, lambda _, x: linalg.solve(a, x), b)
    before, inside = explain(f)(a, b).form("stages").split("repeat:")
    assert "sgetrf" in before and "sgetrf" not in inside and "sgetrs" in inside
    assert_allclose(jit(f)(a, b), np.linalg.matrix_power(np.linalg.inv(a), 3) @ b, atol=1e-8)


@pytest.mark.parametrize(("name", "options"), [("lu", {"permute_l": True}), ("qr", {"mode": "r"})])
def test_tall_matrix_factorization_has_no_square_intermediate(name, options):
    a, factor = floats(50, 3), lambda a: getattr(scipy_linalg, name)(a, **options)
    assert "50,50" not in str(make_jaxpr(factor)(a))
    for actual, expected in zip(factor(a), getattr(scipy.linalg, name)(a, **options), strict=True):
        assert_allclose(actual, expected, atol=1e-5)  # A few roundings of numbers below 10.


def test_funm_loop_has_no_matmul():
    a = floats(2, 12, 12, dtype=np.float64)
    assert str(make_jaxpr(lambda a: scipy_linalg.funm(a, jnp.exp))(a)).count("Contract") == 2
    assert_allclose(scipy_linalg.funm(a, jnp.exp), scipy.linalg.expm(a), atol=1e-9)


@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
@pytest.mark.parametrize("n", [1, 2, 7, 12])
def test_rsf2csf_matches_scipy(n, scale):
    t, z = scipy.linalg.schur(floats(n, n))
    expected_t, expected_z = scipy.linalg.rsf2csf(t.astype(float), z.astype(float))
    actual_t, actual_z = scipy_linalg.rsf2csf(t * np.float32(scale), z)
    assert_allclose(actual_t / scale, expected_t, atol=1e-5)
    assert_allclose(actual_z, expected_z, atol=1e-5)


@pytest.mark.parametrize("size", [1, 2, 9, 40])
def test_batched_sqrtm_matches_scipy(size):
    a = np.random.default_rng(size).standard_normal((2, size, size, 2)) @ [1, 1j]
    expected = [scipy.linalg.sqrtm(x) for x in a]
    assert_allclose(scipy_linalg.sqrtm(a), expected, rtol=0, atol=1e-11)


def test_sqrtm_of_zero_matrix_is_zero():
    assert_allclose(scipy_linalg.sqrtm(np.zeros((3, 3))), np.zeros((3, 3)))


THIN_MATRIX_FUNCTIONS = {
    "lu": lambda a: lax.linalg.lu(a)[0],
    "lstsq": lambda a: linalg.lstsq(a, a[:, 0])[0],
    "pinv": linalg.pinv,
    "qr": lambda a: linalg.qr(a)[0],
    "svd": lambda a: linalg.svd(a, full_matrices=False)[0],
}


@pytest.mark.parametrize("shape", [(500, 3), (3, 500)])
@pytest.mark.parametrize("name", THIN_MATRIX_FUNCTIONS)
def test_thin_matrix_gradient_has_no_square_intermediate(name, shape):
    gradient = grad(lambda a: jnp.sum(THIN_MATRIX_FUNCTIONS[name](a) ** 3))
    nodes = make_jaxpr(gradient)(floats(*shape)).graph.list_all_nodes()
    assert max(y.aval.size for node in nodes for y in node.outputs) <= 4 * 500 * 3
