"""Bayesian statistics: the eight schools model, sampled by Hamiltonian Monte Carlo."""

import jax
import jax.numpy as jnp
from jax import lax, random
from jax.flatten_util import ravel_pytree
from jax.scipy import stats

jax.config.update("jax_enable_x64", True)

CHAINS, DRAWS, LEAPFROG_STEPS, STEP_SIZE = 8, 1000, 12, 0.15
effects = jnp.array([28.0, 8, -3, 7, -1, 1, 18, 12])
errors = jnp.array([15.0, 10, 16, 11, 9, 11, 10, 18])
start, unravel = ravel_pytree({"mean": 0.0, "log_spread": 0.0, "offsets": jnp.zeros(8)})


def log_density(flat):
    p = unravel(flat)
    scale = jnp.exp(p["log_spread"])
    prior = stats.norm.logpdf(p["mean"], 0, 5) + stats.norm.logpdf(p["offsets"]).sum()
    prior += stats.cauchy.logpdf(scale, 0, 5) + p["log_spread"]
    return prior + stats.norm.logpdf(effects, p["mean"] + scale * p["offsets"], errors).sum()


def transition(position, key):
    def leapfrog_step(_, state):
        q, p = state
        q += STEP_SIZE / 2 * p
        p += STEP_SIZE * jax.grad(log_density)(q)
        return q + STEP_SIZE / 2 * p, p

    momentum_key, accept_key = random.split(key)
    momentum = random.normal(momentum_key, position.shape)
    q, p = lax.fori_loop(0, LEAPFROG_STEPS, leapfrog_step, (position, momentum))
    log_acceptance_ratio = (
        log_density(q) - p @ p / 2 - log_density(position) + momentum @ momentum / 2
    )
    accepted = jnp.log(random.uniform(accept_key)) < log_acceptance_ratio
    position = lax.cond(accepted, lambda: q, lambda: position)
    return position, (position, accepted)


@jax.jit
@jax.vmap
def run_chain(key):
    return lax.scan(transition, start, random.split(key, DRAWS))[1]


draws, accepted = run_chain(random.split(random.key(7), CHAINS))
posterior = jax.vmap(jax.vmap(unravel))(draws[:, DRAWS // 5 :])
mean = posterior["mean"]
within, between = mean.var(1, ddof=1).mean(), mean.mean(1).var(ddof=1)
low, high = jnp.quantile(mean, jnp.array([0.05, 0.95]))
print(f"accepted {accepted.mean():.3f}, R-hat {jnp.sqrt(1 + between / within):.3f}")
print(f"mean effect {mean.mean():.2f}, between {low:.2f} and {high:.2f}")
print(f"median spread {jnp.median(jnp.exp(posterior['log_spread'])):.2f}")
