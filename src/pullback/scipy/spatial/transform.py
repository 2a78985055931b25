"""Rotations in three dimensions, held as unit quaternions (x, y, z, w)."""

import functools
import math
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pullback.numpy as jnp
from pullback import random
from pullback.core import tree
from pullback.core.array import Array, ArrayLike
from pullback.core.dtypes import DTypeLike
from pullback.core.errors import describe_operand, make_error
from pullback.core.types import Shape
from pullback.numpy.elementwise import as_inexact_array
from pullback.numpy.validation import allow_implicit_promotion

__all__ = ["Rotation", "Slerp"]


def _require_trailing_shape(trailing_shape: Shape, value: Any, description: str) -> Array:
    x = as_inexact_array("Rotation", jnp.asarray(value))
    if x.shape[-len(trailing_shape) :] != trailing_shape:
        raise make_error(
            ValueError,
            f"The shape of {description} must end with {trailing_shape}.",
            describe_operand(x, description),
        )
    return x


def _compute_squared_norm(v: Array) -> Array:
    return jnp.sum(v * v, -1, keepdims=True)


def _make_rotation(vector: Array, scalar: Array) -> "Rotation":
    return Rotation(jnp.concatenate([vector, scalar], -1))


def _parse_euler_axes(seq: str, pattern: str) -> list[int]:
    if not re.fullmatch(f"[xyz]{pattern}|[XYZ]{pattern}", seq) or re.search(r"(.)\1", seq):
        fix = "Use xyz for fixed axes or XYZ for moving ones, with no axis twice in a row."
        raise make_error(ValueError, f"{seq!r} is not a sequence of Euler axes.", fix=fix)
    return ["xyz".index(letter) for letter in seq.lower()]


