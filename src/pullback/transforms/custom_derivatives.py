"""`custom_jvp` and `custom_vjp`: functions with user-defined derivative rules.

A call takes one of three paths. If no transform traces its arguments, it is a plain call. If the
innermost one that does is a JVP, the rule runs immediately, on concrete values where available.
Otherwise the function is staged, with its rule, as a `CustomDerivative`.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from pullback.control.checkpoint import ALWAYS_SAVED, Named
from pullback.control.custom_derivatives import (
    CustomDerivative,
    convert_to_aval,
    make_custom_vjp_tangents,
)
from pullback.core import dtypes, tree
from pullback.core.array import Array, as_array, make_scalar
from pullback.core.errors import make_error
from pullback.core.primitive import Tangent
from pullback.core.staging import trace_graph
from pullback.core.tracing import EAGER, Trace, Tracer, tracing
from pullback.core.tree import PyTree, PyTreeDef
from pullback.core.tuples import merge, partition
from pullback.core.types import ArrayType
from pullback.interpreters.batching import BatchTrace
from pullback.interpreters.jvp import JVPTrace, jvp
from pullback.interpreters.partial_eval import PartialTrace
from pullback.primitives.elementwise import accumulate, stop_gradient
from pullback.primitives.shapes import zeros
from pullback.transforms.arguments import (
    FlattenedFunction,
    Function,
    as_arrays,
    bind_positional_args,
    describe_non_pair,
    describe_transform,
    find_global_name,
    get_function_name,
    get_wrapped_rule_setter,
    list_named_arguments,
    list_named_leaves,
    wraps_function,
)
from pullback.transforms.closures import call_with_substitution, find_captured_tracers
from pullback.transforms.partial import Partial
from pullback.transforms.refs import REF_TYPES, Indexable, is_ref
from pullback.transforms.scopes import FoldingTrace
from pullback.transforms.symbolic_zeros import CustomVJPPrimal, SymbolicZero, is_zero

_JVPResult = tuple[list[Array], list[Tangent]]


class _CustomFunction[R]:
    """A function with a rule for its derivative."""

    symbolic_zeros = False

    def __init__(
        self, fun: Callable[..., R], nondiff_argnums: Sequence[int] = (),
        nondiff_argnames: Sequence[str] = (),
    ) -> None:  # fmt: skip
        self.description = describe_transform(type(self).__name__, fun)
        functools.update_wrapper(self, fun, updated=())
        self.fun = fun
        positions = set(nondiff_argnums)
        if nondiff_argnames:
            names = list(inspect.signature(fun).parameters)
            if unknown_names := set(nondiff_argnames) - set(names):
                message = (
                    f"{self.description} has no argument {unknown_names} for nondiff_argnames."
                )
                raise make_error(ValueError, message, fix=f"It takes ({', '.join(names)}).")
            positions.update(map(names.index, nondiff_argnames))
        self.nondiff_argnums = tuple(sorted(positions))

    def __call__(self, /, *args: Any, **kwargs: Any) -> R:
        if tracing.trace is EAGER and (not kwargs or kwargs.keys() <= self._positional_names):
            return self.fun(*args, **kwargs)
        args = bind_positional_args(self.fun, args, kwargs, self.description)
        return _CustomCall(self, args).compute_result()  # type: ignore[no-any-return]

    @functools.cached_property
    def _positional_names(self) -> set[str]:
        parameters = inspect.signature(self.fun).parameters.values()
        return {p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD}

    __getattr__ = get_wrapped_rule_setter

    def __reduce__(self) -> Any:
        return find_global_name(self) or (object.__new__, (type(self),), vars(self))

    def __repr__(self) -> str:
        return f"<{self.description}>"

    def _list_rules(self) -> Sequence[Function | None]:
        raise NotImplementedError

    def _compute_jvp(
        self, call: "_CustomCall", primals: Sequence[Array], tangents: Sequence[Tangent]
    ) -> _JVPResult:
        raise NotImplementedError

    def _instantiate_tangent(self, dx: Tangent, aval: ArrayType) -> Any:
        """Return `dx` for a user rule: None becomes a `SymbolicZero` or an array of zeros."""
        if dx is not None:
            return dx
        return (SymbolicZero if self.symbolic_zeros else zeros)(aval.to_tangent_aval())

    def _unpack_pair(
        self, result: Any, rule: Function, expected_items: str
    ) -> tuple[PyTree, PyTree]:
        if returned := describe_non_pair(result):
            message = (
                f"The rule {get_function_name(rule)} of {self.description} returned {returned}."
            )
            raise make_error(TypeError, message, fix=f"It must return a pair ({expected_items}).")
        return result[0], result[1]


def list_traces_to_owner(values: Sequence[Any]) -> list[Trace]:
    """Return the trace stack, innermost first, up to the first trace that processes `values`."""
    owners = [x.owner for x in values if isinstance(x, Tracer)]
    traces = [tracing.trace]
    while traces[-1] not in owners and isinstance(traces[-1], (JVPTrace, PartialTrace, BatchTrace)):
        traces.append(traces[-1].parent)
    return traces


class _CapturedTracerError(Exception):
    """A rule captured a tracer of the transform that is running it."""


class _CustomCall:
    """One call of a `custom_jvp` or `custom_vjp` function under a transform."""

    out_tree: PyTreeDef
    out_types: Sequence[ArrayType] | None = None
    """Known only if the function has been traced."""

    def __init__(self, custom: _CustomFunction[Any], args: Sequence[Any]) -> None:
        self.custom, self.description = custom, custom.description
        self.is_differentiable = [True] * len(args)
        for i in custom.nondiff_argnums:
            if not -len(args) <= i < len(args):
                message = (
                    f"{self.description} has {i} in nondiff_argnums, but got {len(args)} arguments."
                )
                raise make_error(ValueError, message)
            self.is_differentiable[i] = False
        nondiff_args, diff_args = partition(self.is_differentiable, args)
        self.nondiff_args = list(map(_stop_tree_gradient, nondiff_args))
        self.leaves, self.in_tree = tree.flatten(tuple(diff_args))
        self.refs: dict[int, Indexable] = {}
        """The refs among the arguments. A boolean, which has no tangent, replaces each leaf."""
        if isinstance(custom, custom_vjp) and not REF_TYPES.isdisjoint(map(type, self.leaves)):
            self.refs = {i: x for i, x in enumerate(self.leaves) if is_ref(x)}
            self.leaves = [False if is_ref(x) else x for x in self.leaves]
        self.bypassed_traces: list[Trace] = []
        """The traces whose tracers a rule must not capture if it runs without staging."""

    def merge_arguments(self, differentiable: Sequence[PyTree]) -> list[Any]:
        if self.refs:
            leaves = self.in_tree.flatten_up_to(tuple(differentiable))
            differentiable = self.in_tree.unflatten(map(self.refs.get, range(len(leaves)), leaves))
        return merge(self.is_differentiable, self.nondiff_args, differentiable)

    def list_named_arguments(self) -> list[tuple[str, PyTree]]:
        args = self.merge_arguments(self.in_tree.unflatten(self.leaves))
        return partition(self.is_differentiable, list_named_arguments(self.custom.fun, args, {}))[1]

    def compute_result(self) -> PyTree:
        *self.bypassed_traces, trace = list_traces_to_owner(self.leaves)
        is_folded = isinstance(trace, FoldingTrace) and not any(
            isinstance(x, Tracer) for x in self.leaves
        )
        if trace is EAGER or is_folded:
            return self.custom.fun(*self.merge_arguments(self.in_tree.unflatten(self.leaves)))
        fix = "If it is not to be differentiated, list it in nondiff_argnums."
        args = as_arrays(self.leaves, self.description, self.list_named_arguments, fix)
        self.captured = find_captured_tracers(
            [*self.custom._list_rules(), *tree.leaves(self.nondiff_args)]
        )
        outs = self._try_direct_jvp(trace, args) if isinstance(trace, JVPTrace) else None
        outs = list(self._stage_call(args)) if outs is None else outs
        self.leaves = [x.aval for x in args]  # The rules retain `self` for error messages.
        return self.out_tree.unflatten(outs)

    def _try_direct_jvp(self, trace: JVPTrace, args: Sequence[Array]) -> list[Array] | None:
        self.bypassed_traces.append(trace)
        try:
            self.check_no_captured_tracers(self.captured)
            outs, tangents = self.custom._compute_jvp(self, *trace.split(args))
            self.check_no_captured_tracers([*outs, *tangents])
        except _CapturedTracerError:
            return None
        return list(map(trace.join, outs, tangents))

    def check_no_captured_tracers(self, values: Sequence[Tangent]) -> None:
        if any(isinstance(x, Tracer) and x.owner in self.bypassed_traces for x in values):
            raise _CapturedTracerError

    def _stage_call(self, args: Sequence[Array]) -> Sequence[Array]:
        self.bypassed_traces, enclosed = [], self.captured
        flat = FlattenedFunction(
            lambda *xs: self.custom.fun(*self.merge_arguments(xs)), self.in_tree, self.description
        )
        types = [x.aval for x in (*enclosed, *args)]
        graph, captured = trace_graph(
            lambda *xs: flat(*xs[len(enclosed) :]), types, self.description
        )
        self.captured = [*captured, *enclosed]
        self.graph, self.out_tree, self.out_types = graph, flat.out_tree, graph.out_types
        return CustomDerivative(graph, self._compute_staged_jvp).bind(*self.captured, *args)

    def _compute_staged_jvp(
        self, primals: Sequence[Array], tangents: Sequence[Tangent]
    ) -> _JVPResult:
        """Sum the JVP of the user rule in the arguments and of the graph in the captured values."""
        captured_count = len(self.captured)
        jvp_results = []
        if any(dx is not None for dx in tangents[captured_count:]):
            run_rule = lambda: self.custom._compute_jvp(
                self, primals[captured_count:], tangents[captured_count:]
            )
            jvp_results.append(
                call_with_substitution(
                    self.captured, primals[:captured_count], run_rule, self.description
                )
            )
        if any(dx is not None for dx in tangents[:captured_count]) or not jvp_results:
            captured_tangents = [
                *tangents[:captured_count],
                *[None] * (len(tangents) - captured_count),
            ]
            jvp_results.append(jvp(self.graph, primals, captured_tangents, self.description))
        terms = [
            [dy for dy in dys if dy is not None] for dys in zip(*(dys for _, dys in jvp_results))
        ]
        return jvp_results[0][0], [functools.reduce(accumulate, s) if s else None for s in terms]

    def validate_outputs(self, result: PyTree, rule: Function) -> list[Array]:
        """Return the leaves of `result`, the primal output of `rule`, after validation."""
        leaves, structure = tree.flatten(result)
        outs = as_arrays(leaves, self.description, lambda: [("its rule's result", result)])
        if self.out_types is None:
            self.out_tree = structure
        elif structure != self.out_tree or not all(
            y.aval.matches(aval) for y, aval in zip(outs, self.out_types)
        ):
            raise make_error(
                TypeError,
                f"The rule {get_function_name(rule)} of {self.description} disagrees with its "
                "function.",
                ("the function returns", self.out_tree.unflatten(self.out_types)),
                ("the rule returns", structure.unflatten(y.aval for y in outs)),
                fix="The first item of the rule's pair must be what the function returns.",
            )
        return outs


def _stop_tree_gradient(argument: Any) -> Any:
    """Apply `stop_gradient` to each tracer in the pytree `argument`."""
    leaves, structure = tree.flatten(argument)
    if not any(isinstance(x, Tracer) for x in leaves):
        return argument
    return structure.unflatten(stop_gradient(x) if isinstance(x, Tracer) else x for x in leaves)


def _as_tangent(dx: Any, aval: ArrayType) -> Tangent:
    """Convert `dx`, a user rule's tangent for type `aval`, to an array, or to None if zero."""
    if is_zero(dx) or not dtypes.is_inexact(aval.dtype):
        return None
    return (
        make_scalar(dx, aval.dtype) if type(dx) in (int, float) else as_array(dx, "A custom rule")
    )


