"""Diffrax: predators and prey by an adaptive solver, and the gradient through its steps."""

import diffrax
import jax
import jax.numpy as jnp

jax.config.update("jax_enable_x64", True)


def vector_field(t, y, rates):
    prey, predators = y
    interaction = prey * predators
    return jnp.stack(
        [rates[0] * prey - rates[1] * interaction, rates[3] * interaction - rates[2] * predators]
    )


def compute_mean_prey(rates):
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(vector_field),
        diffrax.Tsit5(),
        t0=0,
        t1=10,
        dt0=0.1,
        y0=jnp.ones(2),
        args=rates,
        saveat=diffrax.SaveAt(ts=jnp.linspace(0, 10, 20)),
        stepsize_controller=diffrax.PIDController(rtol=1e-6, atol=1e-6),
    )
    return solution.ys[:, 0].mean(), solution.stats["num_steps"]


solve = jax.jit(jax.value_and_grad(compute_mean_prey, has_aux=True))
rates = jnp.array([1.5, 1.0, 3.0, 1.0])
(value, steps), grads = solve(rates)
print("mean prey:", value, "steps:", steps, "slopes:", grads)
