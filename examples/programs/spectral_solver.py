"""Two-dimensional turbulence by a pseudo-spectral method, and its sensitivity to viscosity."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax, random

N, DT = 64, 0.02
kx, ky = jnp.meshgrid(jnp.fft.fftfreq(N, 1 / N), jnp.fft.rfftfreq(N, 1 / N), indexing="ij")
k2 = kx**2 + ky**2
inverse_k2 = jnp.where(k2 > 0, 1 / k2, 0)
dealias = (jnp.abs(kx) < N / 3) & (jnp.abs(ky) < N / 3)


def compute_velocity(vorticity):
    stream = vorticity * inverse_k2
    return jnp.fft.irfft2(1j * ky * stream), jnp.fft.irfft2(-1j * kx * stream)


def compute_advection(vorticity):
    u, v = compute_velocity(vorticity)
    dx, dy = jnp.fft.irfft2(1j * kx * vorticity), jnp.fft.irfft2(1j * ky * vorticity)
    return -dealias.astype(jnp.float32) * jnp.fft.rfft2(u * dx + v * dy)


@partial(jax.jit, static_argnames="steps")
def advance(vorticity, viscosity, steps):
    decay = jnp.exp(-viscosity * k2 * DT)

    def heun_step(w, _):
        derivative = compute_advection(w)
        predictor = decay * (w + DT * derivative)
        return decay * (w + DT / 2 * derivative) + DT / 2 * compute_advection(predictor), None

    return lax.scan(heun_step, vorticity, length=steps)[0]


def compute_energy(vorticity):
    u, v = compute_velocity(vorticity)
    return jnp.mean(u**2 + v**2) / 2


vorticity = jnp.fft.rfft2(random.normal(random.key(5), (N, N))) * k2 * jnp.exp(-k2 / 16)
vorticity *= jnp.sqrt(0.1 / compute_energy(vorticity))
for frame in range(1, 5):
    vorticity = advance(vorticity, 2e-3, steps=50)
    enstrophy = jnp.mean(jnp.fft.irfft2(vorticity) ** 2) / 2
    print(
        f"t = {frame * 50 * DT:.0f}: energy {compute_energy(vorticity):.5f}, enstrophy "
        f"{enstrophy:.4f}"
    )

shells = jnp.rint(jnp.sqrt(k2)).astype(int).ravel()
spectrum = jnp.bincount(shells, (jnp.abs(vorticity) ** 2 * inverse_k2).ravel(), length=N)
print("the spectrum peaks at wavenumber", int(spectrum.argmax()))
sensitivity = jax.grad(lambda viscosity: compute_energy(advance(vorticity, viscosity, steps=50)))(
    2e-3
)
print(f"d energy / d viscosity {sensitivity:.4f}")
