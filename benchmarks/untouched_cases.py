"""Ten held-out workloads, written after tuning. Do not tune the compiler on them."""

import jax
import jax.numpy as jnp
from jax import lax, nn, random
from wider_cases import register_workload, square_loss_grad


def conv(x, k, stride=1):
    layout, groups = ("NHWC", "HWIO", "NHWC"), x.shape[-1] // k.shape[2]
    return lax.conv_general_dilated(x, k, (stride, stride), "SAME", None, None, layout, groups)


def sample_kernels(d, *shapes):
    return [d.weight(*shape, fan_in=shape[0] * shape[1] * shape[2]) for shape in shapes]


@register_workload(
    lambda d: (
        d.normal(d.size(6), 29, 27, 20),
        sample_kernels(d, (1, 1, 20, 72), (5, 5, 1, 72), (1, 1, 72, 28)),
        (d.weight(72, 18), d.weight(18, 72)),
    )
)
def inverted_residual_grad(x, convs, gate):
    def block(x, convs, gate):
        h = nn.hard_swish(conv(nn.relu6(conv(x, convs[0])), convs[1], 2))
        scale = nn.sigmoid(nn.relu(h.mean((1, 2)) @ gate[0]) @ gate[1])
        return conv(h * scale[:, None, None], convs[2])

    return square_loss_grad(block, x, convs, gate)


@register_workload(
    lambda d: (
        d.normal(d.size(3), 44, 52, 3),
        sample_kernels(d, (3, 3, 3, 10), (3, 3, 10, 22), (3, 3, 32, 5)),
    )
)
def unet_grad(x, convs):
    def net(convs):
        skip = nn.elu(nn.standardize(conv(x, convs[0]), (1, 2)))
        low = lax.reduce_window(skip, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        up = nn.elu(conv(low, convs[1])).repeat(2, 1).repeat(2, 2)
        return nn.softmax(conv(jnp.concatenate([skip, up], -1), convs[2]))

    return square_loss_grad(net, convs)


@register_workload(
    lambda d: (d.normal(d.size(5), 96), d.weight(96, 144), d.weight(96, 96), d.weight(96, 500))
)
def cached_decoding(x, w_in, w_out, vocabulary):
    def step(state, t):
        x, cache = state
        h = x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) @ w_in
        q, new = h[:, :96].reshape(-1, 2, 4, 12), h[:, 96:].reshape(-1, 1, 2, 2, 12)
        cache = lax.dynamic_update_slice_in_dim(cache, new, t, 1)
        scores = jnp.einsum("bghd,btgd->bght", q, cache[:, :, 0]) / 12**0.5
        weights = nn.softmax(jnp.where(jnp.arange(70) <= t, scores, -jnp.inf))
        x += jnp.einsum("bght,btgd->bghd", weights, cache[:, :, 1]).reshape(-1, 96) @ w_out
        return (jnp.tanh(x), cache), nn.logsumexp(x @ vocabulary, -1)

    return lax.scan(step, (x, jnp.zeros((len(x), 70, 2, 2, 12))), jnp.arange(70))[1]


@register_workload(
    lambda d: (d.normal(n := d.size(14), 130, 29), 1 + d.labels(n * 31, 28).reshape(n, 31))
)
def ctc_loss_grad(logits, labels):
    def loss(logits, labels):
        path = jnp.zeros(2 * len(labels) + 1, int).at[1::2].set(labels)
        may_skip, emitted = path != jnp.roll(path, 2), nn.log_softmax(logits)[:, path]

        def step(alpha, emit):
            back = jnp.pad(alpha, (2, 0), constant_values=-1e5)
            transitions = jnp.stack([alpha, back[1:-1], jnp.where(may_skip, back[:-2], -1e5)])
            return nn.logsumexp(transitions, 0) + emit, None

        start = jnp.where(jnp.arange(len(path)) < 2, emitted[0], -1e5)
        return -nn.logsumexp(lax.scan(step, start, emitted[1:])[0][-2:])

    return jax.grad(lambda logits: jax.vmap(loss)(logits, labels).sum())(logits)


