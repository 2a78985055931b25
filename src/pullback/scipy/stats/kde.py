"""Kernel density estimates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import pullback.numpy as jnp
from pullback import random
from pullback.core.array import Array, ArrayLike
from pullback.core.errors import describe_operand, make_error
from pullback.nn import logsumexp
from pullback.primitives.promotion import promote
from pullback.primitives.special import LOG_ROOT_TAU, ndtr
from pullback.scipy.linalg import solve_triangular
from pullback.tree_util import register_pytree_node_class

Bandwidth = str | ArrayLike | Callable[["gaussian_kde"], ArrayLike] | None


def _compute_mixture_logpdf(points: Array, centers: Array, weights: Array, cov: Array) -> Array:
    """Return the log density, at each column of `points`, of a Gaussian mixture whose means are the
    columns of `centers`.
    """
    cholesky_factor = jnp.linalg.cholesky(cov)
    points, centers = (solve_triangular(cholesky_factor, x, lower=True) for x in (points, centers))
    distances = jnp.sum((points[:, :, None] - centers[:, None, :]) ** 2, 0)
    total: Array = logsumexp(-0.5 * distances, -1, weights)
    return total - jnp.sum(jnp.log(jnp.diagonal(cholesky_factor))) - len(cov) * LOG_ROOT_TAU


@register_pytree_node_class
@dataclass(init=False, eq=False)
class gaussian_kde:
    """A mixture of normals around the columns of `dataset`, which is [dimensions, points].

    `bw_method` is "scott", "silverman", a factor on the data's deviation, or a function from the
    estimate to that factor. An estimate is a pytree.
    """

    neff: Array
    dataset: Array
    weights: Array
    covariance: Array
    inv_cov: Array

    def __init__(
        self, dataset: ArrayLike, bw_method: Bandwidth = None, weights: ArrayLike | None = None
    ) -> None:
        data = jnp.atleast_2d(dataset)
        if jnp.iscomplexobj(data):
            raise make_error(
                NotImplementedError,
                "gaussian_kde needs real data.",
                describe_operand(data, "dataset"),
            )
        if data.ndim != 2 or data.size < 2:
            message = "gaussian_kde needs several points, as [dimensions, points]."
            raise make_error(ValueError, message, describe_operand(data, "dataset"))
        raw_weights = jnp.ones_like(data[0]) if weights is None else weights
        self.dataset, raw_weights = promote("gaussian_kde", data, raw_weights, inexact=True)
        if raw_weights.shape != (self.n,):
            message = f"gaussian_kde needs a weight for each of {self.n} points."
            raise make_error(ValueError, message, describe_operand(raw_weights, "weights"))
        self.weights = raw_weights / jnp.sum(raw_weights)
        self.neff = 1 / jnp.sum(self.weights**2)
        self.set_bandwidth(bw_method)

    @property
    def d(self) -> int:
        """The number of dimensions."""
        return self.dataset.shape[0]

    @property
    def n(self) -> int:
        """The number of points."""
        return self.dataset.shape[1]

    def set_bandwidth(self, bw_method: Bandwidth = None) -> None:
        """Recompute the kernel covariance for `bw_method`."""
        factor: ArrayLike
        if callable(bw_method):
            factor = bw_method(self)
        elif bw_method is None or isinstance(bw_method, str):
            rules = {None: 1, "scott": 1, "silverman": (self.d + 2) / 4}
            if bw_method not in rules:
                fix = "Use 'scott', 'silverman', a number or a function."
                raise make_error(
                    ValueError, f"gaussian_kde has no bw_method {bw_method!r}.", fix=fix
                )
            factor = (self.neff * rules[bw_method]) ** (-1 / (self.d + 4))
        else:
            factor = bw_method
        centered = self.dataset - (self.dataset @ self.weights)[:, None]
        data_covariance = (centered * self.weights) @ centered.T / (1 - 1 / self.neff)
        self.covariance = data_covariance * jnp.square(factor)
        self.inv_cov = jnp.linalg.inv(self.covariance)

    def logpdf(self, x: ArrayLike) -> Array:
        """The logarithm of the density at each column of `x`."""
        points = jnp.atleast_2d(x)
        if points.shape == (1, self.d):
            points = points.T
        if points.ndim != 2 or len(points) != self.d:
            message = f"This gaussian_kde needs points as [{self.d}, points]."
            raise make_error(
                ValueError,
                message,
                describe_operand(x, "points"),
                fix="Transpose rows of points: x.T.",
            )
        arrays = points, self.dataset, self.weights, self.covariance
        return _compute_mixture_logpdf(*promote("gaussian_kde", *arrays))

    def pdf(self, x: ArrayLike) -> Array:
        """The density at each column of `x`."""
        return jnp.exp(self.logpdf(x))

    def evaluate(self, points: ArrayLike) -> Array:
        """The same as `pdf`."""
        return self.pdf(points)

    __call__ = evaluate

    def integrate_gaussian(self, mean: ArrayLike, cov: ArrayLike) -> Array:
        """The integral of the density times that of a normal."""
        mean, cov = jnp.atleast_1d(jnp.squeeze(mean)), jnp.atleast_2d(cov)
        if mean.shape != (self.d,) or cov.shape != (self.d, self.d):
            message = f"integrate_gaussian needs a normal of {self.d} dimensions."
            raise make_error(
                ValueError, message, describe_operand(mean, "mean"), describe_operand(cov, "cov")
            )
        arrays = mean[:, None], self.dataset, self.weights, self.covariance + cov
        return jnp.exp(_compute_mixture_logpdf(*promote("integrate_gaussian", *arrays)))[0]

    def integrate_kde(self, other: "gaussian_kde") -> Array:
        """The integral of the density times that of `other`."""
        if other.d != self.d:
            message = f"integrate_kde got estimates of {self.d} and {other.d} dimensions."
            raise make_error(ValueError, message)
        arrays = other.dataset, self.dataset, self.weights, self.covariance + other.covariance
        return jnp.exp(_compute_mixture_logpdf(*promote("integrate_kde", *arrays))) @ other.weights

    def integrate_box_1d(self, low: ArrayLike, high: ArrayLike) -> Array:
        """The probability of [low, high], for an estimate of one dimension."""
        if self.d != 1 or jnp.ndim(low) or jnp.ndim(high):
            message = "integrate_box_1d needs an estimate of one dimension, and scalar bounds."
            details = (
                describe_operand(self.dataset, "dataset"),
                describe_operand(low, "low"),
                describe_operand(high, "high"),
            )
            raise make_error(ValueError, message, *details)
        centers, width = self.dataset[0], jnp.sqrt(self.covariance[0, 0])
        return (ndtr(-(centers - high) / width) - ndtr(-(centers - low) / width)) @ self.weights

    def resample(self, key: Array, shape: tuple[int, ...] = ()) -> Array:
        """Random points, as [dimensions, *shape]."""
        choice_key, noise_key = random.split(key)
        indices = random.choice(choice_key, self.n, shape, p=self.weights)
        mean = jnp.zeros_like(self.covariance[0])
        noise = random.multivariate_normal(noise_key, mean, self.covariance, shape, mean.dtype)
        return self.dataset[:, indices] + jnp.moveaxis(noise, -1, 0)

    def tree_flatten(self) -> tuple[tuple[Array, ...], None]:
        return tuple(getattr(self, field.name) for field in fields(self)), None

    @classmethod
    def tree_unflatten(cls, aux_data: None, children: Sequence[Any]) -> Self:
        estimate = cls.__new__(cls)
        vars(estimate).update(zip([field.name for field in fields(cls)], children))
        return estimate
