"""Start-up cost: no unnecessary slow imports, recompilations or idle threads."""

import subprocess
import sys

import numpy as np
import pytest
import scipy.special
import threadpoolctl

import pullback.numpy as pnp
from pullback import debug, jit, lax
from pullback.experimental.ode import odeint
from pullback.primitives.linalg import lapack
from pullback.reports.profile import profiling
from pullback.scipy.sparse.linalg import cg, gmres


def test_basic_script_avoids_slow_imports():
    program = """if True:
        import sys, pullback
        assert "pullback.primitives.special" not in sys.modules
        pullback.jit(abs)(pullback.random.normal(pullback.random.key(0), (1000,)))
        pullback.numpy.finfo(pullback.numpy.float32)
        print({"scipy", "ml_dtypes", "rich", "pullback.reports"} & set(sys.modules))
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_eager_erf_inv_matches_scipy_within_4_ulps():
    near_one = 1 - 2.0 ** -np.arange(1, 25)
    edges = [0, -0.0, 1, -1, 2, np.inf, np.nan, 1e-30]
    x = np.float32([*np.linspace(-1, 1, 20_001), *near_one, *-near_one, *edges])
    expected = scipy.special.erfinv(x.astype(float))
    np.testing.assert_allclose(lax.erf_inv(x), expected, rtol=4 * np.finfo(np.float32).eps)
    for scalar in 0.5, 0.9999, -1.0:
        actual = lax.erf_inv(np.float32(scalar))
        np.testing.assert_allclose(actual, scipy.special.erfinv(np.float32(scalar)), rtol=1e-6)


@pytest.mark.parametrize(
    ("solve", "expected"),
    [
        (lambda k: odeint(lambda y, t, k: k * y, 1.0, k * pnp.arange(2.0), 1 / k)[1], np.e),
        (lambda k: cg(lambda x: 2 * x, k * pnp.ones(3))[0][0] / k, 0.5),
        (lambda k: gmres(2 * pnp.eye(3), k * pnp.ones(3))[0][0] / k, 0.5),
    ],
)
def test_eager_solver_compiles_once_across_values(solve, expected):
    with profiling("solves") as profile:
        np.testing.assert_allclose([solve(k) for k in pnp.arange(1.0, 4.0)], expected, rtol=1e-5)
    assert sum(entry.phase_stats["compiling"].count for entry in profile.entries.values()) == 1


def test_only_large_factorizations_use_blas_threads():
    def get_blas_thread_counts():
        libraries = threadpoolctl.threadpool_info()
        return {library["num_threads"] for library in libraries if library["user_api"] == "blas"}

    def factorize(a):
        debug.callback(lambda: seen.append(get_blas_thread_counts()))
        return pnp.linalg.cholesky(a)

    seen = []
    lapack.get_routine_address("spotrf")  # Load SciPy's library, so that the limit reaches it.
    with threadpoolctl.threadpool_limits(2, "blas"):
        for size in 100, 512:
            assert jit(factorize)(4 * pnp.eye(size))[-1, -1] == 2
        assert [*seen, get_blas_thread_counts()] == [{1}, {2}, {2}]