@dataclass(frozen=True, eq=False)
class Rotation:
    """One rotation, or an array of them. It is a pytree, and `a * b` is `b` and then `a`."""

    quat: Array

    @classmethod
    def from_quat(cls, quat: ArrayLike) -> "Rotation":
        """From quaternions of any length, with the scalar part last."""
        q = _require_trailing_shape((4,), quat, "the quaternions")
        return cls(q / jnp.sqrt(_compute_squared_norm(q)))

    @classmethod
    def from_rotvec(cls, rotvec: ArrayLike, degrees: bool = False) -> "Rotation":
        """From vectors along the axis whose length is the angle."""
        v = _require_trailing_shape((3,), rotvec, "the rotation vectors") * (
            math.pi / 180 if degrees else 1
        )
        s = _compute_squared_norm(v)
        # The root has no derivative at zero; the series do.
        is_small, angle = s < 1e-4, jnp.sqrt(s)
        sine = jnp.where(is_small, 1 / 2 - s / 48 + s * s / 3840, jnp.sin(angle / 2) / angle)
        return _make_rotation(
            sine * v, jnp.where(is_small, 1 - s / 8 + s * s / 384, jnp.cos(angle / 2))
        )

    @classmethod
    def from_mrp(cls, mrp: ArrayLike) -> "Rotation":
        """From modified Rodrigues parameters: the axis times the tangent of a quarter angle."""
        p = _require_trailing_shape((3,), mrp, "the parameters")
        s = _compute_squared_norm(p)
        return _make_rotation(2 * p / (1 + s), (1 - s) / (1 + s))

    @classmethod
    @allow_implicit_promotion
    def from_matrix(cls, matrix: ArrayLike) -> "Rotation":
        """From orthogonal matrices, by Shepperd's method."""
        m = _require_trailing_shape((3, 3), matrix, "the matrices")
        trace, skew = jnp.trace(m, axis1=-2, axis2=-1)[..., None, None], m - m.mT
        axial = jnp.stack([skew[..., 2, 1], skew[..., 0, 2], skew[..., 1, 0]], -1)[..., None]
        symmetric = m + m.mT + (1 - trace) * jnp.eye(3, dtype=m.dtype)
        outer = jnp.block([[symmetric, axial], [axial.mT, 1 + trace]])
        # That is 4 q qᵀ. Each row is a multiple of q, and the largest is the most accurate.
        pivot_index = jnp.argmax(jnp.diagonal(outer, axis1=-2, axis2=-1), -1)
        return cls.from_quat(
            jnp.take_along_axis(outer, pivot_index[..., None, None], -2)[..., 0, :]
        )

    @classmethod
    @allow_implicit_promotion
    def from_euler(cls, seq: str, angles: ArrayLike, degrees: bool = False) -> "Rotation":
        """From rotations about up to three axes, which are extrinsic ("xyz") or intrinsic
        ("XYZ").
        """
        axes = _parse_euler_axes(seq, "{1,3}")
        angle_array = _require_trailing_shape(
            (len(axes),), jnp.atleast_1d(jnp.asarray(angles)), "the angles"
        )
        basis = jnp.eye(3, dtype=angle_array.dtype)
        rotations = [
            cls.from_rotvec(angle_array[..., [i]] * basis[a], degrees) for i, a in enumerate(axes)
        ]
        product: Rotation = functools.reduce(
            operator.mul, rotations if seq.isupper() else rotations[::-1]
        )
        return product

    @classmethod
    def identity(cls, num: int | None = None, dtype: DTypeLike = float) -> "Rotation":
        """The rotation by zero, or `num` of them."""
        return cls(jnp.broadcast_to(jnp.array([0, 0, 0, 1], dtype), _get_quaternion_shape(num)))

    @classmethod
    def random(cls, random_key: Array, num: int | None = None) -> "Rotation":
        """A uniformly distributed rotation, or `num` of them."""
        return cls.from_quat(random.normal(random_key, _get_quaternion_shape(num)))

    @classmethod
    def concatenate(cls, rotations: Sequence["Rotation"]) -> "Rotation":
        """All of `rotations` as one array of them."""
        return cls(jnp.concatenate([jnp.atleast_2d(r.quat) for r in rotations]))

    @property
    def single(self) -> bool:
        """Whether it is one rotation, and not an array of them."""
        return self.quat.ndim == 1

    def _get_batched_quat(self) -> Array:
        if self.single:
            raise make_error(TypeError, "A single rotation has no length, and cannot be indexed.")
        return self.quat

    def __len__(self) -> int:
        return len(self._get_batched_quat())

    def __iter__(self) -> Any:
        return map(Rotation, self._get_batched_quat())

    def __getitem__(self, indexer: Any) -> "Rotation":
        return Rotation(self._get_batched_quat()[indexer])

    def _split_quat(self, canonical: bool = False) -> tuple[Array, Array]:
        """Return the vector and scalar parts. Of q and -q, the `canonical` one has an angle of at
        most π.
        """
        q = jnp.where(self.quat[..., 3:] < 0, -self.quat, self.quat) if canonical else self.quat
        return q[..., :3], q[..., 3:]

    @allow_implicit_promotion
    def __mul__(self, other: "Rotation") -> "Rotation":
        (u, a), (v, b) = self._split_quat(), other._split_quat()
        product = _make_rotation(
            a * v + b * u + jnp.cross(u, v), a * b - (u * v).sum(-1, keepdims=True)
        )
        return Rotation.from_quat(product.quat)

    def inv(self) -> "Rotation":
        """The rotation that undoes this one."""
        v, w = self._split_quat()
        return _make_rotation(-v, w)

    def apply(self, vectors: ArrayLike, inverse: bool = False) -> Array:
        """The `vectors`, rotated."""
        matrix = (self.inv() if inverse else self).as_matrix()
        return jnp.matvec(matrix, _require_trailing_shape((3,), vectors, "the vectors"))

    def magnitude(self) -> Array:
        """The angle, from 0 to π."""
        v, w = self._split_quat()
        return 2 * jnp.arctan2(jnp.linalg.norm(v, axis=-1), abs(w[..., 0]))

    def mean(self, weights: ArrayLike | None = None) -> "Rotation":
        """The rotation whose matrix is nearest to all of these, in weighted least squares."""
        q = jnp.atleast_2d(self.quat)
        w = jnp.ones(len(q), q.dtype) if weights is None else jnp.asarray(weights, q.dtype)
        if w.shape != q.shape[:-1]:
            message = f"mean needs one weight for each of {len(q)} rotations."
            raise make_error(ValueError, message, describe_operand(w, "the weights"))
        return Rotation(jnp.linalg.eigh(q.T @ (w[:, None] * q))[1][:, -1])

    def as_quat(self, canonical: bool = False, scalar_first: bool = False) -> Array:
        """The quaternions. In a `canonical` one, the first nonzero of w, x, y, z is positive."""
        q = self.quat
        if canonical:
            x, y, z, w = jnp.unstack(q, axis=-1)
            leading = jnp.select([w != 0, x != 0, y != 0], [w, x, y], z)
            q = jnp.where(leading[..., None] < 0, -q, q)
        return jnp.roll(q, 1, -1) if scalar_first else q

    @allow_implicit_promotion
    def as_matrix(self) -> Array:
        """The matrices, which multiply column vectors."""
        v, w = self._split_quat()
        eye = jnp.eye(3, dtype=v.dtype)
        outer, skew = v[..., :, None] * v[..., None, :], jnp.cross(eye, v[..., None, :])
        return (w * w - _compute_squared_norm(v))[..., None] * eye + 2 * (
            outer + w[..., None] * skew
        )

    def as_mrp(self) -> Array:
        """The modified Rodrigues parameters, of length at most 1."""
        v, w = self._split_quat(canonical=True)
        return v / (1 + w)

    def as_rotvec(self, degrees: bool = False) -> Array:
        """Vectors along the axis whose length is the angle."""
        v, w = self._split_quat(canonical=True)
        s = _compute_squared_norm(v)
        t, sine = s / (w * w), jnp.sqrt(s)
        ratio = jnp.where(s < 1e-6, (1 - t / 3 + t * t / 5) / w, jnp.arctan2(sine, w) / sine)
        vector: Array = ratio * v * (360 / math.pi if degrees else 2)
        return vector

    def as_euler(self, seq: str, degrees: bool = False) -> Array:
        """The angles about three axes, by Bernardes and Viollet's method.

        In gimbal lock only a sum or a difference is determined, and the third angle is zero.
        """
        is_extrinsic = seq.islower()
        i, j, k = _parse_euler_axes(seq, "{3}")[:: 1 if is_extrinsic else -1]
        is_proper_euler, k = i == k, 3 - i - j
        sign, q = (i - j) * (j - k) * (k - i) // 2, jnp.unstack(self.quat, axis=-1)
        a, b, c, d = q[3], q[i], q[j], q[k] * sign
        if not is_proper_euler:
            a, b, c, d = a - c, b + d, c + a, d - b
        middle = 2 * jnp.arctan2(jnp.hypot(c, d), jnp.hypot(a, b))
        half_sum, half_difference = jnp.arctan2(b, a), jnp.arctan2(d, c)
        gimbal_tolerance, gimbal_sign = 4 * float(jnp.finfo(a.dtype).eps), -1 if is_extrinsic else 1
        half_sum, half_difference = (
            jnp.where(middle > math.pi - gimbal_tolerance, gimbal_sign * half_difference, half_sum),
            jnp.where(middle < gimbal_tolerance, gimbal_sign * half_sum, half_difference),
        )
        first, last = half_sum - half_difference, half_sum + half_difference
        if not is_proper_euler:
            middle, last = middle - math.pi / 2, last * sign
        angles = jnp.stack([first, middle, last][:: 1 if is_extrinsic else -1], -1)
        angles = angles - 2 * math.pi * jnp.round(angles / (2 * math.pi))
        return jnp.rad2deg(angles) if degrees else angles


