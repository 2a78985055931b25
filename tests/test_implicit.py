"""custom_linear_solve and custom_root: derivatives come from the equation, not from the solver."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pullback as pb
import pullback.numpy as jnp
from pullback import lax

A = np.float32([[3.0, 1.0], [-0.5, 2.0]])
B = np.float32([1.0, -2.0])


def solve_by_cramers_rule(matvec, b):
    (p, r), (q, s) = pb.vmap(matvec)(jnp.eye(2))
    return jnp.stack([s * b[0] - q * b[1], p * b[1] - r * b[0]]) / (p * s - q * r)


def solve_without_gradient(matvec, b):
    return lax.stop_gradient(solve_by_cramers_rule(matvec, b))


def solve_implicitly(a, b):
    return lax.custom_linear_solve(
        lambda x: a @ x, b, solve_without_gradient, solve_without_gradient
    )


def solve_explicitly(a, b):
    return solve_by_cramers_rule(lambda x: a @ x, b)


def make_loss(f):
    return lambda a, b: jnp.sin(f(a, b)).sum()


TRANSFORMS = {
    "plain": lambda f: f(A, B),
    "jacfwd": lambda f: pb.jacfwd(f, (0, 1))(A, B),
    "jacrev": lambda f: pb.jacrev(f, (0, 1))(A, B),
    "grad of jit": lambda f: pb.grad(pb.jit(make_loss(f)), (0, 1))(A, B),
    "second order": lambda f: pb.jacrev(pb.grad(make_loss(f)), (0, 1))(A, B),
    "mapped matrix": lambda f: pb.grad(make_loss(pb.vmap(f, (0, None))), (0, 1))(
        np.stack([A, A.T]), B
    ),
    "mapped vector": lambda f: pb.grad(make_loss(pb.vmap(f, (None, 1))), (0, 1))(A, A),
    "transposed": lambda f: pb.linear_transpose(lambda b: f(A, b), B)(B),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_custom_linear_solve_matches_differentiable_solver(name):
    actual, expected = (
        pb.tree.leaves(TRANSFORMS[name](f)) for f in (solve_implicitly, solve_explicitly)
    )
    for actual_leaf, expected_leaf in zip(actual, expected, strict=True):
        assert_allclose(actual_leaf, expected_leaf, rtol=1e-4, atol=1e-6)


def test_custom_linear_solve_with_pytrees_symmetric_and_aux():
    def solve(scale, b):
        matvec = lambda x: {"x": scale * x["x"]}
        solver = lambda _, b: ({"x": b["x"] / lax.stop_gradient(scale)}, 7)
        x, steps = lax.custom_linear_solve(matvec, {"x": b}, solver, symmetric=True, has_aux=True)
        return x["x"], steps

    (d_scale, d_b), steps = pb.grad(solve, (0, 1), has_aux=True)(2.0, 6.0)
    assert (d_scale, d_b, steps) == (-1.5, 0.5, 7)


def test_custom_linear_solve_reports_missing_transpose_and_shape_mismatch():
    with pytest.raises(TypeError, match=r"transpose_solve(.|\n)*symmetric=True"):
        pb.grad(
            lambda b: lax.custom_linear_solve(lambda x: A @ x, b, solve_without_gradient).sum()
        )(B)
    with pytest.raises(ValueError, match=r"`solve`(.|\n)*f32\[2\](.|\n)*f32\[1\]"):
        lax.custom_linear_solve(lambda x: x, B, lambda _, b: b[:1])


def square_root(c):
    def newton(f, x):
        cond_fun = lambda x: abs(f(x)) > 1e-5
        return lax.while_loop(cond_fun, lambda x: x - f(x) / (2 * x), x), c > 0

    return lax.custom_root(lambda x: x * x - c, 1.0, newton, lambda g, y: y / g(1.0), has_aux=True)


def test_custom_root_first_and_second_derivatives():
    root = lambda c: square_root(c)[0]
    c = np.float32([4.0, 9.0])
    assert_allclose(root(4.0), 2, rtol=1e-5)
    assert square_root(4.0)[1]
    assert_allclose(pb.vmap(pb.grad(root))(c), 0.5 * c**-0.5, rtol=1e-5)
    assert_allclose(pb.grad(lambda c: pb.vmap(root)(c).sum())(c), 0.5 * c**-0.5, rtol=1e-5)
    assert_allclose(pb.grad(pb.grad(pb.jit(root)))(4.0), -1 / 32, rtol=1e-5)