class custom_jvp[R](_CustomFunction[R]):
    """A function whose derivative, in both modes, is the rule given to `defjvp`.

    Unlike in JAX, it may close over values that are being differentiated: its body gives the
    derivative in those.

    >>> straight_through = custom_jvp(pnp.round)
    >>> straight_through.defjvps(lambda dx, y, x: dx)
    """

    jvp: Function | None = None

    def defjvp[F: Function](self, jvp: F, symbolic_zeros: bool = False) -> F:
        """Set the rule `jvp(*nondiff_args, primals, tangents) -> (result, its tangent)`."""
        self.jvp, self.symbolic_zeros = jvp, symbolic_zeros
        return jvp

    def defjvps(self, *jvps: Function | None) -> None:
        """Set one `rule(tangent, result, *args)` per argument. Their results are summed."""
        if self.nondiff_argnums:
            message = f"{self.description} cannot use defjvps with nondiff_argnums."
            raise make_error(
                TypeError, message, fix="Use defjvp, or give None for those arguments."
            )

        def sum_partial_jvps(
            primals: Sequence[PyTree], tangents: Sequence[PyTree]
        ) -> tuple[PyTree, PyTree]:
            y, terms = self(*primals), []
            for partial_rule, dx in zip(jvps, tangents):
                if partial_rule and not all(map(is_zero, tree.leaves(dx))):
                    instantiated = tree.tree_map(lambda d: zeros(d.aval) if is_zero(d) else d, dx)
                    terms.append(partial_rule(instantiated, y, *primals))
            if not terms:
                return y, tree.tree_map(lambda leaf: SymbolicZero(as_array(leaf).aval), y)
            return y, tree.tree_map(lambda first, *rest: sum(rest, first), *terms)

        self.defjvp(sum_partial_jvps, symbolic_zeros=True)

    def _list_rules(self) -> Sequence[Function | None]:
        return [self.jvp]

    def _compute_jvp(
        self, call: _CustomCall, primals: Sequence[Array], tangents: Sequence[Tangent]
    ) -> _JVPResult:
        if self.jvp is None:
            message = f"No JVP rule is defined for {self.description}."
            raise make_error(AttributeError, message, fix="Give it one with defjvp.")
        rule_inputs = [self._instantiate_tangent(dx, x.aval) for x, dx in zip(primals, tangents)]
        result = self.jvp(*call.nondiff_args, *map(call.in_tree.unflatten, (primals, rule_inputs)))
        value, tangent = self._unpack_pair(result, self.jvp, "result, its tangent")
        outs = call.validate_outputs(value, self.jvp)
        leaves, structure = tree.flatten(tangent)
        if structure == call.out_tree:
            pairs = [(y.aval, _as_tangent(dy, y.aval)) for y, dy in zip(outs, leaves)]
            if all(dy is None or dy.aval.matches(aval) for aval, dy in pairs):
                return outs, [convert_to_aval(dy, aval) for aval, dy in pairs]
        raise make_error(
            TypeError,
            f"The rule {get_function_name(self.jvp)} of {self.description} gave an ill-fitting "
            "tangent.",
            ("the result", call.out_tree.unflatten(y.aval for y in outs)),
            ("its tangent", structure.unflatten(getattr(dy, "aval", dy) for dy in leaves)),
            fix="They must have the same structure, shapes and dtypes.",
        )


