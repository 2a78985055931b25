"""einops and jaxtyping: attention written with named axes, with its shapes checked."""

# ruff: noqa: F722
import jax
import jax.numpy as jnp
from einops import einsum, rearrange, reduce, repeat
from jaxtyping import Array, Float, Int, Key


def attend(x: Float[Array, "batch time width"]) -> Float[Array, " batch"]:
    assert isinstance(x, Float[Array, "batch time width"]) and not isinstance(x, Int[Array, "..."])
    q, k, v = rearrange(x, "b t (part head d) -> part b head t d", part=3, head=2)
    weights = jax.nn.softmax(einsum(q, k, "b h i d, b h j d -> b h i j"))
    mixed = einsum(weights, repeat(v, "b h t d -> b h t (2 d)"), "b h i j, b h j d -> b h i d")
    return reduce(mixed**2, "b h t d -> b", "mean")


key = jax.random.key(0)
x = jax.random.normal(key, (3, 5, 24))
print("is a key:", isinstance(key, Key[Array, ""]))
compiled = jax.jit(attend)
print("energies:", compiled(x))
print("slope:", jnp.linalg.norm(jax.jit(jax.grad(lambda x: attend(x).sum()))(x)))
