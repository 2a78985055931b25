"""The shorthands with which libraries define the rules of their primitives."""

from collections.abc import Sequence
from typing import Any

from pullback.core.array import Array, as_array
from pullback.core.errors import make_error
from pullback.core.primitive import Dim
from pullback.core.tuples import insert_item
from pullback.extend import ad, batching, lowering
from pullback.primitives.shapes import broadcast_to, expand_dims, move_axis, reshape
from pullback.transforms.arguments import Function


def add_tangents(x: Any, y: Any) -> Any:
    """Return `x + y`, where either may be a `Zero`."""
    return y if type(x) is ad.Zero else x if type(y) is ad.Zero else as_array(x) + y


def defjvp2(primitive: Any, *rules: Function | None) -> None:
    """Like `defjvp`, but each is `rule(tangent, result, *operands, **params)`."""

    def compute_jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
        y = primitive.bind(*primals, **params)
        dy = ad.Zero.from_primal_value(y)
        for rule, dx in zip(rules, tangents):
            if rule and type(dx) is not ad.Zero:
                dy = add_tangents(dy, rule(dx, y, *primals, **params))
        return y, dy

    ad.primitive_jvps[primitive] = compute_jvp


def deflinear(primitive: Any, transpose_rule: Function) -> None:
    """Like `deflinear2`, but `transpose_rule(cotangent, **params)` receives no operands."""
    ad.deflinear2(primitive, lambda ct, *operands, **params: transpose_rule(ct, **params))


def defbilinear(primitive: Any, lhs_rule: Function, rhs_rule: Function) -> None:
    """Declare `primitive` linear in each of 2 operands. Each is `rule(ct, x, y, **params)`."""

    def transpose(ct: Any, x: Any, y: Any, **params: Any) -> tuple[Any, Any]:
        if ad.is_undefined_primal(x):
            return lhs_rule(ct, x, y, **params), None
        return None, rhs_rule(ct, x, y, **params)

    ad.defjvp(
        primitive,
        lambda dx, x, y, **params: primitive.bind(dx, y, **params),
        lambda dy, x, y, **params: primitive.bind(x, dy, **params),
    )
    ad.primitive_transposes[primitive] = transpose


def broadcast(x: Any, sz: int, axis: int, mesh_axis: Any = None) -> Array:
    """Insert an axis of size `sz` into `x`, at index `axis`."""
    x = as_array(x)
    return broadcast_to(expand_dims(x, (axis,)), insert_item(x.shape, axis, sz))


def defbroadcasting(primitive: Any) -> None:
    """Declare `primitive` elementwise, on operands that it broadcasts as NumPy does."""

    def batch(args: Sequence[Array], dims: Sequence[Dim], **params: Any) -> tuple[Any, Any]:
        ndim = max(x.ndim + (dim is None) for x, dim in zip(args, dims))

        def align_axes(x: Array, dim: int) -> Array:
            x = move_axis(x, dim, 0)
            return reshape(x, (x.shape[0], *[1] * (ndim - x.ndim), *x.shape[1:]))

        operands = [x if dim is None else align_axes(x, dim) for x, dim in zip(args, dims)]
        out = primitive.bind(*operands, **params)
        return out, [0] * len(out) if primitive.multiple_results else 0

    batching.primitive_batchers[primitive] = batch


def apply_primitive(prim: Any, *args: Any, **params: Any) -> Any:
    """Evaluate `prim` through its lowering. Libraries use this as a primitive's impl."""
    lowering_function = lowering.find_lowering(prim, "cpu")
    if lowering_function is None:
        message = f"apply_primitive needs a lowering of '{prim}' that comes from lower_fun."
        raise make_error(NotImplementedError, message, fix="pullback cannot run MLIR.")
    return lowering_function(*args, **params)
