"""Static arguments, and the specialization of a function to the argument types of one call.

`jit` caches and compiles specializations. `checkpoint`, `eval_shape` and `explain` use them too.
"""

import functools
import inspect
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from pullback.backends.cpu.device import CPU
from pullback.control.call import Call
from pullback.core import allocator, hooks, tree
from pullback.core.array import Array
from pullback.core.deletion import copy_array
from pullback.core.devices import Device, Executable, move_to_device, select_device
from pullback.core.errors import make_error
from pullback.core.frozen import frozen
from pullback.core.graph import Graph
from pullback.core.options import log_compile
from pullback.core.placed_array import find_placement
from pullback.core.settings import active
from pullback.core.staging import StagingTrace
from pullback.core.static_args import compute_fingerprint
from pullback.core.tracing import EAGER, tracing
from pullback.core.tree import PyTreeDef
from pullback.core.tuples import merge, partition
from pullback.core.types import ArrayType, as_integers
from pullback.core.user_warnings import warn
from pullback.transforms.arguments import (
    FlattenedFunction,
    Function,
    as_arrays,
    check_result_values,
    describe_transform,
    list_named_arguments,
    list_named_leaves,
    list_positional_names,
)
from pullback.transforms.refs import REF_TYPES, is_ref
from pullback.transforms.variables import State, StateTrace, list_state

Argnums = int | Iterable[int] | None
Argnames = str | Iterable[str] | None


