"""Programs whose jaxprs are compared with JAX's. `jax` is either JAX or pullback."""

import numpy as np

_rng = np.random.default_rng(0)
MATRIX = (_rng.uniform(0.2, 0.8, (4, 4)) + 2 * np.eye(4)).astype("f4")
VECTOR = _rng.uniform(0.2, 0.8, 4).astype("f4")
IMAGES = _rng.normal(size=(2, 4, 7, 6)).astype("f4")
KERNEL = _rng.normal(size=(6, 4, 3, 2)).astype("f4")
INDICES = np.array([3, 0, 3], "i4")


def list_matching_programs(jax):
    """Return, by name, programs of (matrix, vector) whose equations are the same as JAX's."""
    jnp, lax = jax.numpy, jax.lax
    unary_names = """abs acos asin asinh atan atanh bessel_i0e cbrt ceil cos cosh digamma erf
        erf_inv erfc exp exp2 expm1 floor lgamma log log1p logistic neg rsqrt sign sin sinh sqrt
        square stop_gradient tan tanh"""
    binary_names = "add atan2 div eq igamma le lt max min mul ne pow rem sub zeta"

    @jax.custom_vjp
    def clip_gradient(x):
        return jnp.sin(x)

    clip_gradient.defvjp(lambda x: (jnp.sin(x), None), lambda _, ct: (jnp.clip(ct, -0.1, 0.1),))
    double_gradient = jax.custom_jvp(lambda x: jnp.sin(x))
    double_gradient.defjvp(lambda xs, dxs: (jnp.sin(xs[0]), 2 * dxs[0]))

    def compute_sine(x):
        return lax.sin(x)

    programs = {name: lambda a, v, n=name: getattr(lax, n)(v) for name in unary_names.split()}
    for name in binary_names.split():
        programs[name] = lambda a, v, n=name: getattr(lax, n)(v + 1, v)
    return programs | {
        "broadcast": lambda a, v: a - v,
        "integer_pow": lambda a, v: (v**3, v**4, a**11, v**-2),
        "compare": lambda a, v: v > 0.5,
        "select": lambda a, v: lax.select(v < v * v + 0.2, v, -v),
        "convert": lambda a, v: v.astype("int32"),
        "bitcast": lambda a, v: lax.bitcast_convert_type(v, "int32"),
        "reduce_precision": lambda a, v: lax.reduce_precision(v, 5, 3),
        "matmul": lambda a, v: a @ a @ v,
        "reductions": lambda a, v: (a.sum(0), a.max(), lax.reduce_prod(a, (1,))),
        "cumsum": lambda a, v: lax.cumsum(a, 1, reverse=True),
        "transpose": lambda a, v: a.T.reshape(2, 8),
        "slice": lambda a, v: (a[1], lax.slice(v, (0,), (3,), (2,)), lax.rev(a, (1,))),
        "concatenate": lambda a, v: lax.concatenate([v, v], 0),
        "iota": lambda a, v: lax.iota("float32", 4) + v,
        "sort": lambda a, v: lax.sort(a, 0),
        "fft": lambda a, v: lax.fft(a, "RFFT", (4,)),
        "convolution": lambda a, v: lax.conv_general_dilated(
            IMAGES * v[0], KERNEL, (2, 1), ((1, 1), (0, 1)), (1, 2), (2, 1)
        ),
        "channels_last": lambda a, v: lax.conv_general_dilated(
            IMAGES.transpose(0, 2, 3, 1) * v[0],
            KERNEL.transpose(2, 3, 1, 0),
            (1, 1),
            "SAME",
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
        ),
        "cholesky": lambda a, v: (
            lax.linalg.cholesky_p.bind(a)
            if jax.__name__ == "jax"
            else lax.linalg.cholesky(a, symmetrize_input=False)
        ),
        "lu": lambda a, v: lax.linalg.lu(a),
        "qr": lambda a, v: lax.linalg.qr(a),
        "svd": lambda a, v: lax.linalg.svd(a, compute_uv=False),
        "eigh": lambda a, v: lax.linalg.eigh(a, symmetrize_input=False)[1],
        "triangular_solve": lambda a, v: lax.linalg.triangular_solve(a, a, left_side=True),
        "jit": lambda a, v: jax.jit(compute_sine)(v),
        "scan": lambda a, v: lax.scan(lambda c, x: (c * x + v, c), v, a, reverse=True),
        "while": lambda a, v: lax.while_loop(lambda c: c.sum() < 9, lambda c: c + v, v),
        "remat": lambda a, v: jax.checkpoint(compute_sine)(v),
        "custom_jvp": lambda a, v: double_gradient(v),
        "custom_vjp": lambda a, v: clip_gradient(v),
    }


