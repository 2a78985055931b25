"""Functions with user-defined derivative rules, and the types that those rules use."""

from pullback.transforms.closures import closure_convert
from pullback.transforms.custom_derivatives import custom_gradient, custom_jvp, custom_vjp
from pullback.transforms.symbolic_zeros import (
    CustomVJPPrimal,
    SymbolicZero,
    custom_vjp_primal_tree_values,
    zero_from_primal,
)

__all__ = [
    "CustomVJPPrimal", "SymbolicZero", "closure_convert", "custom_gradient", "custom_jvp",
    "custom_vjp", "custom_vjp_primal_tree_values", "zero_from_primal",
]  # fmt: skip
