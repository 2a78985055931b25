"""Vector quantisation."""

import pullback.numpy as jnp
from pullback.core.array import Array, ArrayLike
from pullback.core.errors import describe_operand, make_error
from pullback.eager import trace_cache
from pullback.primitives.promotion import promote

__all__ = ["vq"]


def vq(obs: ArrayLike, code_book: ArrayLike, check_finite: bool = True) -> tuple[Array, Array]:
    """Return the index of the nearest row of `code_book` for each row of `obs`, and its
    distance.
    """
    x, codes = promote("vq", obs, code_book, inexact=True)
    if x.ndim not in (1, 2) or x.ndim != codes.ndim or x.shape[1:] != codes.shape[1:]:
        message = "vq needs two vectors, or two matrices with rows of one length."
        raise make_error(
            ValueError,
            message,
            describe_operand(x, "the observations"),
            describe_operand(codes, "the code book"),
        )
    if x.ndim == 1:
        x, codes = x[:, None], codes[:, None]
    nearest = jnp.argmin((abs(x[:, None] - codes[None]) ** 2).sum(-1), -1)
    return nearest, jnp.linalg.norm(x - codes[nearest], axis=-1)


trace_cache.cache_module_traces(__name__)
