"""Metadata and argument conventions that the functions of this package share."""

from collections.abc import Callable
from typing import Any

from pullback.core.errors import make_error
from pullback.core.metadata import set_metadata


def set_public_name[F: Callable[..., Any]](name: str, function: F, doc: str = "") -> F:
    """Set the public `name`, module and docstring of a factory-made `function`, and return it."""
    return set_metadata(function, name, doc or f"Elementwise, as `numpy.{name}`.", "pullback.numpy")


def reject_out(function_name: str, out: object) -> None:
    """Raise unless `out` is None. It is a parameter because `np.sum(x)` passes it to `x.sum`."""
    if out is not None:
        message = f"{function_name} cannot write to `out`: arrays are immutable."
        raise make_error(NotImplementedError, message, fix="Use the array that it returns.")


def reject_inplace(function_name: str, inplace: bool) -> None:
    if inplace:
        message = f"{function_name} cannot work in place: arrays are immutable."
        raise make_error(
            ValueError, message, fix="Pass inplace=False, and use the array it returns."
        )