class custom_vjp[R](_CustomFunction[R]):
    """A function whose reverse-mode derivative is the pair of rules given to `defvjp`.

    Unlike in JAX, it may close over values that are being differentiated: its body gives the
    derivative in those. Its `nondiff_argnums` may also be traced arrays.
    """

    fwd: Function | None = None
    bwd: Function | None = None

    def defvjp(
        self, fwd: Function, bwd: Function, symbolic_zeros: bool = False,
        optimize_remat: bool = False, generic_batching: bool = False,
    ) -> None:  # fmt: skip
        """Set `fwd(*args) -> (result, residuals)` and `bwd(*nondiff_args, residuals, cotangent)`.

        `bwd` returns a tuple with a cotangent for each other argument, in which None means zero.
        `optimize_remat` changes nothing: unused residuals are never computed by compiled code.
        Nor does `generic_batching`: `vmap` always supports results that the batch shares.
        """
        self.fwd, self.bwd, self.symbolic_zeros = fwd, bwd, symbolic_zeros

    def defremat(
        self, fwd: Function, rem: Function, bwd: Function, generic_batching: bool = False
    ) -> None:
        """Like `defvjp`, but `checkpoint` saves the residuals of `fwd`, whatever its policy.

        `rem(those residuals, *args)` returns the result and the residuals for `bwd`, which
        `checkpoint` recomputes. These rules replace those of an earlier `defvjp`.
        """

        def mark_saved(x: Any) -> Any:
            return Named(ALWAYS_SAVED)(x) if isinstance(x, Array) else x

        @wraps_function(fwd)
        def run_forward(*args: Any) -> tuple[PyTree, PyTree]:
            result, saved = self._unpack_pair(fwd(*args), fwd, "result, residuals")
            recomputed = rem(tree.tree_map(mark_saved, saved), *args)
            return result, self._unpack_pair(recomputed, rem, "result, residuals")[1]

        self.defvjp(run_forward, bwd)

    def _list_rules(self) -> Sequence[Function | None]:
        return [self.fwd, self.bwd]

    def _compute_jvp(
        self, call: _CustomCall, primals: Sequence[Array], tangents: Sequence[Tangent]
    ) -> _JVPResult:
        if self.fwd is None or self.bwd is None:
            message = f"No VJP rule is defined for {self.description}."
            raise make_error(AttributeError, message, fix="Give it one with defvjp.")
        rule_inputs: Sequence[Any] = primals
        if self.symbolic_zeros:
            rule_inputs = [CustomVJPPrimal(x, dx is not None) for x, dx in zip(primals, tangents)]
        result = self.fwd(*call.merge_arguments(call.in_tree.unflatten(rule_inputs)))
        value, saved = self._unpack_pair(result, self.fwd, "result, residuals")
        outs, bwd, captured = call.validate_outputs(value, self.fwd), self.bwd, call.captured
        leaves, saved_tree = tree.flatten(saved)
        is_array = [isinstance(x, Array) for x in leaves]
        static, arrays = partition(is_array, leaves)
        call.check_no_captured_tracers(arrays)
        in_types, out_types = [x.aval for x in primals], [y.aval for y in outs]

        def apply_bwd(residuals: Sequence[Array], cts: Sequence[Tangent]) -> Any:
            def run_rule() -> list[Tangent]:
                saved = saved_tree.unflatten(merge(is_array, static, residuals[len(captured) :]))
                ct = call.out_tree.unflatten(map(self._instantiate_tangent, cts, out_types))
                return self._validate_cotangents(call, bwd(*call.nondiff_args, saved, ct), in_types)

            return call_with_substitution(captured, residuals, run_rule, self.description)

        return outs, make_custom_vjp_tangents(
            self.description, apply_bwd, [*captured, *arrays], primals, tangents, outs
        )

    def _validate_cotangents(
        self, call: _CustomCall, result: Any, types: Sequence[ArrayType]
    ) -> list[Tangent]:
        """Return the validated leaves of `result`, the output of `bwd`."""
        assert self.bwd is not None
        rule = f"The rule {get_function_name(self.bwd)} of {self.description}"
        result = tuple(result) if type(result) is list else result
        leaves = tree.broadcast_prefix(result, call.in_tree, is_zero)
        if leaves is None or sum(not is_zero(ct) for ct in leaves) != sum(
            not is_zero(ct) for ct in tree.leaves(result, is_zero)
        ) or not isinstance(result, tuple):  # fmt: skip
            raise make_error(
                TypeError,
                f"{rule} must return a tuple with a cotangent for each argument.",
                ("the arguments", call.in_tree.format_structure()[:300]),
                ("it returned", tree.structure(result).format_structure()[:300]),
                fix=_suggest_cotangents([name for name, _ in call.list_named_arguments()], result),
            )
        cts = list(map(_as_tangent, leaves, types))
        leaf_count = len(tree.leaves(result, is_zero))  # One zero may stand for a whole subtree.
        for i, (leaf, converted, aval) in enumerate(zip(leaves, cts, types)):
            ct = leaf if isinstance(leaf, SymbolicZero) and leaf_count == len(types) else converted
            if ct is not None and ct.shape != aval.shape:
                name = list_named_leaves(call.list_named_arguments())[i][0]
                message = f"{rule} gave a cotangent {ct.aval} for `{name}`, which is {aval}."
                raise make_error(
                    ValueError, message, fix="Sum it over the axes that were broadcast."
                )
        return [None if ct is None or ct.dtype == dtypes.float0 else convert_to_aval(ct, aval)
                for ct, aval in zip(cts, types)]  # fmt: skip


