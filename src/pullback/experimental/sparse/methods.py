"""The operators and methods of sparse arrays."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pullback.numpy as jnp
from pullback.core import hooks
from pullback.core.array import is_array_like
from pullback.experimental.sparse import conversion, duplicates, layout
from pullback.experimental.sparse.base import JAXSparse, is_sparse
from pullback.experimental.sparse.bcoo import BCOO
from pullback.experimental.sparse.bcsr import BCSR, bcsr_fromdense
from pullback.experimental.sparse.matrices import contract_formats
from pullback.experimental.sparse.shapes import bcoo_transpose
from pullback.experimental.sparse.transform import sparsify


def _make_method(name: str) -> Callable[..., Any]:
    """Return the sparse counterpart of the method `name` of dense arrays."""

    def method(mat: JAXSparse, *args: Any, **kwargs: Any) -> Any:
        return sparsify(lambda x: getattr(x, name)(*args, **kwargs))(mat)

    method.__name__ = name
    return method


def _make_operators(name: str, function: Callable[[Any, Any], Any]) -> dict[str, Any]:
    def apply_operator(x: Any, y: Any) -> Any:
        is_supported = all(is_sparse(z) or is_array_like(z) for z in (x, y))
        return function(x, y) if is_supported else NotImplemented

    return {f"__{name}__": apply_operator, f"__r{name}__": lambda y, x: apply_operator(x, y)}


def _multiply_matrices(x: Any, y: Any) -> Any:
    ranks = [getattr(z, "ndim", 0) for z in (x, y)]
    if is_sparse(x) != is_sparse(y) and set(ranks) <= {1, 2}:  # This case needs no tracing.
        return contract_formats(x, y, (((ranks[0] - 1,), (0,)), ((), ())))
    return sparsify(jnp.matmul)(x, y)


def _transpose(mat: JAXSparse, axes: Sequence[int] | None = None) -> Any:
    """The array with its axes in another order, by default reversed."""
    order = range(mat.ndim)[::-1] if axes is None else [x + mat.ndim * (x < 0) for x in axes]
    result = bcoo_transpose(mat.to_bcoo(), permutation=order)
    return mat.from_bcoo(result) if mat._can_represent(result) else result


def _iterate_rows(mat: Any) -> Iterator[Any]:
    return (mat[index] for index in range(len(mat)))


def _sum_bcsr_duplicates(mat: BCSR, nse: int | None = None, remove_zeros: bool = True) -> BCSR:
    """The array with sorted, unique indices. See `BCOO.sum_duplicates`."""
    return BCSR.from_bcoo(duplicates.sum_duplicates(mat.to_bcoo(), nse, remove_zeros))


_FORWARDED_NAMES = ["astype", "reshape", "sum", "__getitem__", "__neg__", "__pos__", "__abs__"]
_MEMBERS: dict[str, Any] = {
    "T": property(lambda mat: mat.transpose()),
    "to_scipy_sparse": conversion.to_scipy_sparse,
    "todense": conversion.todense,
    "transpose": _transpose,
    "__iter__": _iterate_rows,
    **{name: _make_method(name) for name in _FORWARDED_NAMES},
    **_make_operators("matmul", _multiply_matrices),
}
for _name in ("add", "sub", "mul", "truediv", "pow"):
    _MEMBERS |= _make_operators(_name, sparsify(getattr(operator, _name)))
hooks.add_members(JAXSparse, _MEMBERS)
hooks.add_members(
    BCOO,
    {
        "fromdense": staticmethod(conversion.bcoo_fromdense),
        "from_scipy_sparse": staticmethod(conversion.bcoo_from_scipy_sparse),
        "sort_indices": duplicates.bcoo_sort_indices,
        "sum_duplicates": duplicates.sum_duplicates,
        "update_layout": layout.bcoo_update_layout,
    },
)
hooks.add_members(
    BCSR, {"fromdense": staticmethod(bcsr_fromdense), "sum_duplicates": _sum_bcsr_duplicates}
)
