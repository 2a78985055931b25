"""Shapes with symbolic dimensions, for `export` and `eval_shape`."""

import math
import re
from collections.abc import Sequence
from typing import Any

from pullback.core import tree
from pullback.core.array import get_aval
from pullback.core.errors import make_error
from pullback.core.tree import PyTree
from pullback.core.types import ShapeDtypeStruct, UnknownSize

_CONSTRAINT = re.compile(r"\s*([^\W\d]\w*)\s*(>=|<=)\s*(\d+)\s*")


class SymbolicScope:
    """Bounds on dimensions by name, such as "b >= 2" or "b <= 1024". A size is at least 1."""

    def __init__(self, constraints_str: Sequence[str] = ()) -> None:
        self._bounds: list[tuple[str, str, int]] = []
        for text in [constraints_str] if isinstance(constraints_str, str) else constraints_str:
            if not (match := _CONSTRAINT.fullmatch(text)):
                message = f'A constraint has the form "b >= 2" or "b <= 64", but got {text!r}.'
                raise make_error(NotImplementedError, message)
            self._bounds.append((match[1], match[2], int(match[3])))

    def make_dimension(self, name: str) -> UnknownSize:
        lower, upper = (
            [size for *key, size in self._bounds if key == [name, relation]]
            for relation in (">=", "<=")
        )
        return UnknownSize(name, max([1, *lower]), min(upper, default=None))


def symbolic_shape(
    shape_spec: str | None, *, constraints: Sequence[str] = (), scope: SymbolicScope | None = None,
    like: Sequence[int | None] | None = None,
) -> tuple[Any, ...]:  # fmt: skip
    """Parse a shape of names and integers. `_` and a final `...` take their sizes from `like`.

    >>> symbolic_shape("batch, ...", like=(32, 28, 28))
    (batch, 28, 28)
    """
    if scope and constraints:
        raise make_error(ValueError, "symbolic_shape takes `constraints` or `scope`, not both.")
    scope = scope or SymbolicScope(constraints)
    parts = ("..." if shape_spec is None else shape_spec).strip("() ").replace(",", " ").split()
    if parts[-1:] == ["..."] and like is not None:
        parts[-1:] = ["_"] * (len(like) - len(parts) + 1)
    if like is not None and len(like) != len(parts):
        message = f"The shape {shape_spec!r} has {len(parts)} axes, but `like` is {like}."
        raise make_error(ValueError, message)
    sizes: list[Any] = []
    for axis, part in enumerate(parts):
        if part in ("_", "..."):
            if like is None or like[axis] is None or part == "...":
                message = f"The `{part}` in {shape_spec!r} has no size in `like`, which is {like}."
                raise make_error(ValueError, message)
            sizes.append(like[axis])
        elif part.isdecimal() or part.isidentifier():
            sizes.append(int(part) if part.isdecimal() else scope.make_dimension(part))
        else:
            message = f"symbolic_shape takes only names and integers, but got {shape_spec!r}."
            raise make_error(NotImplementedError, message)
    return tuple(sizes)


def symbolic_args_specs(
    args: PyTree, shapes_specs: PyTree, constraints: Sequence[str] = (),
    scope: SymbolicScope | None = None,
) -> PyTree:  # fmt: skip
    """Return a `ShapeDtypeStruct` for each array of `args`. `shapes_specs` is a tree prefix of
    strings for `symbolic_shape`, in which None keeps a shape.
    """

    def make_specs(shape_spec: str | None, subtree: PyTree) -> PyTree:
        def make_spec(x: Any) -> ShapeDtypeStruct:
            x = x if hasattr(x, "shape") else get_aval(x)
            shape = symbolic_shape(shape_spec, constraints=constraints, scope=scope, like=x.shape)
            return ShapeDtypeStruct(shape, x.dtype)

        return tree.tree_map(make_spec, subtree)

    return tree.tree_map(make_specs, shapes_specs, args, is_leaf=lambda x: x is None)


def is_symbolic_dim(size: Any) -> bool:
    return isinstance(size, UnknownSize)


def symbolic_dim_bounds(dimension: Any) -> tuple[float, float]:
    """Return the inclusive bounds of an integer or a symbolic dimension."""
    if not is_symbolic_dim(dimension):
        return int(dimension), int(dimension)
    return dimension.minimum, math.inf if dimension.maximum is None else dimension.maximum
