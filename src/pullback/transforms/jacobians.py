"""Dense Jacobians and Hessians: a JVP or VJP mapped over the standard basis."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from pullback.compiler.tuning import MAX_LAPLACIAN_DIRECTIONS, MIN_EARLY_SUM_TERMS
from pullback.core import dtypes, tree
from pullback.core.array import Array
from pullback.core.errors import make_error
from pullback.core.primitive import Axis
from pullback.core.settings import active
from pullback.core.staging import FlatFunction
from pullback.core.tracing import tracing
from pullback.core.types import ArrayType
from pullback.interpreters.batching import batch
from pullback.interpreters.recording import RecordedFunction
from pullback.primitives.elementwise import convert
from pullback.primitives.shapes import (
    broadcast_to,
    full,
    iota,
    move_batch_to_front,
    reshape,
    transpose,
)
from pullback.primitives.slices import take_range
from pullback.sparsity import tuning
from pullback.transforms.ad_arguments import (
    ArgnumsFunction,
    DerivativeOrigin,
    DifferentiatedFunction,
    check_output,
    get_derivative_origin,
    mark_derivative,
)
from pullback.transforms.arguments import (
    Function,
    as_argnums,
    check_result_values,
    describe_transform,
    wraps_function,
)
from pullback.transforms.derivatives import linearize_flat, push_forward


class JacobianBlocks(NamedTuple):
    blocks: list[list[Array]]
    """Indexed by [output leaf][input leaf]."""
    is_compressed: bool = False


def make_standard_basis(aval: ArrayType) -> Array:
    """Return the standard basis of arrays of type `aval`, stacked along axis 0."""
    is_one = iota(aval.size, 0, 2) == iota(aval.size, 1, 2)
    return reshape(convert(is_one, aval.dtype, aval.weak_type), (aval.size, *aval.shape))


def _may_exploit_structure() -> bool:
    """Whether the dense form would be dead code if it were replaced, and sizes are final."""
    return not tracing.trace.is_eager and not active.settings.has_symbolic_sizes


def _compute_matrix(
    linear: FlatFunction, templates: Sequence[Array], description: str, is_transposed: bool
) -> JacobianBlocks:
    """Return the matrix of `linear` as blocks, indexed by [output][template].

    A block has its output's axes first, unless `is_transposed`. Under `jit`, a large sparse matrix
    is computed from compressed passes, and the dense ones become dead code.
    """
    recorded = RecordedFunction(linear)
    is_large = sum(x.size for x in templates) >= tuning.MIN_DENSE_PASSES
    may_compress = is_large and _may_exploit_structure()
    blocks = _map_over_basis(recorded if may_compress else linear, templates, description)
    if may_compress and recorded.can_replay:
        from pullback.sparsity.dense import compute_by_compression

        if compressed := compute_by_compression(recorded, is_transposed, description):
            return JacobianBlocks(compressed, True)
    if not is_transposed:
        blocks = [
            [transpose(c, [*range(x.ndim, c.ndim), *range(x.ndim)]) for c, x in zip(row, templates)]
            for row in blocks
        ]
    return JacobianBlocks(blocks)


def _map_over_basis(
    f: FlatFunction, templates: Sequence[Array], description: str
) -> list[list[Array]]:
    """Map `f` over the standard basis of `templates`. Return blocks indexed by [output][template].

    The leading axes of a block have the template's shape, and index the basis vector.
    """
    if len(templates) == 1:
        return [[y] for y in _map_over_basis_by_axis(f, templates[0], description)]
    offsets = [0, *accumulate(x.size for x in templates)]
    axis = Axis(offsets[-1])
    bases = []
    for x, start in zip(templates, offsets):
        is_one = iota(axis.size, 0, 2) == iota(x.size, 1, 2) + start
        bases.append(reshape(convert(is_one, x.dtype), (axis.size, *x.shape)))
    return [
        [
            reshape(take_range(rows, 0, range(start, end)), x.shape + rows.shape[1:])
            for x, (start, end) in zip(templates, pairwise(offsets))
        ]
        for rows in _vmap_flat(f, axis, bases, description)
    ]


def _map_over_basis_by_axis(f: FlatFunction, x: Array, description: str) -> list[Array]:
    """Map `f` over the basis of `x` with one `vmap` per axis, so the compiler sees each axis."""

    def map_from_axis(axis: int, basis: Array) -> Sequence[Array]:
        if axis == x.ndim:
            return f(broadcast_to(basis, x.shape))
        size = x.shape[axis]
        rows = make_standard_basis(ArrayType((size, *[1] * (x.ndim - axis - 1)), x.dtype))
        return _vmap_flat(
            lambda row: map_from_axis(axis + 1, basis * row), Axis(size), [rows], description
        )

    return list(map_from_axis(0, full(x.aval.with_shape(()), 1)))


def _vmap_flat(f: FlatFunction, axis: Axis, args: Sequence[Array], description: str) -> list[Array]:
    outs, dims = batch(f, axis, args, [0] * len(args), description)
    return [move_batch_to_front(axis, y, dim) for y, dim in zip(outs, dims)]


def _compute_reverse_blocks(f: DifferentiatedFunction, holomorphic: bool) -> JacobianBlocks:
    ys, linear, residuals = linearize_flat(f, reverse=True)
    for y in ys:
        check_output(y.aval, f.description, holomorphic)
    matrix = _compute_matrix(lambda *cts: linear.pull_back(residuals, cts), ys, f.description, True)
    return matrix._replace(blocks=[[row[i] for row in matrix.blocks] for i in range(len(ys))])


def _compute_forward_blocks(f: DifferentiatedFunction, holomorphic: bool) -> JacobianBlocks:
    xs = f.primals
    if not holomorphic and any(dtypes.get_kind(x.dtype) == "c" for x in xs):
        fix = "If it is holomorphic, pass holomorphic=True; otherwise use jvp."
        raise make_error(
            TypeError, f"{f.description} needs real arguments, but got complex ones.", fix=fix
        )
    return _compute_matrix(lambda *dxs: push_forward(f, dxs)[1], xs, f.description, False)


def _may_become_laplacian(
    origin: DerivativeOrigin, argnums: int | tuple[int, ...], args: Sequence[Any]
) -> bool:
    """Whether differentiating again in `argnums` is a staged Hessian in one suitable array."""
    if not _may_exploit_structure() or origin.holomorphic or origin.argnums != argnums:
        return False
    x = args[argnums] if isinstance(argnums, int) and 0 <= argnums < len(args) else None
    return (
        isinstance(x, Array)
        and x.dtype in (dtypes.float32, dtypes.float64)
        and MIN_EARLY_SUM_TERMS <= x.size <= MAX_LAPLACIAN_DIRECTIONS
    )


def _make_jacobian(
    transform: Callable[..., Function],
    compute_blocks: Callable[[DifferentiatedFunction, bool], JacobianBlocks], fun: Function,
    argnums: int | Sequence[int], has_aux: bool, holomorphic: bool, allow_int: bool = False,
) -> Function:  # fmt: skip
    description, selected_argnums = describe_transform(transform.__name__, fun), as_argnums(argnums)
    origin = get_derivative_origin(fun)

    def differentiate(fun: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        f = ArgnumsFunction(fun, selected_argnums, args, kwargs, description, has_aux)
        f.check_inputs(holomorphic, allow_int)
        blocks, is_compressed = compute_blocks(f, holomorphic)
        check_result_values(blocks, description)
        result = f.out_tree.unflatten(map(f.unflatten_like_arguments, blocks))
        return (result, f.aux) if has_aux else result, is_compressed

    @wraps_function(fun)
    def compute_jacobian(*args: Any, **kwargs: Any) -> Any:
        if (
            not origin
            or origin.has_aux != has_aux
            or not _may_become_laplacian(origin, selected_argnums, args)
        ):
            return differentiate(fun, args, kwargs)[0]
        from pullback.transforms.laplacians import RecordedPrimal

        assert isinstance(selected_argnums, int)
        primal = RecordedPrimal(origin.fun, selected_argnums, has_aux)
        first_derivative = origin.transform(primal.fun, argnums, has_aux)
        result, is_compressed = differentiate(first_derivative, args, kwargs)
        if not is_compressed:  # Otherwise the whole matrix takes fewer passes than its trace would.
            hessians, x = tree.leaves(result[0] if has_aux else result), args[selected_argnums]
            primal.annotate(hessians, x, lambda f: transform(origin.transform(f)))
        return result

    return mark_derivative(compute_jacobian, transform, fun, argnums, has_aux, holomorphic)


def jacfwd(
    fun: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False,
    holomorphic: bool = False,
) -> Function:  # fmt: skip
    """Return the Jacobian function of `fun`, in forward mode, which is faster for few inputs.

    The result's pytree structure is outermost and the argument's innermost, as are each block's
    axes.
    """
    return _make_jacobian(jacfwd, _compute_forward_blocks, fun, argnums, has_aux, holomorphic)


def jacrev(
    fun: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False,
    holomorphic: bool = False, allow_int: bool = False,
) -> Function:  # fmt: skip
    """Return the same Jacobian as `jacfwd`, in reverse mode, which is faster for few outputs."""
    return _make_jacobian(
        jacrev, _compute_reverse_blocks, fun, argnums, has_aux, holomorphic, allow_int
    )


jacobian = jacrev


def hessian(
    fun: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False,
    holomorphic: bool = False,
) -> Function:  # fmt: skip
    """Return a function that computes the dense Hessian of `fun`."""
    selected_argnums = as_argnums(argnums)
    return jacfwd(
        jacrev(fun, selected_argnums, has_aux, holomorphic), selected_argnums, has_aux, holomorphic
    )
