"""Run `shard_map` on a 2 x 2 mesh, with four JAX devices or four pullback processes.

Every result is saved to the path `sys.argv[1]`.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import grad, lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

if jax.device_count() == 1:
    jax.distributed.initialize()
mesh = Mesh(np.array(jax.devices())[[2, 0, 3, 1]].reshape(2, 2), ("x", "y"))
rng = np.random.default_rng(0)
A, W = rng.normal(size=(8, 4)).astype("f"), rng.normal(size=(4, 4)).astype("f")
BOTH_AXES = ("x", "y")


def loss(a, w):
    return jnp.sin(a @ w).sum()


def make_custom_vjp_gradient(backward):
    f = jax.custom_vjp(lambda a, w: jnp.sin(a @ w))
    f.defvjp(lambda a, w: (f(a, w), (a, w)), backward)
    return lambda a, w: grad(lambda w: lax.psum(f(a, w).sum(), "x"))(w)


def backward_with_psum(residuals, ct):
    a, w = residuals
    ct = ct * jnp.cos(a @ w)
    return ct @ w.T, lax.psum(a.T @ ct, "x")


def backward_with_vjp(residuals, ct):
    return jax.vjp(lambda a, w: jnp.sin(a @ w), *residuals)[1](ct)


def run_gradient_descent(a, w):
    return lax.fori_loop(0, 2, lambda _, w: w - 0.1 * grad(loss, 1)(a, w), w)


def divergent_loop(a, w):
    """Run a loop whose trip count differs per mesh row, with a `psum` within each row."""
    step = lambda c: (c[0] + 1, jnp.sin(c[1] + lax.psum(c[1], "y")))
    trip_count, constant = lax.axis_index("x") + 1, lax.stop_gradient(a)
    return a * lax.while_loop(lambda c: c[0] < trip_count, step, (0, constant))[1]


def divergent_cond(a, w):
    return lax.cond(
        lax.axis_index("x") == 0, lambda: lax.psum(a, "y"), lambda: lax.psum(a * a, "y")
    )


ROW_SPECS, TILE_SPECS = (P("x"), P()), (P("x", "y"), P("y"))
CASES = {
    "matmul": (lambda a, w: lax.psum(a @ w, "y"), TILE_SPECS, P("x")),
    "scatter": (
        lambda a, w: lax.psum_scatter(a @ w, "y", scatter_dimension=1, tiled=True),
        TILE_SPECS,
        P("x", "y"),
    ),
    "transposed": (lambda a, w: a * lax.axis_index(BOTH_AXES), TILE_SPECS, P("y", "x")),
    "two axes in one": (
        lambda a, w: lax.all_to_all(a @ w, BOTH_AXES, 1, 0, tiled=True),
        (P(("y", "x")), P()),
        P(None, BOTH_AXES),
    ),
    "gradient of a shared value": (grad(loss, 1), ROW_SPECS, P()),
    "gradient of a mean": (grad(lambda a, w: lax.pmean(loss(a, w), "x")), ROW_SPECS, P("x")),
    "gradient of a gather": (grad(lambda a, w: loss(lax.all_gather(a, "x"), w)), ROW_SPECS, P("x")),
    "own gradient": (
        lambda a, w: grad(loss, 1)(a, lax.pcast(w, "x", to="varying")),
        ROW_SPECS,
        P("x"),
    ),
    "gradient at zero": (
        lambda a, w: grad(lambda d: loss(a + d, w))(jnp.zeros_like(a)),
        ROW_SPECS,
        P("x"),
    ),
    "gradient in a loop": (run_gradient_descent, ROW_SPECS, P()),
    "rule that sums": (make_custom_vjp_gradient(backward_with_psum), ROW_SPECS, P()),
    "rule that differentiates": (make_custom_vjp_gradient(backward_with_vjp), ROW_SPECS, P()),
    "uneven branches": (divergent_cond, TILE_SPECS, P("x")),
    "uneven rows": (divergent_loop, TILE_SPECS, P("x", "y")),
}

results = {}
for name, (f, in_specs, out_specs) in CASES.items():
    mapped = jax.shard_map(f, mesh=mesh, in_specs=in_specs, out_specs=out_specs)

    def compute_value_and_vjp(a, w, mapped=mapped):
        y, vjp_fn = jax.vjp(mapped, a, w)
        return y, *vjp_fn(jnp.cos(y))

    for i, y in enumerate(jax.jit(compute_value_and_vjp)(A, W)):
        results[f"{name} {i}"] = np.asarray(jax.device_put(y, NamedSharding(mesh, P())))
if jax.process_index() == 0:
    np.savez(sys.argv[1], **results)