def _suggest_cotangents(argument_names: Sequence[str], result: Any) -> str:
    """Return the fix for a backward rule whose `result` does not match its arguments."""
    names = [f"`{name}`" for name in argument_names]
    count = len(result) if isinstance(result, tuple) else 1
    if count < len(names):
        missing = ", ".join(names[count:])
        return f"It returns no cotangent for {missing}. None stands for a zero."
    if len(names) == 1 and (count > 1 or not isinstance(result, tuple)):
        return "For one argument, write `return (ct,)`."
    if count > len(names):
        return f"Return one for each of {', '.join(names)} only. nondiff_argnums get none."
    return "Each cotangent needs the pytree structure of its argument. None stands for a zero."


def custom_gradient(fun: Function) -> Function:
    """Make a `custom_vjp` from `fun`, which returns its result and its VJP function.

    The VJP function takes the cotangent of the result, and returns those of the arguments.
    """

    def apply_forward(*args: PyTree) -> tuple[PyTree, Partial]:
        result, backward = fun(*args)
        leaves, out_tree = tree.flatten(result)
        flat = FlattenedFunction(backward, tree.make_tuple_treedef([out_tree]), custom.description)
        types = [as_array(y).aval.to_tangent_aval() for y in leaves]
        graph, captured = trace_graph(flat, types, custom.description)

        def apply_backward(captured: Sequence[Array], ct: PyTree) -> PyTree:
            cts = flat.out_tree.unflatten(graph(*captured, *tree.leaves(ct)))
            is_single_cotangent = len(args) == 1 and flat.out_tree == tree.structure(args[0])
            return (cts,) if is_single_cotangent else cts

        return result, Partial(apply_backward, captured)

    custom = custom_vjp(wraps_function(fun)(lambda *args: fun(*args)[0]))
    custom.defvjp(apply_forward, lambda apply_backward, ct: apply_backward(ct))
    return custom
