"""The `sparsify` rule for elementwise primitives."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import pullback.numpy as jnp
from pullback.core import dtypes
from pullback.core.array import Array, Concrete
from pullback.core.errors import make_error
from pullback.core.primitive import Primitive
from pullback.core.tracing import EAGER, use_trace
from pullback.core.types import Shape
from pullback.experimental.sparse.base import replace_data
from pullback.experimental.sparse.bcoo import BCOO
from pullback.experimental.sparse.conversion import todense
from pullback.experimental.sparse.duplicates import ensure_unique, limit_nse, merge_duplicates
from pullback.experimental.sparse.entries import Entries, join_entries
from pullback.experimental.sparse.layout import unify_layouts
from pullback.experimental.sparse.products import bcoo_multiply_sparse, extract_broadcast
from pullback.experimental.sparse.shapes import broadcast_bcoo
from pullback.primitives import arithmetic
from pullback.primitives.elementwise import Convert, Select, accumulate, stop_gradient
from pullback.primitives.shapes import zeros

_LINEAR_NAMES = {"neg", "real", "imag", "conj", stop_gradient.name}
_PRODUCTS = arithmetic.mul, arithmetic.mul_by_real
_QUOTIENTS = arithmetic.div, arithmetic.div_by_real


def _is_additive(primitive: Primitive, args: Sequence[Any]) -> bool:
    """Whether `primitive` is additive in its one sparse operand, so duplicates can remain."""
    sparse_args = [x for x in args if isinstance(x, BCOO)]
    if len(sparse_args) > 1:
        return False
    if isinstance(primitive, Convert):
        source, target = sparse_args[0].dtype, primitive.dtype
        return source == target or (dtypes.is_inexact(source) and dtypes.is_inexact(target))
    if primitive in _QUOTIENTS:
        return isinstance(args[0], BCOO) and dtypes.is_inexact(args[0].dtype)
    return primitive in _PRODUCTS or primitive.name in _LINEAR_NAMES


def _preserves_zeros(primitive: Primitive, args: Sequence[Any]) -> bool:
    """Whether the result is 0 wherever all of the sparse `args` are."""
    if primitive in (*_PRODUCTS, arithmetic.bit_and):
        return True
    if primitive in _QUOTIENTS:
        return not isinstance(args[1], BCOO)
    if isinstance(primitive, Select):
        return all(isinstance(x, BCOO) for x in (args[2], args[not isinstance(args[0], BCOO)]))
    if not all(isinstance(x, BCOO) or (isinstance(x, Concrete) and not x.ndim) for x in args):
        return False
    with use_trace(EAGER):
        scalars = [zeros(x.data.aval.with_shape(())) if isinstance(x, BCOO) else x for x in args]
        return not np.asarray(primitive(*scalars))


def _align_patterns(operands: Sequence[BCOO]) -> list[BCOO]:
    """Return `operands`, which have one shape and layout, with the same unique indices."""
    if all(x is operands[0] for x in operands):
        return [ensure_unique(operands[0])] * len(operands)
    parts = list(map(Entries.from_bcoo, operands))
    results = []
    for index, mat in enumerate(operands):
        padded = [
            x if i == index else replace(x, data=zeros(mat.data.aval.with_shape(x.data.shape)))
            for i, x in enumerate(parts)
        ]
        entries = join_entries(padded)
        results.append(limit_nse(merge_duplicates(entries, entries.shape[-1]).to_bcoo(True, True)))
    return results


def _add_sparse(operands: Sequence[BCOO]) -> BCOO:
    return join_entries(list(map(Entries.from_bcoo, unify_layouts(operands)))).to_bcoo()


def apply_elementwise(primitive: Primitive, args: Sequence[Any], shape: Shape) -> BCOO | Array:
    """Apply `primitive`, whose result has the shape `shape`, to `args`, of which some are BCOO."""
    is_all_sparse = all(isinstance(x, BCOO) for x in args)
    if primitive in (arithmetic.add, arithmetic.sub, accumulate):
        if not is_all_sparse:
            return primitive(*map(todense, args))
        x, y = (broadcast_bcoo(mat, shape) for mat in args)
        return _add_sparse([x, replace_data(y, -y.data) if primitive is arithmetic.sub else y])
    if primitive is arithmetic.mul and is_all_sparse and args[0] is not args[1]:
        return bcoo_multiply_sparse(*args)
    if not _preserves_zeros(primitive, args):
        if isinstance(primitive, Select):  # A dense branch makes the result dense.
            return primitive(*map(todense, args))
        raise make_error(
            NotImplementedError,
            f"sparsify cannot apply {primitive.name}: its result is not 0 where its sparse "
            "operands are 0.",
            fix="Convert the operand with .todense().",
        )
    operands = unify_layouts([broadcast_bcoo(x, shape) for x in args if isinstance(x, BCOO)])
    if not _is_additive(primitive, args):
        operands = _align_patterns(operands)
    entries, remaining = Entries.from_bcoo(operands[0]), iter(operands)
    values = [
        next(remaining).data if isinstance(x, BCOO) else extract_broadcast(entries, jnp.asarray(x))
        for x in args
    ]
    return replace_data(operands[0], replace(entries, data=primitive(*values)).mask_data())