def _get_quaternion_shape(num: int | None) -> Shape:
    return (4,) if num is None else (num, 4)


tree.register(Rotation, tree.NodeType(lambda r: ([r.quat], None), lambda _, q: Rotation(*q)))


class Slerp(NamedTuple):
    """Spherical linear interpolation between consecutive rotations. Construct it with `init`."""

    times: Array
    timedelta: Array
    rotations: Rotation
    rotvecs: Array

    @classmethod
    def init(cls, times: ArrayLike, rotations: Rotation) -> "Slerp":
        """The interpolation of `rotations`, which are reached at the ascending `times`."""
        if not isinstance(rotations, Rotation):
            raise make_error(
                TypeError, "Slerp needs a Rotation.", describe_operand(rotations, "the rotations")
            )
        t = jnp.asarray(times, rotations.quat.dtype)
        if t.ndim != 1 or t.shape != rotations.quat.shape[:-1] or t.size < 2:
            message = "Slerp needs two or more rotations, and a time for each."
            raise make_error(
                ValueError,
                message,
                describe_operand(t, "the times"),
                describe_operand(rotations.quat, "quat"),
            )
        steps = rotations[:-1].inv() * rotations[1:]
        return cls(t, jnp.diff(t), rotations[:-1], steps.as_rotvec())

    def __call__(self, times: ArrayLike) -> Rotation:
        """The rotations at `times`. Outside the range, the first or last interval is
        extrapolated.
        """
        t = jnp.asarray(times, self.times.dtype)
        i = jnp.clip(jnp.searchsorted(self.times, t) - 1, 0, len(self.timedelta) - 1)
        fraction = (t - self.times[i]) / self.timedelta[i]
        return self.rotations[i] * Rotation.from_rotvec(self.rotvecs[i] * fraction[..., None])
