"""`Error`, the pytree that records the first failed check."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from pullback import numpy as jnp
from pullback.core import dtypes
from pullback.core.array import Array, make_scalar
from pullback.core.errors import make_error
from pullback.core.tracing import EAGER, Tracer, tracing
from pullback.experimental.checkify.assertions import Assertion
from pullback.experimental.checkify.sites import CheckSite, JaxRuntimeError
from pullback.primitives.arithmetic import minimum
from pullback.primitives.elementwise import select, stop_gradient
from pullback.tree_util import register_pytree_node_class

NO_FAILURE = 2**30
"""The code of an `Error` whose checks all passed. It exceeds the index of every check site."""


@register_pytree_node_class
@dataclass(frozen=True, eq=False)
class Error:
    """The outcome of a sequence of checks. Under `vmap`, it has one for each batch element."""

    sites: tuple[CheckSite, ...]
    code: Array
    """The index in `sites` of the first check that failed, or `NO_FAILURE`."""
    values: tuple[Array, ...]
    """The format arguments of all `sites`, flattened and concatenated."""

    def get(self) -> str | None:
        """Return the message of the first failed check, or None if all checks passed."""
        codes, site_values, messages = np.asarray(self.code), list(self.iterate_sites()), []
        for index in map(tuple, np.argwhere(codes != NO_FAILURE).tolist()):
            site, values = site_values[codes[index]]
            prefix = f"Batch element {', '.join(map(str, index))}: " if index else ""
            messages.append(prefix + site.format_message([np.asarray(x)[index] for x in values]))
        return "\n".join(messages) if messages else None

    def get_exception(self) -> JaxRuntimeError | None:
        """Return the exception that `throw` raises, or None if all checks passed."""
        message = self.get()
        return None if message is None else JaxRuntimeError(message)

    def throw(self) -> None:
        """Raise `JaxRuntimeError` if a check failed. See `check_error`."""
        check_error(self)

    def iterate_sites(self) -> Iterator[tuple[CheckSite, Sequence[Array]]]:
        """Yield each site with its format arguments."""
        start = 0
        for site in self.sites:
            end = start + site.argument_tree.num_leaves
            yield site, self.values[start:end]
            start = end

    def tree_flatten(self) -> tuple[tuple[Array, ...], tuple[CheckSite, ...]]:
        return (self.code, *self.values), self.sites

    @classmethod
    def tree_unflatten(cls, sites: tuple[CheckSite, ...], leaves: Sequence[Array]) -> Self:
        return cls(sites, leaves[0], tuple(leaves[1:]))

    def __repr__(self) -> str:
        is_traced = isinstance(self.code, Tracer)
        return f"Error({self.code if is_traced else self.get()!r})"


def make_code(code: int) -> Array:
    return make_scalar(code, dtypes.int32)


init_error = Error((), make_code(NO_FAILURE), ())
"""The outcome of no checks."""


def make_outcome(site: CheckSite, failed: Array, values: Sequence[Array]) -> Error:
    """Return the outcome of the single check `site`, given the scalar `failed`."""
    code = select(failed, make_code(0), init_error.code)
    return Error((site,), code, tuple(map(stop_gradient, values)))


def merge_errors(errors: Sequence[Error]) -> Error:
    """Return the outcome of the checks of all `errors`, in order."""
    code, sites = init_error.code, list[CheckSite]()
    for error in errors:
        if error.sites:
            code = minimum(code, error.code + make_code(len(sites))) if sites else error.code
            sites += error.sites
    return Error(tuple(sites), code, tuple(x for error in errors for x in error.values))


def check_error(error: Error) -> None:
    """Raise the failure in `error`, if any. An enclosing `checkify` returns it instead."""
    if not isinstance(error, Error):
        message = f"check_error requires `error` to be an Error, but got {type(error).__name__}."
        raise make_error(TypeError, message)
    if tracing.trace is EAGER and (exception := error.get_exception()):
        raise exception
    codes = jnp.ravel(error.code)
    if codes.size and tracing.trace is not EAGER:
        first = jnp.argmax(codes != NO_FAILURE)
        for code, (site, values) in enumerate(error.iterate_sites()):
            rows = [jnp.reshape(x, (codes.size, *x.shape[jnp.ndim(error.code) :])) for x in values]
            Assertion(site).bind(codes[first] == code, *[x[first] for x in rows])
