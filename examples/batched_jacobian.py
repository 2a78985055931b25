"""Each row's Jacobian of a function that already takes a batch, in three ways."""

import jax
import jax.numpy as jnp


def apply_batched(A, x):
    return jax.vmap(jnp.matmul)(A, x)


def apply_to_row(A, x):
    return apply_batched(A[None], x[None])[0]


matrix_key, vector_key = jax.random.split(jax.random.key(0))
A = jax.random.normal(matrix_key, (128, 16, 16))
x = jax.random.normal(vector_key, (128, 16))

inside = jax.vmap(jax.jacobian(apply_to_row, argnums=1))(A, x)
print("a batch axis of 1 inside the function equals A:", jnp.allclose(inside, A))

outside = jax.vmap(jax.jacobian(apply_batched, argnums=1))(A[:, None], x[:, None])
print("a batch axis of 1 outside the function equals A:", jnp.allclose(outside[:, 0, :, 0], A))

full = jax.jacobian(apply_batched, argnums=1)(A, x)  # [128,16,128,16], and zero between rows.
diagonal = jnp.diagonal(full, axis1=0, axis2=2).transpose(2, 0, 1)
print("the diagonal of the full Jacobian equals A:", jnp.allclose(diagonal, A))
