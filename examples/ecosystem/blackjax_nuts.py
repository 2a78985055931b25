"""BlackJAX: NUTS on a correlated Gaussian, with its step and mass found by window adaptation."""

import blackjax
import jax
import jax.numpy as jnp

jax.config.update("jax_enable_x64", True)  # A chain magnifies rounding errors.


def log_density(x):
    return -0.5 * (jnp.sum((x - 1) ** 2) + 4 * jnp.sum(jnp.diff(x) ** 2))


@jax.jit
def sample(key):
    warmup_key, sample_key = jax.random.split(key)
    warmup = blackjax.window_adaptation(blackjax.nuts, log_density)
    (state, tuned), _ = warmup.run(warmup_key, jnp.zeros(4), num_steps=60)

    def step(state, key):
        state, info = blackjax.nuts(log_density, **tuned).step(key, state)
        return state, (state.position, info.acceptance_rate)

    _, (positions, accepted) = jax.lax.scan(step, state, jax.random.split(sample_key, 500))
    return tuned["step_size"], positions.mean(0), positions.std(0), accepted.mean()


for name, value in zip(["step size", "mean", "deviation", "accepted"], sample(jax.random.key(0))):
    print(f"{name}:", value)
