"""The derivative rules of users' primitives."""

from collections.abc import Sequence
from typing import Any

from pullback.interpreters.jvp import JVPTracer
from pullback.primitives.shapes import zeros as zeros_like_aval
from pullback.transforms.arguments import Function
from pullback.transforms.symbolic_zeros import UndefinedPrimal, Zero

__all__ = [
    "JVPTracer", "UndefinedPrimal", "Zero", "defjvp", "deflinear2", "instantiate_zeros",
    "is_undefined_primal", "primitive_jvps", "primitive_transposes", "zeros_like_aval",
]  # fmt: skip

primitive_jvps: dict[Any, Function] = {}
"""`rule(primals, tangents, **params) -> (result, its tangent)`. A tangent may be a `Zero`."""
primitive_transposes: dict[Any, Function] = {}
"""`rule(cotangent, *operands, **params) ->` a cotangent or None for each operand.

The operands that the primitive is linear in are `UndefinedPrimal`s.
"""


def is_undefined_primal(x: Any) -> bool:
    """Whether a transpose rule must give a cotangent for the operand `x`."""
    return type(x) is UndefinedPrimal


def instantiate_zeros(tangent: Any) -> Any:
    """Return an array of zeros if `tangent` is a `Zero`, and `tangent` otherwise."""
    return zeros_like_aval(tangent.aval) if type(tangent) is Zero else tangent


def defjvp(primitive: Any, *rules: Function | None) -> None:
    """Set one `rule(tangent, *operands, **params)` per operand. Their results are summed."""

    def jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        y = primitive.bind(*primals, **params)
        pairs = [(rule, dx) for rule, dx in zip(rules, tangents) if rule and type(dx) is not Zero]
        tangent_terms = [rule(dx, *primals, **params) for rule, dx in pairs]
        return y, sum(
            tangent_terms[1:], tangent_terms[0]
        ) if tangent_terms else Zero.from_primal_value(y)

    primitive_jvps[primitive] = jvp


def deflinear2(primitive: Any, transpose_rule: Function) -> None:
    """Declare `primitive` jointly linear in its operands, with `transpose_rule`."""

    def jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        y = primitive.bind(*primals, **params)
        return y, primitive.bind(*map(instantiate_zeros, tangents), **params)

    primitive_jvps[primitive], primitive_transposes[primitive] = jvp, transpose_rule
