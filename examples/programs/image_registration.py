"""Imaging: deblur an image by conjugate gradients, then register it to a warped copy."""

import jax
import jax.numpy as jnp
from jax import random
from jax.scipy.ndimage import map_coordinates
from jax.scipy.signal import convolve2d
from jax.scipy.sparse.linalg import cg

SIDE = 96
texture_key, noise_key = random.split(random.key(11))
scene = jax.image.resize(random.uniform(texture_key, (16, 16)), (SIDE, SIDE), "cubic")
taps = jnp.exp(-(jnp.arange(-4, 5) ** 2) / 8)
kernel = jnp.outer(taps, taps) / taps.sum() ** 2


def blur(image):
    return convolve2d(image, kernel, mode="same")


def compute_psnr(image):
    return -10 * jnp.log10(jnp.mean((image - scene) ** 2))


def compute_roughness(image):
    return (jnp.sum(jnp.diff(image, axis=0) ** 2) + jnp.sum(jnp.diff(image, axis=1) ** 2)) / 2


photo = blur(scene) + 0.01 * random.normal(noise_key, scene.shape)
sharp, _ = cg(
    lambda x: blur(blur(x)) + 0.01 * jax.grad(compute_roughness)(x), blur(photo), maxiter=50
)
print(f"blurred {compute_psnr(photo):.2f} dB, restored {compute_psnr(sharp):.2f} dB")


def warp_image(image, motion):
    angle, shift = motion[0], motion[1:]
    rotation = jnp.array([[jnp.cos(angle), -jnp.sin(angle)], [jnp.sin(angle), jnp.cos(angle)]])
    grid = jnp.indices(image.shape) - SIDE / 2
    coordinates = jnp.tensordot(rotation, grid, 1) + shift[:, None, None] + SIDE / 2
    return map_coordinates(image, list(coordinates), order=1, mode="nearest")


@jax.jit
def gauss_newton_step(motion, image, target):
    def residual(motion):
        return (warp_image(image, motion) - target)[8:-8, 8:-8].ravel()

    return motion - jnp.linalg.lstsq(jax.jacfwd(residual)(motion), residual(motion))[0]


warped = warp_image(scene, jnp.array([0.05, 1.5, -2.25]))
motion = jnp.zeros(3)
for _ in range(15):
    motion = gauss_newton_step(motion, sharp, warped)
print("turned by {:.4f}, shifted by {:.3f} and {:.3f}".format(*motion))
