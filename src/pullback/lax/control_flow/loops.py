"""`scan`, `while_loop`, `fori_loop`, `nd_loop` and `map`."""

from collections.abc import Sequence
from typing import Any

from pullback.control.graph_utils import unify_constants
from pullback.control.scan import Scan
from pullback.control.while_loop import While
from pullback.core import dtypes, tree
from pullback.core.array import Array, Concrete, as_array, is_array_like
from pullback.core.errors import describe_operand, make_error
from pullback.core.settings import active
from pullback.core.tree import PyTree, PyTreeDef
from pullback.core.types import ArrayType, as_integer, as_shape
from pullback.lax.control_flow.bodies import (
    Carry,
    ThreadedRefs,
    TracedFunction,
    flatten_arrays,
    trace_body,
)
from pullback.primitives.promotion import promote
from pullback.primitives.shapes import iota, reshape, zeros
from pullback.primitives.slices import concatenate, take_range
from pullback.transforms.arguments import (
    Function,
    describe_transform,
    list_named_leaves,
    suggest_stacking,
)
from pullback.transforms.refs import split_refs
from pullback.transforms.vmap import vmap


def scan(
    f: Function, init: PyTree, xs: PyTree = None, length: int | None = None, reverse: bool = False,
    unroll: int | bool = 1, _split_transpose: bool = False,
) -> tuple[PyTree, PyTree]:  # fmt: skip
    """Repeat `carry, y = f(carry, x)` over the leading axis of `xs`. Return the carry and `ys`.

    The loop is native, so `unroll` and `_split_transpose` change nothing.

    >>> total, before = scan(lambda total, x: (total + x, total), 0, pnp.arange(1, 5))
    >>> int(total), before.tolist()
    (10, [0, 1, 3, 6])
    """
    _check_unroll(unroll)
    description = describe_transform("scan", f)
    return _run_scan(f, Carry(init, f, description), xs, length, bool(reverse))


def _run_scan(
    f: Function, carry: Carry, xs: PyTree, length: int | None, reverse: bool = False
) -> tuple[PyTree, PyTree]:
    other_leaves, refs, merge_refs = split_refs(xs)
    if refs:  # The body gets a view of one row of each ref.

        def call_with_views(state: PyTree, x: PyTree) -> Any:
            return f(state, merge_refs(x[0], [ref.at[i] for ref, i in zip(refs, x[1])]))

        row_indices = [iota(len(ref)) for ref in refs]
        return _run_scan(call_with_views, carry, (other_leaves, row_indices), length, reverse)
    arrays, xs_tree = flatten_arrays(xs, "xs", carry.description)
    length = _infer_scan_length(xs, arrays, length, carry.description)

    def call_body(state: PyTree, x: PyTree) -> tuple[PyTree, PyTree]:
        result = f(state, x)
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            structure_text = tree.structure(result).format_structure()[:200].replace("*", "array")
            message = (
                f"{carry.description} must return a pair (carry, y), but returned {structure_text}."
            )
            raise make_error(TypeError, message, fix="With nothing to stack, return (carry, None).")
        return result[0], result[1]

    if active.settings.disable_jit and length:
        state, ys = carry.tree.unflatten(carry.arrays), []
        for i in range(length)[:: -1 if reverse else 1]:
            slices = [reshape(take_range(x, 0, range(i, i + 1)), x.shape[1:]) for x in arrays]
            state, y = call_body(state, xs_tree.unflatten(slices))
            ys.append(y)
        return state, tree.tree_map(_stack_outputs, *ys[:: -1 if reverse else 1])

    in_tree = tree.make_tuple_treedef([carry.tree, xs_tree])
    slice_types = [x.aval.with_shape(x.shape[1:]) for x in arrays]
    while True:
        body = trace_body(call_body, in_tree, carry.types + slice_types, carry.description)
        next_tree, ys_tree = body.out_tree.children()
        if carry.unify_types(next_tree, body.out_types):
            break
    carry_count, threaded = len(carry.arrays), ThreadedRefs([body])
    graph, init = body.thread_refs(threaded.refs).graph, threaded.load() + carry.arrays
    primitive = Scan(graph, length, len(body.captured), len(init), reverse)
    if length:
        outs = threaded.store(primitive.bind_simplified(*body.captured, *init, *arrays))
    else:
        outs = [*carry.arrays, *[zeros(aval) for aval in primitive.abstract_eval()[len(init) :]]]
    return carry.tree.unflatten(outs[:carry_count]), ys_tree.unflatten(outs[carry_count:])


