"""Derivatives with respect to the stored values of sparse arrays."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from pullback import tree_util
from pullback.core.array import Array
from pullback.experimental.sparse.base import JAXSparse, is_sparse, replace_data
from pullback.primitives.shapes import broadcast_to
from pullback.transforms import derivatives, jacobians

type Function = Callable[..., Any]
type Argnums = int | Sequence[int]


@tree_util.register_dataclass
@dataclass(frozen=True)
class _StoredValues:
    """The differentiable part of a sparse argument."""

    data: Array
    pattern_index: int = field(metadata={"static": True})


def _restore_pattern(pattern: JAXSparse, data: Array) -> JAXSparse:
    """Return `pattern` with `data`, whose extra leading axes, as in a Jacobian, are batch axes."""
    leading_shape = data.shape[: data.ndim - pattern.data.ndim]
    mat = tree_util.tree_map(lambda x: broadcast_to(x, leading_shape + x.shape), pattern)
    return replace_data(mat, data)  # type: ignore[no-any-return]


def _make_sparse_transform(transform: Function) -> Function:
    def sparse_transform(
        fun: Function, argnums: Argnums = 0, has_aux: bool = False, **options: Any
    ) -> Function:
        @functools.wraps(fun)
        def differentiate(*args: Any, **kwargs: Any) -> Any:
            patterns: list[JAXSparse] = []

            def extract_values(x: Any) -> Any:
                if not is_sparse(x):
                    return x
                patterns.append(x)
                return _StoredValues(x.data, len(patterns) - 1)

            def restore_patterns(tree: Any) -> Any:
                def has_values(x: Any) -> bool:
                    return isinstance(x, _StoredValues)

                def restore_leaf(x: Any) -> Any:
                    return (
                        _restore_pattern(patterns[x.pattern_index], x.data) if has_values(x) else x
                    )

                return tree_util.tree_map(restore_leaf, tree, is_leaf=has_values)

            @functools.wraps(fun)
            def call_with_values(*values: Any) -> Any:
                return fun(*restore_patterns(values), **kwargs)

            values = tree_util.tree_map(extract_values, args, is_leaf=is_sparse)
            derivative = transform(call_with_values, argnums, has_aux=has_aux, **options)
            return restore_patterns(derivative(*values))

        return differentiate

    name = sparse_transform.__name__ = sparse_transform.__qualname__ = transform.__name__
    sparse_transform.__doc__ = (
        f"Like `pullback.{name}`, but a sparse argument's derivative has its sparsity pattern."
    )
    return sparse_transform


grad = _make_sparse_transform(derivatives.grad)
value_and_grad = _make_sparse_transform(derivatives.value_and_grad)
jacfwd = _make_sparse_transform(jacobians.jacfwd)
jacobian = jacrev = _make_sparse_transform(jacobians.jacrev)
