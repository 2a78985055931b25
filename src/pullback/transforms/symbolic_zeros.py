"""Placeholders that user rules receive instead of arrays: symbolic zeros and linear operands."""

from dataclasses import dataclass
from typing import Any

from pullback.core import tree
from pullback.core.array import Shaped, get_aval
from pullback.core.frozen import frozen
from pullback.core.tree import PyTree
from pullback.core.types import ArrayType
from pullback.primitives.shapes import zeros


@frozen
class _AbstractOperand(Shaped):
    aval: ArrayType

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.aval})"


class SymbolicZero(_AbstractOperand):
    """A tangent or cotangent known to be zero, in a custom rule with `symbolic_zeros=True`."""


class Zero(_AbstractOperand):
    """A tangent or cotangent known to be zero, in a rule of a user's primitive."""

    @staticmethod
    def from_primal_value(value: Any) -> "Zero":
        return Zero(get_aval(value).to_tangent_aval())


class UndefinedPrimal(_AbstractOperand):
    """An operand that a user's primitive is linear in, in its transpose rule."""


for _cls in Zero, UndefinedPrimal:  # Having no leaves, they pass through transforms unchanged.
    tree.register(_cls, tree.NodeType(lambda x: ((), x), lambda x, _: x))


@dataclass
class CustomVJPPrimal:
    """A leaf of an argument of a forward rule with `symbolic_zeros=True`."""

    value: Any
    perturbed: bool
    """Whether it is being differentiated."""


def is_zero(x: Any) -> bool:
    """Whether `x`, returned by a user rule, denotes a symbolic zero."""
    return x is None or x is Zero or isinstance(x, (SymbolicZero, Zero))


def zero_from_primal(val: PyTree, symbolic_zeros: bool = False) -> PyTree:
    """Return a zero tangent for each leaf of `val`."""
    make_zero = SymbolicZero if symbolic_zeros else zeros
    return tree.tree_map(lambda x: make_zero(get_aval(x).to_tangent_aval()), val)


def custom_vjp_primal_tree_values(tree_of_primals: PyTree) -> PyTree:
    """Return `tree_of_primals` without its `CustomVJPPrimal` wrappers."""
    return tree.tree_map(lambda primal: primal.value, tree_of_primals)