def _stack_outputs(*ys: Any) -> Array:
    return concatenate([reshape(x, (1, *x.shape)) for x in promote("scan", *ys)], 0)


def _infer_scan_length(
    xs: PyTree, arrays: Sequence[Array], explicit_length: int | None, description: str
) -> int:
    """Return the common leading-axis size of `arrays`, the leaves of `xs`, and
    `explicit_length`.
    """
    lengths = {x.shape[0] if x.shape else None for x in arrays}
    if explicit_length is not None:
        lengths.add(int(explicit_length))
    if not lengths:
        raise make_error(
            ValueError, f"{description} has nothing to loop over.", fix="Pass xs or length."
        )
    length = lengths.pop()
    if length is None or lengths:
        details = [
            (f"`{name}`", x.aval) for (name, _), x in zip(list_named_leaves([("xs", xs)]), arrays)
        ]
        expected = "one length" if explicit_length is None else f"length {explicit_length}"
        message = (
            f"{description} loops over the leading axes of xs, which must all have {expected}."
        )
        fix = "If every step shares an array, let the function capture it instead."
        raise make_error(ValueError, message, *details, fix=suggest_stacking("xs", xs) or fix)
    if not 0 <= length < 2**31:
        raise make_error(
            ValueError, f"{description} needs a length from 0 to 2**31 - 1, but got {length}."
        )
    return length


def _check_unroll(unroll: int | bool) -> None:
    if as_integer(unroll) < 0:
        raise make_error(
            ValueError, f"unroll must be a bool or a count of steps, but got {unroll}."
        )


def while_loop(cond_fun: Function, body_fun: Function, init_val: PyTree) -> PyTree:
    """Repeat `value = body_fun(value)` while `cond_fun(value)` holds.

    Unlike in JAX, `grad` works. For n iterations it takes O(log n) memory and O(n log n) time.

    >>> int(while_loop(lambda x: x < 100, lambda x: x * 2, 1))
    128
    """
    describe_transform("while_loop", cond_fun)
    return _run_while_loop(
        cond_fun, body_fun, Carry(init_val, body_fun, describe_transform("while_loop", body_fun))
    )


def _run_while_loop(cond_fun: Function, body_fun: Function, carry: Carry) -> PyTree:
    while active.settings.disable_jit:
        state = carry.tree.unflatten(carry.arrays)
        should_continue = cond_fun(state)
        if not is_array_like(should_continue) or not isinstance(
            as_array(should_continue), Concrete
        ):
            break  # Python cannot branch on it, so the rest of the loop is traced.
        if not should_continue:
            return state
        carry = Carry(body_fun(state), carry.step, carry.description, carry.has_index)

    in_tree = tree.make_tuple_treedef([carry.tree])
    while True:
        body = trace_body(body_fun, in_tree, carry.types, carry.description)
        if carry.unify_types(body.out_tree, body.out_types):
            break
    condition = _trace_condition(cond_fun, in_tree, carry.types)
    threaded = ThreadedRefs([condition, body])
    condition = condition.thread_refs(threaded.refs, returns_refs=False)
    body = body.thread_refs(threaded.refs)
    graphs, constants = unify_constants([condition.closure, body.closure])
    outs = While(graphs[0], graphs[1]).bind_simplified(*constants, *threaded.load(), *carry.arrays)
    return carry.tree.unflatten(threaded.store(outs))


def _trace_condition(
    cond_fun: Function, in_tree: PyTreeDef, types: Sequence[ArrayType]
) -> TracedFunction:
    description = describe_transform("while_loop", cond_fun)
    traced = trace_body(cond_fun, in_tree, types, description)
    if traced.writes:
        message = f"The condition of {description} writes a ref."
        raise make_error(NotImplementedError, message, fix="Write it in the body.")
    result = traced.out_tree.unflatten(traced.out_types)
    if not isinstance(result, ArrayType) or result.shape or result.dtype != dtypes.bool_:
        message = f"The condition of {description} must return one boolean, but returned {result}."
        raise make_error(
            TypeError, message, fix="Compare, and reduce an array with .any() or .all()."
        )
    return traced


