"""Finance: option prices and their sensitivities, in closed form and by Monte Carlo."""

import jax
import jax.numpy as jnp
from jax import lax, random
from jax.scipy.stats import norm

SPOT, RATE, YEARS, DATES, PATHS = 100.0, 0.03, 1.0, 50, 20_000


def black_scholes(spot, volatility, strike):
    std = volatility * jnp.sqrt(YEARS)
    d = (jnp.log(spot / strike) + RATE * YEARS) / std + std / 2
    return spot * norm.cdf(d) - strike * jnp.exp(-RATE * YEARS) * norm.cdf(d - std)


def solve_implied_volatility(price, strike):
    def compute_price_error(volatility):
        return black_scholes(SPOT, volatility, strike) - price

    def newton_step(volatility):
        value, vega = jax.value_and_grad(compute_price_error)(volatility)
        return volatility - value / vega

    return lax.while_loop(
        lambda volatility: jnp.abs(compute_price_error(volatility)) > 1e-4, newton_step, 0.3
    )


def simulate_heston_paths(key, spot, variance):
    def step(state, noise):
        log_price, v = state
        std = jnp.sqrt(jnp.maximum(v, 1e-4) * dt)
        log_price += RATE * dt - std**2 / 2 + std * noise[0]
        v += 2 * (0.04 - v) * dt + 0.2 * std * (-0.7 * noise[0] + 0.51**0.5 * noise[1])
        return (log_price, v), jnp.exp(log_price)

    dt = YEARS / DATES
    start = jnp.full(PATHS, jnp.log(spot)), jnp.full(PATHS, variance)
    return lax.scan(step, start, random.normal(key, (DATES, 2, PATHS)))[1]


def price_asian_call(spot, variance, key):
    average = simulate_heston_paths(key, spot, variance).mean(0)
    return jnp.exp(-RATE * YEARS) * jax.nn.relu(average - 100).mean()


delta = jax.grad(black_scholes)
print(f"price {black_scholes(SPOT, 0.2, 105.0):.4f}, delta {delta(SPOT, 0.2, 105.0):.4f}")
print(f"gamma {jax.grad(delta)(SPOT, 0.2, 105.0):.5f}")

key = random.key(9)
price, greeks = jax.jit(jax.value_and_grad(price_asian_call, argnums=(0, 1)))(SPOT, 0.04, key)
print("Asian call {:.3f}, delta {:.3f}, by variance {:.2f}".format(price, *greeks))

final = jax.jit(simulate_heston_paths)(key, SPOT, 0.04)[-1]
strikes = jnp.linspace(85, 115, 4)
prices = jnp.exp(-RATE * YEARS) * jnp.maximum(final[:, None] - strikes, 0).mean(0)
print(
    "smile {:.4f} {:.4f} {:.4f} {:.4f}".format(*jax.vmap(solve_implied_volatility)(prices, strikes))
)
print(f"expected shortfall {SPOT - jnp.sort(final)[: PATHS // 20].mean():.3f}")
