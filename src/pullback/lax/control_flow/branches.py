"""`cond` and `switch`: branching on a value that may be traced."""

from collections.abc import Sequence
from typing import Any

from pullback.control.branches import Switch
from pullback.control.graph_utils import unify_constants
from pullback.core import dtypes, tree
from pullback.core.array import Array, Concrete, as_array, is_array_like
from pullback.core.errors import describe_operand, make_error
from pullback.core.settings import active
from pullback.lax.control_flow.bodies import (
    ThreadedRefs,
    TracedFunction,
    flatten_arrays,
    format_full_type,
    suggest_type_fix,
    trace_body,
)
from pullback.primitives.elementwise import convert, where
from pullback.transforms.arguments import (
    Function,
    describe_transform,
    get_function_name,
    list_named_leaves,
    wraps_function,
)
from pullback.transforms.refs import split_refs

_ABSENT: Any = object()


def cond(
    pred: Any, true_fun: Function, false_fun: Function, *operands: Any, operand: Any = _ABSENT
) -> Any:
    """`true_fun(*operands) if pred else false_fun(*operands)`, for a `pred` that may be traced.

    Both must return the same types. Under `vmap` with a mapped `pred` both run, but unlike in JAX
    an example does not raise, loop, call back or get a NaN gradient in the branch it did not take.

    >>> int(cond(pnp.array(3) > 2, lambda x: x + 1, lambda x: x - 1, 10))
    11
    """
    if not callable(true_fun) and len(operands) == 2 and callable(operands[1]):
        # The old form, with an operand before each function.
        x, f, (y, g) = true_fun, false_fun, operands
        return cond(pred, lambda: f(x), lambda: g(y))
    fix = "Reduce it with .any() or .all(), or choose elementwise with jnp.where."
    predicate = _as_scalar_selector(
        pred, "cond", "the predicate", "biuf", "a boolean or a number", fix
    )
    index = convert(convert(predicate, dtypes.bool_), dtypes.int32)
    branches = {"false_fun": false_fun, "true_fun": true_fun}
    return _apply_switch("cond", index, branches, _resolve_operands("cond", operands, operand))


def switch(index: Any, branches: Sequence[Function], *operands: Any, operand: Any = _ABSENT) -> Any:
    """`branches[index](*operands)`, for an `index` that may be traced. It is clamped to fit.

    >>> int(switch(7, [lambda x: x, lambda x: -x], 10))
    -10
    """
    fix = "Convert a float with .astype(int), and map over several indices with vmap."
    selector = _as_scalar_selector(index, "switch", "the index", "iu", "an integer", fix)
    named_branches = {f"branches[{i}]": f for i, f in enumerate(branches)}
    if not named_branches:
        raise make_error(ValueError, "switch needs at least one branch, but got none.")
    if selector.dtype in (dtypes.uint32, dtypes.int64, dtypes.uint64):  # Avoid int32 wraparound.
        selector = where(
            selector < 0, 0, where(selector < len(named_branches), selector, len(named_branches))
        )
    index = convert(selector, dtypes.int32)
    return _apply_switch(
        "switch", index, named_branches, _resolve_operands("switch", operands, operand)
    )


def platform_dependent(
    *args: Any, default: Function | None = None, **per_platform: Function
) -> Any:
    """Call the function passed as `cpu=`, or else `default`. Traces are device-independent."""
    function = per_platform.get("cpu", default)
    if function is None:
        message = f"platform_dependent has functions for {list(per_platform)}, but not for the CPU."
        raise make_error(NotImplementedError, message, fix="Pass cpu= or default=.")
    return function(*args)


def _as_scalar_selector(
    selector: Any, function_name: str, role: str, kinds: str, expected: str, fix: str
) -> Array:
    x = as_array(selector) if is_array_like(selector) else None
    if x is None or x.shape or dtypes.get_kind(x.dtype) not in kinds:
        message = f"{function_name} needs {role} to be a scalar: {expected}."
        raise make_error(
            TypeError, message, describe_operand(selector if x is None else x, role), fix=fix
        )
    return x


def _resolve_operands(
    function_name: str, operands: tuple[Any, ...], operand: Any
) -> tuple[Any, ...]:
    if operand is _ABSENT:
        return operands
    if operands:
        message = f"{function_name} got both positional operands and operand=."
        raise make_error(TypeError, message, fix="Pass them all by position.")
    return (operand,)


def _apply_switch(
    function_name: str, index: Array, branches: dict[str, Function], operands: tuple[Any, ...]
) -> Any:
    for role, f in branches.items():
        if not callable(f):
            message = f"{function_name} needs a function as {role}, but got {type(f).__name__}."
            fix = "Write `lambda: value`, or choose between values with jnp.where."
            raise make_error(TypeError, message, fix=fix)
    static_index = (
        min(max(int(index), 0), len(branches) - 1) if isinstance(index, Concrete) else None
    )
    if len(branches) == 1 or (static_index is not None and active.settings.disable_jit):
        return list(branches.values())[static_index or 0](*operands)
    other_leaves, operand_refs, merge_refs = split_refs(operands)
    if operand_refs:
        capture_refs: Function = lambda f: wraps_function(f)(
            lambda xs: f(*merge_refs(xs, operand_refs))
        )
        closures = {role: capture_refs(f) for role, f in branches.items()}
        return _apply_switch(function_name, index, closures, (other_leaves,))
    arrays, in_tree = flatten_arrays(operands, "operands", function_name)
    types = [x.aval for x in arrays]
    traced = [
        trace_body(f, in_tree, types, describe_transform(function_name, f))
        for f in branches.values()
    ]
    _check_branch_types(
        function_name, [f"{role} `{get_function_name(f)}`" for role, f in branches.items()], traced
    )
    state = ThreadedRefs(traced)
    graphs, constants = unify_constants([f.thread_refs(state.refs).closure for f in traced])
    arrays = state.load() + arrays
    primitive = Switch(tuple(graphs))
    if static_index is None:
        outs = primitive.bind(index, *constants, *arrays)
    else:
        results_and_types = zip(
            graphs[static_index](*constants, *arrays), primitive.abstract_eval(index.aval)
        )
        outs = [convert(y, aval.dtype, aval.weak_type) for y, aval in results_and_types]
    return traced[-1].out_tree.unflatten(state.store(outs))


def _check_branch_types(
    function_name: str, names: Sequence[str], traced: Sequence[TracedFunction]
) -> None:
    first = traced[0]
    for name, other in zip(names[1:], traced[1:]):
        if other.out_tree != first.out_tree:
            raise make_error(
                TypeError,
                f"The branches of {function_name} must return one pytree structure, but {names[0]} "
                "and "
                f"{name} differ: {tree.describe_difference(first.out_tree, other.out_tree)}.",
                fix="Return the same containers, with the same keys, from every branch.",
            )
        for i, (a, b) in enumerate(zip(first.out_types, other.out_types)):
            if not a.matches(b):
                result = first.out_tree.unflatten(first.out_types)
                leaf = list_named_leaves([("result", result)])[i][0]
                raise make_error(
                    TypeError,
                    f"The branches of {function_name} must return the same types, but `{leaf}` "
                    "differs.",
                    (names[0], f"returns {format_full_type(a)}"),
                    (name, f"returns {format_full_type(b)}"),
                    fix=suggest_type_fix(a, b),
                )
