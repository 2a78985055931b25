"""`check` and its variants, and the effectful primitive that represents them in a graph."""

from collections.abc import Sequence
from dataclasses import field
from typing import Any

from pullback import numpy as jnp
from pullback.control.callback import Callback
from pullback.core import dtypes, tree
from pullback.core.array import Array, Values, as_array, is_array_like
from pullback.core.errors import make_error
from pullback.core.frozen import frozen
from pullback.core.primitive import Axis, Dim, Primitive, Tangent
from pullback.core.source_info import get_current_source
from pullback.core.types import ArrayType
from pullback.eager.rules import EagerRules
from pullback.experimental.checkify.sites import CheckSite, ErrorCategory, JaxRuntimeError
from pullback.interpreters.batching import move_batch_axes_to_front
from pullback.transforms.arguments import as_arrays


@frozen
class Assertion(Primitive, EagerRules):
    """Operands (failed, *format arguments), where `failed` is a scalar. It has no results.

    `checkify` turns it into an `Error`. Elsewhere it raises if `failed`, unless `is_debug`.
    """

    site: CheckSite = field(repr=False)
    is_debug: bool = False
    multiple_results = True

    @property
    def effectful(self) -> bool:
        return True

    def abstract_eval(self, *types: ArrayType) -> list[ArrayType]:
        return []

    def runs_on_numpy(self, types: Sequence[ArrayType], results: Sequence[ArrayType]) -> bool:
        return True

    def impl(self, failed: Values, *values: Values) -> Sequence[Values]:
        return _FailureHandler(self.site)(values, ()) if failed and not self.is_debug else []

    def decompose(self, *args: Array) -> Sequence[Array]:
        if self.is_debug:
            return []
        handler = _FailureHandler(self.site)
        return Callback("check", handler, (), None, pure=False, is_masked=True).bind(*args)

    def jvp(
        self, primals: Sequence[Array], tangents: Sequence[Tangent]
    ) -> tuple[Sequence[Array], list[Tangent]]:
        return self.bind(*primals), []

    def transpose(self, cts: Sequence[Tangent], *args: Array | ArrayType) -> list[Tangent]:
        return [None] * len(args)

    def batch(
        self, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]
    ) -> tuple[Sequence[Array], list[Dim]]:
        """Assert on the first batch element that fails."""
        if axis.size:
            args, mapped = move_batch_axes_to_front(axis, args, dims)
            index = jnp.argmax(args[0]) if mapped[0] else 0
            self.bind(*[x[index] if is_mapped else x for x, is_mapped in zip(args, mapped)])
        return [], []

    def bind_masked(self, active_mask: Array, args: Sequence[Array]) -> Sequence[Array]:
        return self.bind(args[0] & active_mask, *args[1:])


@frozen
class _FailureHandler:
    """The host function that raises the error of `site`."""

    site: CheckSite

    def __call__(self, values: Sequence[Values], types: Sequence[ArrayType]) -> Sequence[Values]:
        raise JaxRuntimeError(self.site.format_message([x[()] for x in values]))


def check(pred: Any, msg: str, *fmt_args: Any, debug: bool = False, **fmt_kwargs: Any) -> None:
    """Assert the boolean scalar `pred`. `msg` is formatted with the arrays that follow it.

    Under `checkify` a failure is returned as an `Error`. Elsewhere it raises `JaxRuntimeError`,
    or is ignored if `debug`.
    """
    predicate = as_array(pred) if is_array_like(pred) else None
    if predicate is None or predicate.shape or predicate.dtype != dtypes.bool_:
        actual = type(pred).__name__ if predicate is None else predicate.aval
        message = f"check requires `pred` to be a boolean scalar, but got {actual}."
        raise make_error(TypeError, message, fix="Reduce an array of conditions with jnp.all.")
    leaves, argument_tree = tree.flatten((fmt_args, fmt_kwargs))
    values = as_arrays(leaves, "check", lambda: [("fmt_args", fmt_args), *fmt_kwargs.items()])
    site = CheckSite(ErrorCategory.USER, msg, argument_tree, get_current_source())
    Assertion(site, debug).bind(~predicate, *values)


def debug_check(pred: Any, msg: str, *fmt_args: Any, **fmt_kwargs: Any) -> None:
    """Like `check`, but it has no effect outside `checkify`."""
    check(pred, msg, *fmt_args, debug=True, **fmt_kwargs)
