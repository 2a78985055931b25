"""Twenty programs from other fields, at unaligned sizes. JAX and pullback both run this file.

The decorator of each workload takes the function that generates its arguments.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random
from jax.scipy import linalg, special, stats

CASES, INPUTS = {}, {}


def register_workload(make_inputs):
    def register(f):
        CASES[f.__name__], INPUTS[f.__name__] = jax.jit(f), make_inputs
        return f

    return register


def square_loss_grad(f, *args):
    return jax.grad(lambda args: jnp.sum(f(*args) ** 2))(args)


@register_workload(
    lambda d: (d.normal(5, *d.sizes(13, 17), 40), d.weight(4, 4, 40, 22, fan_in=160))
)
def upsampling_grad(x, k):
    upsample = lambda x, k: jax.nn.leaky_relu(lax.conv_transpose(x, k, (2, 2), "SAME"))
    return square_loss_grad(upsample, x, k)


@register_workload(lambda d: (d.normal(2, 6, *d.sizes(15, 21, 19)), d.filters(14, 6, 3, 3, 3)))
def volume_conv_grad(x, k):
    return square_loss_grad(lambda x, k: jnp.tanh(lax.conv(x, k, (1, 2, 2), "SAME")), x, k)


@register_workload(
    lambda d: (d.normal(3, 20, d.size(1500)), [d.filters(40, 20, 2) for _ in range(5)])
)
def wavenet_grad(x, kernels):
    def stack(x, kernels):
        for depth, k in enumerate(kernels):
            y = lax.conv_general_dilated(x, k, (1,), [(2**depth, 0)], rhs_dilation=(2**depth,))
            signal, gate = jnp.split(y, 2, axis=1)
            x = x + jnp.tanh(signal) * jax.nn.sigmoid(gate)
        return x

    return square_loss_grad(stack, x, kernels)


@register_workload(lambda d: (d.normal(6, *d.sizes(55, 53), 24),))
def pooling_grad(x):
    def pool(x):
        x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")
        return lax.reduce_window(x, 0.0, lax.add, (1, 2, 2, 1), (1, 2, 2, 1), "VALID") / 4

    return square_loss_grad(pool, x)


@register_workload(lambda d: (d.normal(12, *d.sizes(23, 19), 36), d.normal(36), d.normal(36)))
def batch_group_norm_grad(x, scale, shift):
    def normalize(x, axes):
        return (x - x.mean(axes, keepdims=True)) * lax.rsqrt(x.var(axes, keepdims=True) + 1e-5)

    def apply_norms(x, scale, shift):
        x = jax.nn.silu(normalize(x, (0, 1, 2)) * scale + shift)
        return normalize(x.reshape(*x.shape[:3], 6, -1), (1, 2, 4)).reshape(x.shape) * scale + x

    return square_loss_grad(apply_norms, x, scale, shift)


@register_workload(lambda d: tuple(d.normal(3, 2, d.size(197), 6, 40)))
def rotary_attention_grad(q, k, v):
    def rotate(x):
        angles = jnp.arange(x.shape[1])[:, None, None] * 1e4 ** -jnp.linspace(0, 1, 20)
        a, b, cos, sin = *jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)

    attend = lambda q, k, v: jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
    return square_loss_grad(attend, q, k, v)


@register_workload(lambda d: (d.normal(*d.sizes(75, 9), 21), d.weight(21, 150), d.weight(50, 150)))
def gru_grad(xs, w, u):
    def run(xs, w, u):
        def step(h, x):
            (r, z, n), (hr, hz, hn) = jnp.split(x @ w, 3, -1), jnp.split(h @ u, 3, -1)
            z = jax.nn.sigmoid(z + hz)
            h = (1 - z) * jnp.tanh(n + jax.nn.sigmoid(r + hr) * hn) + z * h
            return h, h

        return lax.scan(step, jnp.zeros((xs.shape[1], 50)), xs)[1]

    return square_loss_grad(run, xs, w, u)


@register_workload(lambda d: (d.normal(d.size(1000), 3, 45), d.normal(45)))
def state_space_grad(u, rates):
    def run(u, rates):
        decay = jnp.exp(-jax.nn.softplus(u + rates))
        compose = lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1])
        return lax.associative_scan(compose, (decay, u))[1]

    return square_loss_grad(run, u, rates)


@register_workload(lambda d: (d.normal(d.size(3001), 3, scale=0.3),))
def newton_roots(targets):
    def solve(target):
        residual = lambda x: x + 0.3 * jnp.sin(jnp.roll(x, 1)) + 0.1 * x**3 - target
        step = lambda x: x - jnp.linalg.solve(jax.jacfwd(residual)(x), residual(x))
        return lax.while_loop(lambda x: jnp.abs(residual(x)).max() > 1e-5, step, target)

    return jax.vmap(solve)(targets)


@register_workload(lambda d: (d.normal(11, *d.sizes(45, 39)),))
def conjugate_gradients(sources):
    def screened_laplacian(u):
        p = jnp.pad(u, 1)
        return 4.1 * u - p[2:, 1:-1] - p[:-2, 1:-1] - p[1:-1, 2:] - p[1:-1, :-2]

    solve = lambda b: jax.scipy.sparse.linalg.cg(screened_laplacian, b, maxiter=40)[0]
    return jax.vmap(solve)(sources)


@register_workload(lambda d: (d.normal(3, scale=0.1), d.normal(n := d.size(450), 3), d.normal(n)))
def gaussian_process_grad(log_lengths, x, y):
    def evidence(log_lengths):
        z = x * jnp.exp(-log_lengths)
        k = jnp.exp(-0.5 * jnp.sum((z[:, None] - z) ** 2, -1)) + 0.5 * jnp.eye(len(x))
        lower = jnp.linalg.cholesky(k)
        return 0.5 * y @ linalg.cho_solve((lower, True), y) + jnp.log(jnp.diag(lower)).sum()

    return jax.value_and_grad(evidence)(log_lengths)


@register_workload(lambda d: tuple(d.normal(2, d.size(700), 17, 3)))
def rigid_alignment(clouds, targets):
    def align(p, q):
        p, q = p - p.mean(0), q - q.mean(0)
        u, _, vt = jnp.linalg.svd(p.T @ q)
        rotation = (u * jnp.array([1, 1, jnp.linalg.det(u @ vt)])) @ vt
        return jnp.sum((p @ rotation - q) ** 2), jnp.linalg.eigvalsh(p.T @ p)

    return jax.vmap(align)(clouds, targets)


@register_workload(lambda d: (d.normal(d.size(2500), 7), d.normal(5, 7)))
def mixture_em(x, means):
    def step(state, _):
        weights, means, covariances = state
        logs = jax.vmap(stats.multivariate_normal.logpdf, (None, 0, 0), 1)(x, means, covariances)
        responsibilities = jax.nn.softmax(logs + jnp.log(weights))
        mass = responsibilities.sum(0)
        means = responsibilities.T @ x / mass[:, None]
        deviations = x[:, None] - means
        covariances = (
            jnp.einsum("nk,nki,nkj->kij", responsibilities, deviations, deviations)
            / mass[:, None, None]
        )
        return (mass / len(x), means, covariances + 1e-3 * jnp.eye(7)), None

    start = jnp.full(5, 0.2), means, jnp.tile(jnp.eye(7), (5, 1, 1))
    return lax.scan(step, start, length=6)[0]


@register_workload(lambda d: (d.normal(n := d.size(60_000), 2), d.normal(n)))
def particle_mesh(positions, charges):
    cells = (positions * 9 + 45) % 90
    corner, fraction = jnp.floor(cells).astype(int), cells % 1
    grid, stencil = jnp.zeros((91, 91)), []
    for i, j in np.ndindex(2, 2):
        weight = jnp.abs(1 - i - fraction[:, 0]) * jnp.abs(1 - j - fraction[:, 1])
        stencil.append(((corner[:, 0] + i, corner[:, 1] + j), weight))
        grid = grid.at[stencil[-1][0]].add(weight * charges)
    return sum(grid[indices] * weight for indices, weight in stencil)


@register_workload(lambda d: (d.normal(n := d.size(41), 333), d.normal(n, 333)))
def rank_statistics(x, y):
    ranks = lambda v: jnp.argsort(jnp.argsort(v, -1), -1) / v.shape[-1] - 0.5
    spread = jnp.diff(jnp.quantile(x, jnp.array([0.25, 0.75]), axis=-1), axis=0)
    insertion_indices = jax.vmap(jnp.searchsorted)(jnp.sort(x), y)
    return 12 * jnp.mean(ranks(x) * ranks(y), -1), spread, insertion_indices


@register_workload(lambda d: (d.normal(3, d.size(12_000)), np.abs(d.weight(201, 40))))
def spectrogram_grad(sound, mel):
    def features(sound, mel):
        starts = jnp.arange(0, sound.shape[1] - 400, 160)
        frames = sound[:, starts[:, None] + jnp.arange(400)] * jnp.hanning(400)
        return jnp.log(jnp.abs(jnp.fft.rfft(frames)) ** 2 @ mel + 1e-3)

    return square_loss_grad(features, sound, mel)


@register_workload(lambda d: (d.normal(384, scale=0.5),))
def split_step_waves(start):
    drift = jnp.exp(-0.05j * (2 * jnp.pi * jnp.fft.fftfreq(len(start))) ** 2)

    def step(_, psi):
        return jnp.fft.ifft(drift * jnp.fft.fft(psi * jnp.exp(0.05j * jnp.abs(psi) ** 2)))

    return lax.fori_loop(0, 150, step, start.astype(jnp.complex64))


@register_workload(lambda d: (d.normal(4, 11),))
def quantum_circuit_grad(angles):
    def energy(angles):
        qubits = angles.shape[1]
        state = jnp.zeros(2**qubits, jnp.complex64).at[0].set(1)
        bits = jnp.arange(2**qubits)[:, None] >> jnp.arange(qubits) & 1
        entangle = jnp.exp(0.4j * (bits[:, 1:] * bits[:, :-1]).sum(1))

        def layer(state, angles):
            for qubit, angle in enumerate(angles):
                cos, sin = jnp.cos(angle / 2), -1j * jnp.sin(angle / 2)
                gate = jnp.array([[cos, sin], [sin, cos]])
                state = jnp.einsum("ab,ibj->iaj", gate, state.reshape(2**qubit, 2, -1)).ravel()
            return state * entangle, None

        return jnp.abs(lax.scan(layer, state, angles)[0]) ** 2 @ bits.sum(1)

    return jax.value_and_grad(energy)(angles)


@register_workload(lambda d: (d.normal(d.size(90)), d.normal(d.size(777))))
def particle_filter(observations, particles):
    def step(x, step_inputs):
        y, (noise_key, resample_key) = step_inputs[0], random.split(step_inputs[1])
        x = 0.9 * x + 0.4 * random.normal(noise_key, x.shape)
        logs = stats.t.logpdf(y, 5, scale=jnp.exp(x / 2))
        thresholds = (jnp.arange(len(x)) + random.uniform(resample_key)) / len(x)
        ancestors = jnp.searchsorted(jnp.cumsum(jax.nn.softmax(logs)), thresholds)
        return x[jnp.minimum(ancestors, len(x) - 1)], special.logsumexp(logs)

    keys = random.split(random.key(0), len(observations))
    return lax.scan(step, particles, (observations, keys))[1].sum()


@register_workload(
    lambda d: (d.labels(d.size(150) * 310, 4).reshape(-1, 310), np.exp(d.normal(13, 310)))
)
def topic_model(counts, topics):
    expected_log = lambda a: special.digamma(a) - special.digamma(a.sum(-1, keepdims=True))
    words = jnp.exp(expected_log(topics))

    def step(_, gamma):
        mix = jnp.exp(expected_log(gamma))
        return 0.1 + mix * ((counts / (mix @ words)) @ words.T)

    gamma = lax.fori_loop(0, 12, step, jnp.ones((len(counts), len(topics))))
    return special.gammaln(gamma).sum(), random.dirichlet(random.key(1), gamma).mean(0)