@frozen
class ArgumentSelection:
    """Some of a function's arguments, which a call may pass by position or by name."""

    keys: frozenset[int | str] = frozenset()
    negative_names: Mapping[int, str] = MappingProxyType({})
    """The parameter name of each negative position."""

    def __bool__(self) -> bool:
        return bool(self.keys)

    def select(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[int | str, Any]:
        """Return the selected arguments of a call, by non-negative position or by keyword."""
        keys = self.keys | {
            i + len(args)
            for i in self.keys
            if isinstance(i, int) and i < 0 and self.negative_names.get(i) not in kwargs
        }
        return {key: x for key, x in (*enumerate(args), *kwargs.items()) if key in keys}


class Traceable:
    """A function that `transform` traces in all but its static arguments."""

    in_shardings: Any = None
    out_shardings: Any = None

    def __init__(
        self, transform: str, fun: Function, argnums: Argnums = None, argnames: Argnames = None,
        donate_argnums: Argnums = None, donate_argnames: Argnames = None,
    ) -> None:  # fmt: skip
        self.fun, self.description = fun, describe_transform(transform, fun)
        if inspect.isgeneratorfunction(fun):
            message = (
                f"{self.description} cannot trace a generator, whose body runs after the call."
            )
            raise make_error(TypeError, message, fix="Return a list of the values that it yields.")
        self.static = resolve_selected_arguments(self.description, "static", fun, argnums, argnames)
        self.donated = resolve_selected_arguments(
            self.description, "donate", fun, donate_argnums, donate_argnames
        )
        if common := self.static.keys & self.donated.keys:
            message = f"{self.description} cannot donate {set(common)}, which it also makes static."
            raise make_error(ValueError, message, fix="A static argument has no memory to reuse.")


def _as_names(role: str, argnames: Any) -> list[str]:
    names = (
        list(argnames)
        if isinstance(argnames, Iterable) and not isinstance(argnames, str)
        else [argnames]
    )
    if not all(isinstance(name, str) for name in names):
        message = f"{role}_argnames needs strings, but got {argnames!r}."
        raise make_error(TypeError, message, fix=f"Positions go in {role}_argnums.")
    return names


def resolve_selected_arguments(
    description: str, role: str, fun: Function, argnums: Argnums, argnames: Argnames
) -> ArgumentSelection:
    """Validate `{role}_argnums` and `{role}_argnames` against the signature of `fun`.

    A position implies its name and vice versa, unless the other option is explicitly empty.
    """
    positions = set(() if argnums is None else as_integers(argnums))
    names = set(() if argnames is None else _as_names(role, argnames))
    if not positions and not names:
        return ArgumentSelection()
    try:
        parameters = list(inspect.signature(fun).parameters.values())
    except (TypeError, ValueError):
        return ArgumentSelection(frozenset(positions | names))
    for p in parameters:
        if p.name in names and p.kind in (p.POSITIONAL_ONLY, p.VAR_POSITIONAL):
            message = f"{description} has {p.name!r} in {role}_argnames, but it takes no keyword."
            raise make_error(ValueError, message, fix=f"Put its position in {role}_argnums.")
    kinds = {p.kind for p in parameters}
    positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    has_varargs = inspect.Parameter.VAR_POSITIONAL in kinds
    unknown: set[int | str] = set()
    if inspect.Parameter.VAR_KEYWORD not in kinds:
        unknown |= names - {p.name for p in parameters}
    if not has_varargs:
        unknown |= {i for i in positions if not -len(positional) <= i < len(positional)}
    if unknown:
        action = f"make {unknown} static" if role == "static" else f"{role} {unknown}"
        message = f"{description} cannot {action}: it has no such argument."
        raise make_error(
            ValueError, message, fix=f"It takes ({', '.join(p.name for p in parameters)})."
        )
    if (argnums is not None and not positions) or (argnames is not None and not names):
        return ArgumentSelection(frozenset(positions | names))
    pairs: list[tuple[int | str, ...]] = [
        (i, name) for i, name in enumerate(positional) if i in positions or name in names
    ]
    negative_names = {i: positional[i] for i in positions if i < 0 and not has_varargs}
    keys = frozenset[int | str]().union(positions, names, *pairs, negative_names.values())
    return ArgumentSelection(keys, negative_names)


class Specialization:
    """A function traced for one structure and type of arguments."""

    def __init__(
        self, description: str, graph: Graph, captured: list[Array], in_tree: PyTreeDef,
        out_tree: PyTreeDef, state: State, donated_leaves: Sequence[int] = (),
    ) -> None:  # fmt: skip
        self.description, self.graph, self.captured, self.state = (
            description,
            graph,
            captured,
            state,
        )
        self.in_tree = in_tree
        """The structure of (args, kwargs), with None for each static positional argument."""
        self.out_tree = out_tree
        self.donated_leaves = donated_leaves
        self.donated_inputs, self._unusable_donations = _select_reusable_inputs(
            graph, [len(captured) + index for index in donated_leaves]
        )
        """The indices of the inputs of `graph` that a compiled call deletes."""
        self._executables: dict[Device, Executable] = {}

    @functools.cached_property
    def flatten_args(self) -> Callable[[Any], list[Any]] | None:
        """A function that flattens the positional arguments, or None if they are all leaves.

        The function raises ValueError for a different structure.
        """
        positional = self.in_tree.children()[0]
        return None if positional.spec.is_one_level() else tree.make_exact_flattener(positional)

    def get_executable(self, device: Device) -> Executable | None:
        """Return the executable for `device`, or None if a call must be bound as a primitive."""
        settings = active.settings
        if tracing.trace is not EAGER or settings.debug_nans or settings.debug_infs:
            return None
        if device is CPU and settings.default_device:  # Its results must be committed to the CPU.
            return None
        if device not in self._executables:
            log_compile(self.description, self.graph.in_types[len(self.captured) :])
            if self._unusable_donations:
                warn(
                    f"{self.description} cannot reuse the donated {self._unusable_donations}: "
                    "no remaining result has the same shape and dtype.",
                    UserWarning,
                )
            compile_graph = functools.partial(
                device.compile_with_donation, donated_inputs=self.donated_inputs
            )
            code = hooks.listener.compile_function(self.description, self.graph, compile_graph)
            # The copies share storage, and keep the values of an array that is donated later.
            captured = move_to_device(map(copy_array, self.captured), device)
            self._executables[device] = functools.partial(code, *captured) if captured else code
        return self._executables[device]

    def select_device(self, args: Sequence[Array]) -> Device:
        return select_device([*args, *self.captured])

    def __call__(
        self, args: Sequence[Array], call_arguments: tree.PyTree, is_inlined: bool = False
    ) -> Any:
        """Run the graph on `args`, the leaves of the (args, kwargs) in `call_arguments`."""
        args = [*args, *self.state.load()]
        executable = self.get_executable(device := self.select_device(args))
        allocated_bytes = allocator.get_allocated_bytes()
        outs = (
            executable(*(args if device is CPU else move_to_device(args, device)))
            if executable
            else NotImplemented
        )
        if byte_count := allocator.get_allocated_bytes() - allocated_bytes:
            allocator.reserve(self, byte_count)  # The next call then faults in no new pages.
        if outs is NotImplemented and is_inlined and isinstance(tracing.trace, StagingTrace):
            outs = self.graph(*self.captured, *args)
        elif outs is NotImplemented:
            call = Call(self.graph, function_name=self.description.partition("(")[2][:-1])
            outs = check_result_values(call.bind(*self.captured, *args), self.description)
        return self.out_tree.spec.unflatten(self.state.store(outs, call_arguments))


class Arguments:
    """The arguments of one call, as static values and a flat list of all the other leaves."""

    def __init__(self, function: Traceable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function, self.original = function, (args, kwargs)
        self.static: dict[int | str, Any] = {}
        if function.static:
            self.static = function.static.select(args, kwargs)
            args = tuple(None if i in self.static else x for i, x in enumerate(args))
            kwargs = {name: x for name, x in kwargs.items() if name not in self.static}
        self.dynamic = args, kwargs
        self.leaves, self.tree = tree.flatten_exactly(self.dynamic)
        self.ref_indices: tuple[int, ...] = ()
        """The indices of the `leaves` that are the values of refs."""
        if not REF_TYPES.isdisjoint(map(type, self.leaves)):
            self.ref_indices = tuple(i for i, x in enumerate(self.leaves) if is_ref(x))
            self.leaves = [x.value if is_ref(x) else x for x in self.leaves]

    def list_named_arguments(self) -> list[tuple[str, Any]]:
        return list_named_arguments(self.function.fun, *self.dynamic)

    def get_argument_name(self, key: int | str) -> str:
        """Return the name of the argument at `key`, a position or a keyword."""
        if isinstance(key, str):
            return key
        return list_positional_names(self.function.fun, len(self.original[0]))[key]

    def to_arrays(self, leaves: Sequence[Any] | None = None) -> list[Array]:
        """Convert `leaves`, by default all dynamic leaves, to arrays."""
        description, fix = (
            self.function.description,
            "To treat it as a constant, list it in static_argnames.",
        )
        return as_arrays(
            self.leaves if leaves is None else leaves, description, self.list_named_arguments, fix
        )

    def make_cache_key(self, avals: Sequence[ArrayType]) -> Hashable:
        """Return the trace cache key for leaves of types `avals`."""
        static = [(key, compute_fingerprint(value)) for key, value in self.static.items()]
        for key, value in self.static.items():
            if isinstance(value, Array) or not _is_hashable(value):
                raise make_error(
                    ValueError,
                    "Non-hashable static arguments are not supported: in "
                    f"{self.function.description}, "
                    f"`{self.get_argument_name(key)}` is of type {type(value).__name__}.",
                    fix="Pass a tuple or another hashable value, or do not make it static.",
                )
        # A scalar that a tape watches is not inlined as a literal.
        watched_scalars = [tape.scalar_ids for tape in tracing.trace.tapes if tape.scalar_ids]
        context = active.settings, tracing.trace.axes, *watched_scalars
        cache_key = self.tree, self.ref_indices, *avals, *static, *context
        if hooks.infer_tracer_placement and any(placements := [*map(find_placement, self.leaves)]):
            return *cache_key, *placements
        return cache_key

    def trace(self, avals: Sequence[ArrayType]) -> Specialization:
        def call_with_static(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            trace.record_arguments((args, kwargs))
            if (in_shardings := self.function.in_shardings) is not None:
                is_static = [i in self.static for i in range(len(args))]
                dynamic_args, static_args = partition(is_static, args)
                placed_args = hooks.constrain_sharding(tuple(dynamic_args), in_shardings)
                args = tuple(merge(is_static, placed_args, static_args))
            args = tuple(self.static.get(i, x) for i, x in enumerate(args))
            keywords = {k: x for k, x in self.static.items() if isinstance(k, str)}
            result = self.function.fun(*args, **kwargs, **keywords)
            if (out_shardings := self.function.out_shardings) is not None:
                return hooks.constrain_sharding(result, out_shardings)
            return result

        def list_input_names() -> list[str]:
            names_by_id = {
                id(leaf): name
                for name, leaf in reversed(list_named_leaves(self.list_named_arguments()))
            }
            return [names_by_id.get(id(leaf), "an argument") for leaf in self.leaves]

        description = self.function.description
        flat = FlattenedFunction(call_with_static, self.tree, description)
        with (
            hooks.listener.trace_scope(description),
            StateTrace(description, list_input_names) as trace,
        ):
            trace.arguments = self.leaves
            inputs = [trace.new_argument(t, i in self.ref_indices) for i, t in enumerate(avals)]
            results = flat(*inputs)
            state, assigned = trace.collect_state()
            graph, captured = trace.finish(results + assigned)
        return Specialization(
            description,
            graph,
            captured,
            self.tree,
            flat.out_tree,
            state,
            self._list_donated_leaves(state),
        )

    def _list_donated_leaves(self, state: State) -> list[int]:
        """Return the indices of the donated leaves, except those that variables keep as values."""
        if not self.function.donated:
            return []
        args, kwargs = self.dynamic
        donated = self.function.donated.select(args, kwargs)
        variables = list_state(self.dynamic) if state.takes_variables else []
        assigned = {index for index in state.writes if isinstance(index, int)}
        kept = {id(v.value) for index, v in enumerate(variables) if index not in assigned}
        keys = [*range(len(args)), *self.tree.children()[1].spec.entries()]
        subtrees = [subtree for group in self.tree.children() for subtree in group.children()]
        leaf_keys = [
            key for key, x in zip(keys, subtrees, strict=True) for _ in range(x.num_leaves)
        ]
        return [
            index
            for index, (key, leaf) in enumerate(zip(leaf_keys, self.leaves, strict=True))
            if key in donated and id(leaf) not in kept and index not in self.ref_indices
        ]


def _select_reusable_inputs(
    graph: Graph, candidates: Sequence[int]
) -> tuple[tuple[int, ...], list[ArrayType]]:
    """Return the `candidates` that `graph` reads, at most one per result of the same type.

    Also return the types of the other candidates that it reads.
    """
    if not candidates:
        return (), []
    used = {*graph.outputs, *(x for node in graph.nodes for x in node.inputs)}
    result_counts, selected, rejected = Counter((t.shape, t.dtype) for t in graph.out_types), [], []
    for index in candidates:
        var = graph.inputs[index]
        if var in used and result_counts[var.aval.shape, var.aval.dtype]:
            result_counts[var.aval.shape, var.aval.dtype] -= 1
            selected.append(index)
        elif var in used:
            rejected.append(var.aval)
    return tuple(selected), rejected


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True
