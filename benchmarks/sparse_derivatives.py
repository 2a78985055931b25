"""Derivatives with structure, beside the specialist library for each.

    python benchmarks/sparse_derivatives.py pullback
    python benchmarks/sparse_derivatives.py specialists  # Needs jax 0.11, asdex, folx and casadi.
    python benchmarks/sparse_derivatives.py scaling      # A million unknowns.

Further arguments select the cases whose names contain one of them.
"""

import math
import os
import resource
import statistics
import sys
import time

import numpy as np

MODE, *FILTERS = sys.argv[1:] or ["pullback"]
if MODE != "specialists":
    os.environ["PULLBACK_CACHE_DIR"] = ""  # Each first call compiles.
    import pullback

    pullback.install()

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402

RNG = np.random.default_rng(0)
WEIGHTS = [
    RNG.standard_normal(shape, np.float32) / shape[0] ** 0.5
    for shape in [(48, 128), (128, 128), (128, 128), (128, 1)]
]


def compute_stencil(x):
    u = x.reshape(math.isqrt(x.size), -1)
    p = jnp.pad(u, 1)
    neighbors = p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2]
    return (neighbors - 4 * u + 0.1 * jnp.exp(u)).ravel()


def compute_periodic_stencil(x):
    u = x.reshape([round(x.size ** (1 / 3))] * 3)
    return (sum(jnp.roll(u, s, axis) for s in (-1, 1) for axis in range(3)) - u**3).ravel()


def compute_mesh_fluxes(x):
    source = np.arange(3 * x.size) // 3
    target = (source + np.random.default_rng(0).integers(1, 200, source.size)) % x.size
    flux = jnp.tanh(x[source] - x[target])
    return jnp.zeros_like(x).at[source].add(flux).at[target].add(-flux)


def compute_bordered(x):
    return jnp.append(jnp.diff(x) * jnp.exp(x[0]), jnp.sum(x**2))


def compute_rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def apply_network(x, activation=jnp.tanh):
    for weight in WEIGHTS[:-1]:
        x = activation(x @ weight)
    return (x @ WEIGHTS[-1])[0]


def compute_hessian_trace(f):
    return jax.vmap(lambda x: jnp.trace(jax.hessian(f)(x)))


def compute_nested_jvps(f):
    def differentiate_twice(x, v):
        return jax.jvp(lambda y: jax.jvp(f, (y,), (v,))[1], (x,), (v,))[1]

    return jax.vmap(lambda x: jax.vmap(differentiate_twice, (None, 0))(x, jnp.eye(x.size)).sum())


def measure_case(name, make_function, shape):
    """Print the time to the first result, which includes `make_function`, and a later call's."""
    if FILTERS and not any(text in name for text in FILTERS):
        return
    x = RNG.standard_normal(shape, np.float32)
    x = sys.modules["casadi"].DM(np.float64(x)) if "CasADi" in name else jnp.asarray(x)
    start = time.perf_counter()
    function = make_function(x)
    jax.block_until_ready(function(x))
    first_call_seconds, durations = time.perf_counter() - start, []
    while sum(durations) < 0.3:
        start = time.perf_counter()
        jax.block_until_ready(function(x))
        durations.append(time.perf_counter() - start)
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(
        f"{name:36} first call {first_call_seconds:5.2f} s, then "
        f"{1e3 * statistics.median(durations):8.3f} ms, peak {peak_gigabytes:.2f} GB",
        flush=True,
    )


def measure_jitted(name, function, shape):
    measure_case(name, lambda _: jax.jit(function), shape)


def measure_sparse(sizes):
    for f, size in zip(JACOBIAN_CASES, sizes):
        measure_jitted(f"sparse_jacobian, {f.__name__[8:]}", pullback.sparse_jacobian(f), size)
        measure_jitted(f"one jvp, {f.__name__[8:]}", lambda x, f=f: jax.jvp(f, (x,), (x,))[1], size)
    measure_jitted(
        "sparse_hessian, rosenbrock", pullback.sparse_hessian(compute_rosenbrock), sizes[-1]
    )


def measure_specialists():
    import asdex
    import casadi
    import folx

    def make_casadi_hessian(point):
        x = casadi.SX.sym("x", point.numel())
        y = casadi.sum1(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)
        return casadi.Function("hessian", [x], [casadi.hessian(y, x)[0]])

    for f, size in zip(JACOBIAN_CASES, SIZES):
        measure_case(f"asdex, {f.__name__[8:]}", lambda x, f=f: jax.jit(asdex.jacobian(f, x)), size)
    measure_case("asdex, rosenbrock", lambda x: jax.jit(asdex.hessian(compute_rosenbrock, x)), 3000)
    measure_case("CasADi, rosenbrock", make_casadi_hessian, 3000)
    for name, f in NETWORKS.items():
        laplacian = jax.vmap(lambda x, f=f: folx.forward_laplacian(f)(x).laplacian)
        measure_jitted(f"folx, {name}", laplacian, (256, 48))


def measure_as_written():
    measure_jitted("jacfwd, stencil", jax.jacfwd(compute_stencil), SIZES[0])
    measure_jitted("hessian, rosenbrock", jax.hessian(compute_rosenbrock), 3000)
    for name, f in NETWORKS.items():
        measure_jitted(f"trace(hessian), {name}", compute_hessian_trace(f), (256, 48))
    measure_jitted("nested jvps, tanh network", compute_nested_jvps(apply_network), (256, 48))


JACOBIAN_CASES = compute_stencil, compute_periodic_stencil, compute_mesh_fluxes, compute_bordered
SIZES = 48**2, 14**3, 3000, 3000
NETWORKS = {"tanh network": apply_network, "gelu network": lambda x: apply_network(x, jax.nn.gelu)}

if MODE == "scaling":
    measure_sparse([10**6] * 4)
else:
    measure_specialists() if MODE == "specialists" else measure_sparse(SIZES)
    measure_as_written()
