"""Logic common to all distributions: `loc` and `scale`, the bounds of the support, and signatures.

A distribution's module writes each function for the standard form, inside the support, in terms of
floating arrays. Its `Distribution` turns that into the public function of the same name.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pullback.core.array import Array
from pullback.core.errors import make_error
from pullback.core.metadata import set_metadata
from pullback.primitives.arithmetic import floor
from pullback.primitives.elementwise import where
from pullback.primitives.promotion import promote_operands, require_real
from pullback.primitives.special.elementary import exp_with_zero_limit
from pullback.primitives.transcendental import log
from pullback.scipy.special.arguments import compute_in_float32

Function = Callable[..., Array]
SupportBound = float | Function | None
"""A bound of the support: a number, a function of the shape parameters, or None if unbounded."""

_DOCSTRINGS = {
    "pdf": "The density.",
    "logpdf": "The logarithm of the density.",
    "pmf": "The probability of each value.",
    "logpmf": "The logarithm of the probability of each value.",
    "cdf": "The probability of this value or less.",
    "logcdf": "The logarithm of `cdf`.",
    "sf": "The probability of more than this value.",
    "logsf": "The logarithm of `sf`.",
    "ppf": "The inverse of `cdf`.",
    "isf": "The inverse of `sf`.",
}
_VALUES_OUTSIDE_SUPPORT = {
    "logpdf": (-np.inf, -np.inf),
    "logpmf": (-np.inf, -np.inf),
    "cdf": (0, 1),
    "logcdf": (-np.inf, 0),
    "sf": (1, 0),
    "logsf": (0, -np.inf),
}
_DEFAULTS = {"loc": 0, "scale": 1}


@dataclass(frozen=True)
class Distribution:
    """A decorator for the functions of one distribution."""

    low: SupportBound = None
    high: SupportBound = None
    optional_parameters: tuple[str, ...] = ("loc", "scale")
    is_valid: Function | None = None
    """Whether the shape parameters are valid. If not, or if `scale` <= 0, every result is NaN."""

    def __call__(self, standard_form: Function) -> Function:
        name = standard_form.__name__
        function_name = f"{standard_form.__module__.rpartition('.')[2]}.{name}"
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        signature = inspect.Signature(
            [
                inspect.Parameter(parameter_name, kind)
                for parameter_name in inspect.signature(standard_form).parameters
            ]
            + [
                inspect.Parameter(parameter_name, kind, default=_DEFAULTS[parameter_name])
                for parameter_name in self.optional_parameters
            ]
        )

        def function(*args: Any, **kwargs: Any) -> Array:
            try:
                arguments = signature.bind(*args, **kwargs).arguments
            except TypeError as bind_error:
                raise make_error(TypeError, f"{function_name}{signature}: {bind_error}.") from None
            arrays = dict(
                zip(arguments, promote_operands(function_name, *arguments.values(), inexact=True))
            )
            if self.low is not None or name in ("ppf", "isf"):
                require_real(function_name, *arrays.values())
            loc, scale = arrays.pop("loc", None), arrays.pop("scale", None)
            evaluate = (
                self._evaluate_quantile if name in ("ppf", "isf") else self._evaluate_probability
            )
            x, *shape_parameters = arrays.values()
            scale = None if scale is None else where(scale > 0, scale, np.nan)
            y = evaluate(standard_form, loc, scale, x, *shape_parameters)
            return (
                y if self.is_valid is None else where(self.is_valid(*shape_parameters), y, np.nan)
            )

        return _set_public_metadata(function, name, standard_form.__module__, signature)

    def _evaluate_probability(
        self,
        standard_form: Function,
        loc: Array | None,
        scale: Array | None,
        x: Array,
        *shape_parameters: Array,
    ) -> Array:
        x = x if loc is None else x - loc
        x = x if scale is None else x / scale
        y = standard_form(x, *shape_parameters)
        if scale is not None and standard_form.__name__ == "logpdf":
            y = y - log(scale)
        below, above = _VALUES_OUTSIDE_SUPPORT[standard_form.__name__]
        if standard_form.__name__ == "logpmf":
            y = where((x > floor(x)) | (x == np.inf), -np.inf, y)
        # The limits at infinity are constants, so that their derivatives are 0 and not 0 * inf.
        has_limits = standard_form.__name__ not in ("logpdf", "logpmf")
        if self.low is not None:
            y = where(
                x < (self.low(*shape_parameters) if callable(self.low) else self.low), below, y
            )
        if self.high is not None:
            y = where(
                x > (self.high(*shape_parameters) if callable(self.high) else self.high), above, y
            )
        return where(x == np.inf, above, where(x == -np.inf, below, y)) if has_limits else y

    def _evaluate_quantile(
        self,
        standard_form: Function,
        loc: Array | None,
        scale: Array | None,
        q: Array,
        *shape_parameters: Array,
    ) -> Array:
        x = where((q >= 0) & (q <= 1), standard_form(q, *shape_parameters), np.nan)
        if scale is not None:
            x = x * scale
        return x if loc is None else x + loc


def _set_public_metadata(
    function: Any, name: str, module: str, signature: inspect.Signature
) -> Function:
    function.__signature__ = signature
    return compute_in_float32(set_metadata(function, name, _DOCSTRINGS[name], module))


def make_exp_function(f: Function) -> Function:
    """Return the public function `exp(f(...))`, such as `pdf` for `logpdf`."""
    function = lambda *args, **kwargs: exp_with_zero_limit(f(*args, **kwargs))
    return _set_public_metadata(
        function, f.__name__.removeprefix("log"), f.__module__, inspect.signature(f)
    )


def is_count(n: Array) -> Array:
    return (n >= 0) & (n == floor(n))


def is_probability(p: Array) -> Array:
    return (p >= 0) & (p <= 1)