def fori_loop(
    lower: Any, upper: Any, body_fun: Function, init_val: PyTree, *,
    unroll: int | bool | None = None,
) -> PyTree:  # fmt: skip
    """Repeat `value = body_fun(i, value)` for `i` in `range(lower, upper)`.

    It is a `scan` if the bounds are known, and a `while_loop` if they are traced. Unlike in JAX,
    `grad` works on both.

    >>> int(fori_loop(1, 6, lambda i, product: product * i, 1))
    120
    """
    description = describe_transform("fori_loop", body_fun)
    _check_unroll(unroll or 0)
    start, stop = _promote_bounds(lower, upper, description)
    carry = Carry((start, init_val), body_fun, description, has_index=True)

    def run_iteration(state: tuple[Array, PyTree]) -> tuple[Array, PyTree]:
        return state[0] + 1, body_fun(*state)

    if not (isinstance(start, Concrete) and isinstance(stop, Concrete)):
        return _run_while_loop(lambda state: state[0] < stop, run_iteration, carry)[1]
    length = max(int(stop) - int(start), 0)
    return _run_scan(lambda state, _: (run_iteration(state), None), carry, None, length)[0][1]


def nd_loop(
    grid: int | Sequence[int], body_fun: Function | None = None, init: PyTree = None, *,
    compiler_params: Any = None,
) -> PyTree:  # fmt: skip
    """Repeat `value = body_fun(*position, value)` over `grid`, in row-major order.

    With no `init` there is no value to pass. With no `body_fun` it is a decorator.

    >>> int(nd_loop((2, 3), lambda i, j, total: total + i * j, 0))
    3
    """
    if body_fun is None:
        return lambda f: nd_loop(grid, f, init)
    sizes = as_shape(grid)

    def run_loop_nest(position: tuple[Array, ...], value: PyTree) -> PyTree:
        if len(position) == len(sizes):
            return body_fun(*position, *[value] * (init is not None))
        return fori_loop(
            0, sizes[len(position)], lambda i, x: run_loop_nest((*position, i), x), value
        )

    return run_loop_nest((), init)


def _promote_bounds(lower: Any, upper: Any, description: str) -> list[Array]:
    bounds = promote(description, lower, upper)
    if any(x.shape or dtypes.get_kind(x.dtype) not in "iuf" for x in bounds):
        details = (
            describe_operand(as_array(lower), "lower"),
            describe_operand(as_array(upper), "upper"),
        )
        message = f"{description} needs scalar integers as bounds."
        raise make_error(TypeError, message, *details, fix="Map over several bounds with vmap.")
    return bounds


def map(f: Function, xs: PyTree, *, batch_size: int | None = None) -> PyTree:
    """`f` of each row of `xs`, stacked. Unlike `vmap` it takes one, or `batch_size`, at a time.

    A `batch_size` of 0 takes all the rows at once.

    >>> map(lambda row: row.sum(), pnp.ones((3, 2)), batch_size=2).tolist()
    [2.0, 2.0, 2.0]
    """
    description = describe_transform("map", f)

    def map_sequentially(function: Function, inputs: PyTree) -> PyTree:
        return _run_scan(lambda _, x: ((), function(x)), Carry((), f, description), inputs, None)[1]

    if batch_size is None:
        return map_sequentially(f, xs)
    if as_integer(batch_size) < 0:
        raise make_error(
            ValueError, f"{description} cannot have a negative batch_size, but got {batch_size}."
        )
    arrays, xs_tree = flatten_arrays(xs, "xs", description)
    length = _infer_scan_length(xs, arrays, None, description)
    if not 0 < batch_size < length:
        return vmap(f)(xs)
    batched_length = length - length % batch_size
    batches = [
        reshape(
            take_range(x, 0, range(batched_length)),
            (batched_length // batch_size, batch_size, *x.shape[1:]),
        )
        for x in arrays
    ]
    ys = map_sequentially(vmap(f), xs_tree.unflatten(batches))
    ys = tree.tree_map(lambda y: reshape(y, (batched_length, *y.shape[2:])), ys)
    if batched_length == length:
        return ys
    remainder = vmap(f)(
        xs_tree.unflatten([take_range(x, 0, range(batched_length, length)) for x in arrays])
    )
    return tree.tree_map(lambda *parts: concatenate(parts, 0), ys, remainder)
