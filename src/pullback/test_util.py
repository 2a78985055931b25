"""Checking derivatives against finite differences."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pullback.core import dtypes, tree
from pullback.core.array import as_array
from pullback.core.errors import make_error
from pullback.core.tree import PyTree
from pullback.transforms.arguments import Function
from pullback.transforms.derivatives import jvp, vjp

__all__ = ["check_grads", "check_jvp", "check_vjp"]

type Tolerance = float | Mapping[Any, float] | None
"""One tolerance, or one per dtype. A missing dtype gets the default."""
_DEFAULT_EPS = 1e-4
_TOLERANCES = {2: 1e-1, 4: 2e-3, 8: 1e-5}
"""The default tolerance of a central difference, by the item size of the real dtype."""


def _to_numpy_leaves(values: PyTree) -> list[Any]:
    return [np.asarray(as_array(x)) for x in tree.leaves(values)]


def _make_random_tangent(values: PyTree, rng: np.random.Generator) -> PyTree:
    """Return a random tangent pytree for `values`."""

    def sample_leaf(x: Any) -> Any:
        aval = as_array(x).aval
        if not dtypes.is_inexact(aval.dtype):
            return np.zeros(aval.shape, dtypes.float0)
        real, imag = rng.standard_normal((2, *aval.shape))
        return np.asarray(real + 1j * imag if aval.dtype.kind == "c" else real, aval.dtype)

    return tree.tree_map(sample_leaf, values)


def _compute_central_difference(
    f: Function, args: PyTree, direction: PyTree, eps: float
) -> tuple[list[Any], list[Any]]:
    """Return each output leaf's derivative along `direction`, and a bound on its rounding error."""

    def evaluate_at(step: float) -> list[Any]:
        perturb = lambda x, dx: (
            x if dx.dtype == dtypes.float0 else as_array(x) + step * as_array(dx)
        )
        return _to_numpy_leaves(f(*tree.tree_map(perturb, args, direction)))

    derivatives, rounding_errors = [], []
    for a, b in zip(evaluate_at(eps), evaluate_at(-eps)):
        is_inexact = dtypes.is_inexact(a.dtype)
        derivatives.append((a - b) / a.dtype.type(2 * eps) if is_inexact else None)
        rounding_errors.append(
            float(dtypes.finfo(a.dtype).eps) * abs(a).astype(float) / eps if is_inexact else 0
        )
    return derivatives, rounding_errors


def _get_tolerance(tolerance: Tolerance, dtype: dtypes.DType) -> float | None:
    if not isinstance(tolerance, Mapping):
        return tolerance
    return next((value for key, value in tolerance.items() if np.dtype(key) == dtype), None)


def _assert_close(
    actual: Sequence[Any], expected: Sequence[Any], atol: Tolerance, rtol: Tolerance,
    description: str, rounding_errors: Sequence[Any] | None = None,
) -> None:  # fmt: skip
    for a, b, error_bound in zip(
        actual, expected, rounding_errors or [0] * len(actual), strict=True
    ):
        if b is not None and dtypes.is_inexact(b.dtype):
            default, size = _TOLERANCES[dtypes.to_real(b.dtype).itemsize], max(b.size, 1)
            absolute, relative = (_get_tolerance(t, b.dtype) for t in (atol, rtol))
            np.testing.assert_allclose(
                a.astype(np.complex128) if dtypes.is_half(a.dtype) else a,
                b.astype(np.complex128) if dtypes.is_half(b.dtype) else b,
                atol=size * default + np.max(error_bound, initial=0)
                if absolute is None
                else size * absolute,
                rtol=size * (default if relative is None else relative),
                err_msg=description,
            )


def check_jvp(
    f: Function, f_jvp: Function, args: Sequence[PyTree], atol: Tolerance = None,
    rtol: Tolerance = None, eps: float = _DEFAULT_EPS, err_msg: str = "",
) -> None:  # fmt: skip
    """Assert that `f_jvp(args, tangents)` is the result of `f` and its derivative."""
    direction = _make_random_tangent(args, np.random.default_rng(0))
    value, tangent = f_jvp(args, direction)
    _assert_close(
        _to_numpy_leaves(value), _to_numpy_leaves(f(*args)), atol, rtol, f"{err_msg} primal"
    )
    derivatives, rounding_errors = _compute_central_difference(f, args, direction, eps)
    _assert_close(
        _to_numpy_leaves(tangent), derivatives, atol, rtol, f"{err_msg} tangent", rounding_errors
    )


def check_vjp(
    f: Function, f_vjp: Function, args: Sequence[PyTree], atol: Tolerance = None,
    rtol: Tolerance = None, eps: float = _DEFAULT_EPS, err_msg: str = "",
) -> None:  # fmt: skip
    """Assert that `f_vjp(*args)` is the result of `f` and a function that pulls back through it."""

    def compute_inner_product(cts: PyTree, tangents: Sequence[Any]) -> Any:
        pairs = [
            (a, b) for a, b in zip(_to_numpy_leaves(cts), tangents) if a.dtype != dtypes.float0
        ]
        return np.asarray(sum(np.real(a * b).sum() for a, b in pairs))

    rng = np.random.default_rng(0)
    value, pull_back = f_vjp(*args)
    _assert_close(
        _to_numpy_leaves(value), _to_numpy_leaves(f(*args)), atol, rtol, f"{err_msg} primal"
    )
    direction, ct = _make_random_tangent(args, rng), _make_random_tangent(value, rng)
    derivatives, rounding_errors = _compute_central_difference(f, args, direction, eps)
    pairs = zip(_to_numpy_leaves(ct), rounding_errors)
    error_bound = sum(
        np.sum(abs(c) * rounding_error) for c, rounding_error in pairs if c.dtype != dtypes.float0
    )
    actual = compute_inner_product(pull_back(ct), _to_numpy_leaves(direction))
    description = f"{err_msg} cotangent projection"
    _assert_close(
        [actual], [compute_inner_product(ct, derivatives)], atol, rtol, description, [error_bound]
    )


def check_grads(
    f: Function, args: Sequence[PyTree], order: int, modes: Sequence[str] = ("fwd", "rev"),
    atol: Tolerance = None, rtol: Tolerance = None, eps: float | None = None,
) -> None:  # fmt: skip
    """Assert that each composition of `modes` up to `order` matches finite differences."""
    if unknown := set([modes] if isinstance(modes, str) else modes) - {"fwd", "rev"}:
        raise make_error(
            ValueError, f"check_grads has the unknown modes {unknown}.", fix="Use fwd or rev."
        )

    def check_order(f: Function, args: tuple[PyTree, ...], order: int, suffix: str) -> None:
        rng = np.random.default_rng(order)
        if order and "fwd" in modes:
            check_jvp(
                f, functools.partial(jvp, f), args, atol, rtol, eps or _DEFAULT_EPS, f"JVP{suffix}"
            )
            forward = functools.partial(jvp, f)
            check_order(
                forward, (args, _make_random_tangent(args, rng)), order - 1, f" of JVP{suffix}"
            )
        if order and "rev" in modes:
            check_vjp(
                f, functools.partial(vjp, f), args, atol, rtol, eps or _DEFAULT_EPS, f"VJP{suffix}"
            )
            backward = lambda args, ct: vjp(f, *args)[1](ct)
            check_order(
                backward, (args, _make_random_tangent(f(*args), rng)), order - 1, f" of VJP{suffix}"
            )

    check_order(f, tuple(args), order, "")
