"""Newton's method for a minimal surface, with a sparse Jacobian and SciPy's direct solver.

    pullback run examples/sparse_newton.py [side] [picture.png]

The surface spans a wavy square frame. With the default side of 500 it has 250,000 unknowns, and a
dense Jacobian would take 500 GB.
"""

import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse.linalg
from PIL import Image

import pullback

jax.config.update("jax_enable_x64", True)
SIDE = int(sys.argv[1]) if len(sys.argv) > 1 else 500
PICTURE_PATH = sys.argv[2] if len(sys.argv) > 2 else "sparse_newton.png"
SPACING = 1 / (SIDE + 1)
WAVE = np.sin(2 * np.pi * np.linspace(0, 1, SIDE + 2))
FRAME = 0.2 * (WAVE[:, None] - WAVE**2)


def compute_residual(unknowns):
    """Return div(grad(u) / sqrt(1 + |grad(u)|²)), from the fluxes between adjacent points."""
    u = jnp.asarray(FRAME).at[1:-1, 1:-1].set(unknowns.reshape(SIDE, SIDE))

    def compute_divergence(u):
        normal = jnp.diff(u[:, 1:-1], axis=0) / SPACING
        centered = (u[:, 2:] - u[:, :-2]) / (2 * SPACING)
        tangential = (centered[1:] + centered[:-1]) / 2
        return jnp.diff(normal / jnp.sqrt(1 + normal**2 + tangential**2), axis=0) / SPACING

    return (compute_divergence(u) + compute_divergence(u.T).T).ravel()


def draw_picture(surface, matrix):
    """Return shaded contours of `surface`, beside the non-zeros of a corner of `matrix`."""
    height = (surface - surface.min()) / np.ptp(surface)
    bands = np.floor(height * 16)[..., None] / 16
    colors = (1 - bands) * [30, 60, 130] + bands * [250, 220, 120]
    corner = matrix[: 3 * SIDE, : 3 * SIDE].tocoo()
    pattern = np.full((125, 125, 3), 245)
    pattern[tuple(index * 125 // (3 * SIDE) for index in corner.coords)] = 30, 60, 130
    picture = Image.new("RGB", (1020, 500), "white")
    for left, pixels in (0, colors), (520, pattern):
        panel = Image.fromarray(np.uint8(pixels)).resize((500, 500), Image.Resampling.NEAREST)
        picture.paste(panel, (left, 0))
    return picture


def main():
    residual = jax.jit(compute_residual)
    jacobian = jax.jit(pullback.sparse_jacobian(compute_residual))
    unknowns, start = jnp.asarray(FRAME[1:-1, 1:-1].ravel()), time.perf_counter()
    matrix = jacobian(unknowns)
    seconds = time.perf_counter() - start
    print(f"{unknowns.size:,} unknowns, {matrix.nse:,} non-zeros, first call {seconds:.1f} s")
    for iteration in range(1, 21):
        start, norm = time.perf_counter(), jnp.linalg.norm(residual(unknowns))
        matrix = jacobian(unknowns).to_scipy_sparse()
        middle = time.perf_counter()
        step = scipy.sparse.linalg.spsolve(matrix, residual(unknowns), "MMD_AT_PLUS_A")
        while jnp.linalg.norm(residual(unknowns - step)) > norm:  # Backtracking line search.
            step /= 2
        unknowns -= step
        error = float(abs(residual(unknowns)).max())
        print(
            f"step {iteration}: residual {error:.1e}, Jacobian {middle - start:.2f} s, "
            f"solve {time.perf_counter() - middle:.2f} s"
        )
        if error < 1e-6:
            print(f"converged in {iteration} steps")
            break
    draw_picture(np.asarray(unknowns).reshape(SIDE, SIDE), matrix).save(PICTURE_PATH, "PNG")


if __name__ == "__main__":
    main()