@register_workload(lambda d: (d.normal(d.size(450), 37, scale=0.02),))
def curve_fits(noise):
    times = jnp.linspace(0, 4, noise.shape[1])
    model = lambda p: p[0] * jnp.exp(-p[1] * times) * jnp.cos(p[2] * times + p[3]) + p[4]

    def fit(y):
        def step(_, p):
            jacobian = jax.jacfwd(model)(p)
            return p + jnp.linalg.solve(
                jacobian.T @ jacobian + 0.01 * jnp.eye(5), (y - model(p)) @ jacobian
            )

        return lax.fori_loop(0, 8, step, jnp.array([1.0, 0.4, 2.8, 0.1, 0.0]))

    return jax.vmap(fit)(noise + model(jnp.array([1.2, 0.5, 3.0, 0.3, 0.1])))


@register_workload(lambda d: (d.normal(n := d.size(2300), 150), d.normal(n, 110)))
def canonical_correlations(x, y):
    def whiten(a):
        a = a - a.mean(0)
        variances, directions = jnp.linalg.eigh(a.T @ a)
        return a @ (directions * lax.rsqrt(variances))

    return jnp.linalg.svdvals(whiten(x).T @ whiten(y))


@register_workload(lambda d: (d.normal(d.size(90), 70, 2, scale=0.05),))
def elastic_mesh_grad(displacements):
    rest, vertex_ids = (
        jnp.indices(displacements.shape[:2]).reshape(2, -1).T,
        jnp.arange(displacements.size // 2),
    )
    n = vertex_ids.reshape(displacements.shape[:2])
    halves = [n[:-1, :-1], n[1:, :-1], n[:-1, 1:]], [n[1:, 1:], n[:-1, 1:], n[1:, :-1]]
    triangles = jnp.concatenate([jnp.stack(half, -1).reshape(-1, 3) for half in halves])

    def compute_strain_energy(corners, rest_corners):
        stretch = (corners[1:] - corners[0]).T @ jnp.linalg.inv(
            (rest_corners[1:] - rest_corners[0]).T
        )
        log_area = jnp.log(jnp.linalg.det(stretch))
        return jnp.sum(stretch**2) / 2 - log_area + 2 * log_area**2

    energy = lambda x: jax.vmap(compute_strain_energy)(x[triangles], 1.0 * rest[triangles]).sum()
    return jax.value_and_grad(energy)(rest + displacements.reshape(-1, 2))


@register_workload(lambda d: (*d.normal(2, d.size(900), 13), d.normal(13, 45)))
def sliced_wasserstein_grad(x, y, directions):
    directions = directions / jnp.linalg.norm(directions, axis=0)
    differences = lambda x: jnp.sort(x @ directions, 0) - jnp.sort(y @ directions, 0)
    return square_loss_grad(differences, x)


@register_workload(lambda d: tuple(d.normal(2, d.size(100), 120)))
def phase_retrieval(image, guess):
    measured = jnp.abs(jnp.fft.fft2(image))

    def step(_, z):
        spectrum = jnp.fft.fft2(z)
        fitted = jnp.fft.ifft2(spectrum * measured / (jnp.abs(spectrum) + 1))
        return jnp.where(jnp.abs(image) > 0.3, fitted, 0.5 * z)

    return lax.fori_loop(0, 12, step, guess + 0j)


@register_workload(lambda d: (d.normal(d.size(150), 21), d.weight(21, 33), d.normal(33, scale=0.1)))
def gibbs_chains(start, weights, bias):
    def gibbs_step(visible, key):
        up, down = random.split(key)
        hidden = random.bernoulli(up, nn.sigmoid(visible @ weights + bias))
        visible = hidden @ weights.T + random.normal(down, visible.shape)
        return visible, jnp.mean(visible**2)

    return lax.scan(gibbs_step, start, random.split(random.key(2), 80))[1]
