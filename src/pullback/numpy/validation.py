"""Shared argument checks."""

from collections.abc import Collection

from pullback.core.array import Array
from pullback.core.errors import describe_operand, make_error
from pullback.core.settings import override

allow_implicit_promotion = override(numpy_rank_promotion="allow", numpy_dtype_promotion="standard")
"""Decorates a function whose arguments may differ in rank or dtype, even in the strict modes."""


def require_choice(
    function_name: str, parameter: str, value: object, choices: Collection[object]
) -> None:
    """Raise `ValueError` unless `value`, the argument for `parameter`, is one of `choices`."""
    if value not in tuple(choices):
        choices_text = ", ".join(map(repr, choices))
        message = (
            f"{function_name} needs {parameter} to be one of {choices_text}, but got {value!r}."
        )
        raise make_error(ValueError, message)


def require_vectors(function_name: str, **arrays: Array) -> None:
    """Raise `ValueError` unless each of `arrays`, keyed by parameter name, is 1-dimensional."""
    for parameter, x in arrays.items():
        if x.ndim != 1:
            message = f"{function_name} needs a 1-dimensional array as `{parameter}`."
            raise make_error(
                ValueError, message, describe_operand(x, parameter), fix="Use .ravel(), or vmap."
            )
