"""Lineax: direct and iterative linear solves, mapped over right-hand sides and differentiated."""

from functools import partial

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np

rng = np.random.default_rng(0)
design_matrix, targets = rng.normal(size=(9, 5)).astype("float32"), rng.normal(size=(3, 9))


def solve_ridge(penalty, solver):
    """Return the squared norm of the ridge solutions, using a matrix-free operator."""
    normal = lambda w: design_matrix.T @ (design_matrix @ w) + penalty * w
    shape = jax.ShapeDtypeStruct((5,), "float32")
    operator = lx.FunctionLinearOperator(normal, shape, lx.positive_semidefinite_tag)
    solve = lambda b: lx.linear_solve(operator, design_matrix.T @ b, solver).value
    return jnp.sum(jax.vmap(solve)(targets) ** 2)


for solver in lx.Cholesky(), lx.CG(rtol=1e-6, atol=1e-6):
    solve = jax.jit(jax.value_and_grad(partial(solve_ridge, solver=solver)))
    print(f"{type(solver).__name__}:", *solve(0.5))
print("QR:", lx.linear_solve(lx.MatrixLinearOperator(design_matrix), targets[0], lx.QR()).value)
