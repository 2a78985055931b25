"""Physics: a Lennard-Jones liquid in a periodic box, with forces from the energy's gradient."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax, random

jax.config.update("jax_enable_x64", True)

CELLS, BOX, DT, CUTOFF = 6, 6.6, 0.004, 2.5


@jax.tree_util.register_dataclass
@dataclass
class State:
    positions: jax.Array
    velocities: jax.Array
    forces: jax.Array


def compute_squared_distances(positions):
    displacements = positions[:, None] - positions[None]
    displacements -= BOX * jnp.round(displacements / BOX)
    return jnp.sum(displacements**2, axis=-1)


def compute_potential(positions):
    r2 = compute_squared_distances(positions) + 2 * CUTOFF**2 * jnp.eye(len(positions))
    pairs = 4 * (r2**-6 - r2**-3 - CUTOFF**-12 + CUTOFF**-6)
    return jnp.where(r2 < CUTOFF**2, pairs, 0).sum() / 2


def verlet_step(_, state):
    half_step_velocities = state.velocities + DT / 2 * state.forces
    positions = (state.positions + DT * half_step_velocities) % BOX
    forces = -jax.grad(compute_potential)(positions)
    return State(positions, half_step_velocities + DT / 2 * forces, forces)


@jax.jit
def simulate(state):
    state = lax.fori_loop(0, 100, verlet_step, state)
    kinetic = jnp.sum(state.velocities**2) / 2
    return state, kinetic, kinetic + compute_potential(state.positions)


positions = (jnp.indices((CELLS,) * 3).reshape(3, -1).T + 0.5) * BOX / CELLS
velocities = random.normal(random.key(8), positions.shape)
state = State(positions, velocities - velocities.mean(0), -jax.grad(compute_potential)(positions))
for frame in range(1, 5):
    state, kinetic, total = simulate(state)
    temperature = 2 * kinetic / positions.size
    print(f"step {100 * frame}: temperature {temperature:.4f}, energy {total:.3f}")

distances = jnp.sqrt(
    compute_squared_distances(state.positions)[jnp.triu_indices(len(positions), 1)]
)
counts, edges = jnp.histogram(distances, bins=30, range=(0.5, BOX / 2))
centres = (edges[1:] + edges[:-1]) / 2
print(f"nearest neighbours are {centres[jnp.argmax(counts / centres**2)]:.3f} apart")