def list_composite_programs(jax):
    """Return, by name, programs that pullback builds from other primitives than JAX does."""
    jnp, lax, nn = jax.numpy, jax.lax, jax.nn

    def convolve(images, kernel, **options):
        return lax.conv_general_dilated(images, kernel, (2, 1), ((2, 0), (-1, 1)), **options)

    def differentiate_convolution(v, kernel, **options):
        compute_loss = lambda x, k: jnp.sin(convolve(x, k, **options)).sum()
        return jax.grad(compute_loss, (0, 1))(IMAGES * v[0], kernel * v[1])

    return {
        "einsum": lambda a, v: jnp.einsum("ijk,kil->lij", a.reshape(2, 2, 4), a.reshape(4, 2, 2)),
        "convolution_gradient": lambda a, v: differentiate_convolution(
            v, KERNEL, lhs_dilation=(1, 2)
        ),
        "feature_groups": lambda a, v: differentiate_convolution(
            v, KERNEL[:, :2], feature_group_count=2
        ),
        "batch_groups": lambda a, v: differentiate_convolution(v, KERNEL, batch_group_count=2),
        "mapped_convolution": lambda a, v: jax.vmap(lambda s: convolve(IMAGES * s, KERNEL * s))(v),
        "pool": lambda a, v: lax.reduce_window(a, -np.inf, lax.max, (2, 2), (1, 2), "SAME"),
        "gather": lambda a, v: (
            a[jnp.asarray(INDICES)],
            a[INDICES, INDICES[::-1]],
            a[:, v.argmax()],
        ),
        "scatter": lambda a, v: (
            a.at[INDICES].add(v),
            a.at[v.argmin()].set(v),
            a.at[INDICES].max(v),
            v.at[1].mul(a[0, 0]),
        ),
        "dynamic_update": lambda a, v: lax.dynamic_update_slice(v, a[0, :2], (v.argmax() % 3,)),
        "strides": lambda a, v: (
            a[::-2, 1::2],
            a[3:1],
            jnp.pad(a, ((1, 0), (2, 3))),
            jnp.roll(v, 1),
        ),
        "interior_pad": lambda a, v: lax.pad(a, v[0], ((1, -1, 2), (0, 1, 0))),
        "sorts": lambda a, v: (
            jnp.argsort(jnp.round(a), descending=True),
            lax.top_k(a, 2),
            jnp.searchsorted(v.sort(), a),
        ),
        "booleans": lambda a, v: (
            (a > 1).any(0),
            (a > 0.5).all(),
            (a > 1) + (v > 0.5),
            (a > 1).sum(),
        ),
        "integers": lambda a, v: ((a * -9).astype(int) // 2 % 3 << 1, jnp.trunc(-a), jnp.round(a)),
        "complex": lambda a, v: abs(jnp.fft.ifft(jnp.exp(1j * a).conj() * v, axis=0) / v),
        "powers": lambda a, v: (
            v**2,
            v**5,
            v**-3,
            jnp.hypot(a, v),
            jnp.log10(v),
            jnp.logaddexp(a, v),
        ),
        "activations": lambda a, v: [
            f(a - 0.5)
            for f in (nn.relu, nn.gelu, nn.silu, nn.softplus, nn.softmax, nn.elu, nn.sigmoid)
        ],
        "statistics": lambda a, v: (a.var(0), nn.logsumexp(a, 1), jnp.cumprod(a, 0), jnp.median(v)),
        "linalg": lambda a, v: (
            jnp.linalg.slogdet(a)[1],
            jnp.linalg.det(a),
            jnp.linalg.solve(a, v),
            jnp.linalg.inv(a),
        ),
        "svd_vectors": lambda a, v: [abs(x) for x in jnp.linalg.svd(a)],
        "cond": lambda a, v: lax.cond(v[0] > 0.5, lambda: a @ v, lambda: -v),
        "fori_loop": lambda a, v: lax.fori_loop(0, 3, lambda i, c: jnp.sin(c) * v + i, v),
        "random": lambda a, v: jax.random.normal(jax.random.split(jax.random.key(1))[1], (4,)) * v,
        "constant": lambda a, v: (jnp.zeros(3), 2.0, v),
    }


def list_jax_only_programs(jax):
    """Return, by name, programs for which only JAX emits the primitives of interest."""
    jnp, lax, linalg = jax.numpy, jax.lax, jax.lax.linalg
    unary_names = "acospi asinpi atanpi cospi exp2m1 is_finite log2p1 one_minus_square round sinpi"

    def pool(a, identity=-np.inf, combine=lax.max):
        return lax.reduce_window(a, identity, combine, (2, 2), (1, 2), "SAME")

    def solve(a, v):
        solver = lambda _, b: linalg.triangular_solve(a, b, left_side=True)
        return lax.custom_linear_solve(lambda x: jnp.triu(a) @ x, v, solver)

    def use_keys(v):
        keys = jax.random.split(jax.random.key(v.argmax()), 3)
        keys = jax.vmap(jax.random.fold_in)(keys, INDICES)
        return jax.vmap(lambda key: jax.random.bits(key, (2,)))(keys)

    def hash_words(v):
        words = lax.bitcast_convert_type(v, "uint32")
        return jax.extend.random.threefry2x32_p.bind(words, words[::-1], words + 1, words * 3)

    return {
        "unary": lambda a, v: [getattr(lax, name)(v) for name in unary_names.split()],
        "arithmetic": lambda a, v: (v**3, lax.fma(v, v, v), lax.clamp(0.3, v, 0.6), v >= a),
        "polynomial": lambda a, v: lax.polynomial(v, [1.0, 3.0, 2.0]),
        "special": lambda a, v: (lax.betainc(v, v + 1, v), lax.igamma_grad_a(v, v)),
        "total_order": lambda a, v: [
            primitive.bind(*jnp.array([[-0.0, np.nan, -2, 1], [0, np.nan, -1, np.nan]]) * v)
            for primitive in (lax.lt_to_p, lax.le_to_p, lax.eq_to_p)
        ],
        "joins": lambda a, v: (
            jnp.stack([v, v], 1),
            jnp.unstack(a),
            lax.split(v, [1, 3]),
            lax.tile(v, (2,)),
        ),
        "identities": lambda a, v: (jnp.array(v), jax.device_put(v), lax.optimization_barrier(v)),
        "selections": lambda a, v: (a.argmin(1), lax.approx_min_k(a, 2), lax.cumlogsumexp(v)),
        "reduce": lambda a, v: lax.reduce(a, 1.0, lambda x, y: x * y, (0,)),
        "windows": lambda a, v: (
            pool(a, 0.0, lax.add),
            pool(a, np.inf, lax.min),
            pool(a, 1.0, lambda x, y: x * y),
        ),
        "pool_gradient": lambda a, v: jax.grad(lambda a: (pool(a) ** 2).sum())(a),
        "pool_tangent": lambda a, v: jax.jvp(pool, (a,), (a.T,)),
        "linear_solve": solve,
        "condensed_forms": lambda a, v: (linalg.hessenberg(a), linalg.tridiagonal(a)),
        "householder": lambda a, v: (linalg.householder_product(a, v), linalg.ormqr(a, v, a)),
        "updates": lambda a, v: linalg.cholesky_update(jnp.triu(a), v),
        "tridiagonal_solve": lambda a, v: linalg.tridiagonal_solve(v, v + 3, v, a),
        "keys": lambda a, v: use_keys(v),
        "threefry": lambda a, v: hash_words(v),
    }
