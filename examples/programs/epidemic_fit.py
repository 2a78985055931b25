"""Epidemiology: fit an SEIR model to case counts through an adaptive ODE solver."""

import jax
import jax.numpy as jnp
from jax import random
from jax.experimental.ode import odeint
from jax.scipy.optimize import minimize

jax.config.update("jax_enable_x64", True)

days = jnp.linspace(0, 120, 41)


def seir(state, t, contact, incubation, recovery):
    s, e, i, _ = state
    infected, ill, recovered = contact * s * i, incubation * e, recovery * i
    return jnp.array([-infected, infected - ill, ill - recovered, recovered])


def simulate_log_cases(log_rates):
    start = jnp.array([0.998, 0.001, 0.001, 0.0])
    return jnp.log(odeint(seir, start, days, *jnp.exp(log_rates), rtol=1e-9, atol=1e-11)[:, 2])


true_rates = jnp.array([0.5, 0.2, 0.1])
observed = simulate_log_cases(jnp.log(true_rates)) + 0.05 * random.normal(
    random.key(10), days.shape
)


def compute_loss(log_rates):
    return jnp.mean((simulate_log_cases(log_rates) - observed) ** 2)


fit = minimize(compute_loss, jnp.log(jnp.array([0.45, 0.25, 0.12])), method="BFGS")
contact, incubation, recovery = jnp.exp(fit.x)
print(f"contact {contact:.3f}, incubation {incubation:.3f}, recovery {recovery:.3f}")
print(f"misfit {fit.fun:.5f}, reproduction number {contact / recovery:.2f}")

sensitivity = jax.jacrev(simulate_log_cases)(fit.x)
covariance = fit.fun * jnp.linalg.inv(sensitivity.T @ sensitivity)
print("relative errors {:.3f} {:.3f} {:.3f}".format(*jnp.sqrt(jnp.diag(covariance))))
print(f"the peak is on day {days[simulate_log_cases(fit.x).argmax()]:.0f}")
