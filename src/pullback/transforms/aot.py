"""Ahead-of-time compilation: `jit(f).trace(x).lower().compile()`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from pullback.backends.cpu.backend import BACKEND
from pullback.control.custom_derivatives import convert_to_aval
from pullback.core import tree
from pullback.core.array import Array, Concrete, as_array
from pullback.core.devices import MemoryAnalysis, to_host
from pullback.core.errors import make_error
from pullback.core.graph import Graph
from pullback.core.tree import PyTree, PyTreeDef
from pullback.core.tuples import remove_items
from pullback.core.types import ArrayType
from pullback.primitives.collectives import has_process_collective
from pullback.primitives.contraction import Contract
from pullback.primitives.reductions import Reduce
from pullback.transforms.abstract_eval import (
    ClosedGraph,
    get_result_shapes,
    make_shape_structs,
    trace_abstractly,
)
from pullback.transforms.arguments import (
    Function,
    as_arrays,
    broadcast_to_leaves,
    list_named_leaves,
)
from pullback.transforms.refs import is_ref
from pullback.transforms.specialization import Arguments, Specialization, Traceable

if TYPE_CHECKING:
    from pullback.backends.cpu.standalone.c_function import CFunction

CompilerOptions = dict[str, str | bool]


@dataclass(frozen=True, eq=False, repr=False)
class _Stage:
    """A function traced for specific argument types."""

    _function: Traceable
    _specialization: Specialization
    _static_argnums: tuple[int, ...]
    """The positions of the static arguments."""

    @property
    def _argument_types(self) -> list[ArrayType]:
        start = len(self._specialization.captured)
        return self._specialization.graph.in_types[
            start : start + self._specialization.in_tree.num_leaves
        ]

    @property
    def donate_argnums(self) -> tuple[int, ...]:
        """The indices of the donated leaves of `args_info`."""
        return tuple(self._specialization.donated_leaves)

    @property
    def args_info(self) -> PyTree:
        """(args, kwargs), without the static ones, as `ShapeDtypeStruct`s with a `donated` flag."""
        args, kwargs = make_shape_structs(self._specialization.in_tree, self._argument_types)
        donated = set(self.donate_argnums)
        for index, struct in enumerate(self._specialization.in_tree.flatten_up_to((args, kwargs))):
            struct.donated = index in donated
        return remove_items(args, self._static_argnums), kwargs

    @property
    def in_avals(self) -> PyTree:
        """Like `args_info`, with an `ArrayType` for each leaf."""
        return tree.tree_map(lambda struct: struct.aval, self.args_info)

    @property
    def out_info(self) -> PyTree:
        """The result, as `ShapeDtypeStruct`s."""
        structs, shardings = get_result_shapes(self._specialization), self._function.out_shardings
        if shardings is not None:
            description = self._function.description
            per_leaf = broadcast_to_leaves(shardings, self.out_tree, description, "out_shardings")
            for struct, sharding in zip(self.out_tree.flatten_up_to(structs), per_leaf):
                struct.sharding = sharding
        return structs

    @property
    def in_tree(self) -> PyTreeDef:
        return tree.structure(self.args_info)

    @property
    def out_tree(self) -> PyTreeDef:
        return self._specialization.out_tree

    def get_flat_graph(self) -> tuple[Graph, list[Concrete]]:
        """Return the graph, with leaves in the order of `tree.leaves`, and its leading inputs.

        Those constants include the present value of each `Variable` that the function reads.
        """
        traced, description = self._specialization, self._function.description
        if traced.state.writes:
            message = f"{description} assigns a Variable, so it cannot run without Python."
            raise make_error(ValueError, message, fix="Return the new value instead.")
        graph, constants = traced.graph, [*traced.captured, *traced.state.load()]
        if not all(isinstance(x, Concrete) for x in constants):
            message = f"{description} captures a traced array, which has no value to store."
            raise make_error(ValueError, message, fix="Pass it as an argument.")
        start, end = len(traced.captured), len(traced.captured) + traced.in_tree.num_leaves
        arguments = _sort_leaves(traced.in_tree, graph.inputs[start:end])
        inputs = [*graph.inputs[:start], *graph.inputs[end:], *arguments]
        flat_graph = Graph(inputs, graph.nodes, _sort_leaves(traced.out_tree, graph.outputs))
        return flat_graph, [to_host(x) for x in constants if isinstance(x, Concrete)]

    def as_text(self, dialect: str | None = None, *, debug_info: bool = False) -> str:
        """Return the text of the graph. JAX returns HLO here."""
        return repr(self._specialization.graph)

    def cost_analysis(self) -> dict[str, float]:
        """Return FLOP and byte counts of the unoptimized graph. A loop body is counted once."""
        graph = self._specialization.graph
        bytes_accessed = sum(aval.nbytes for aval in graph.in_types + graph.out_types)
        return {"flops": float(_count_flops(graph)), "bytes accessed": float(bytes_accessed)}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._function.description}>"


def _sort_leaves[T](structure: PyTreeDef, leaves: Sequence[T]) -> list[T]:
    """Reorder `leaves` from the insertion order of the dicts in `structure` to sorted order."""
    return [leaves[i] for i in tree.leaves(structure.unflatten(range(len(leaves))))]


def _count_flops(graph: Graph) -> int:
    flop_count = 0
    for node in graph.nodes:
        primitive = node.primitive
        if isinstance(primitive, Contract):
            flop_count += 2 * primitive.mac_count
        elif isinstance(primitive, Reduce):
            flop_count += node.inputs[0].aval.size
        elif primitive.elementwise:
            flop_count += node.outputs[0].aval.size
        flop_count += sum(map(_count_flops, primitive.subgraphs()))
    return flop_count


class Compiled(_Stage):
    """An executable for specific argument types. Call it without the static arguments."""

    def memory_analysis(self) -> MemoryAnalysis | None:
        """Return the memory that a call needs, or None on a GPU or across processes.

        Captured arrays count as arguments.
        """
        traced = self._specialization
        if traced.select_device(()).platform != "cpu" or has_process_collective(traced.graph):
            return None
        return BACKEND.analyze_memory(traced.graph, traced.donated_inputs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        description, positional = f"The compiled {self._function.description}", list(args)
        for position in self._static_argnums:
            positional.insert(position, None)
        call_arguments = tuple(positional), kwargs
        if reason := tree.describe_difference(self.in_tree, tree.structure((args, kwargs))):
            message = f"{description} was lowered for other (args, kwargs): {reason}."
            raise make_error(TypeError, message, fix="Leave the static arguments out of the call.")
        get_named_arguments = Arguments(self._function, *call_arguments).list_named_arguments
        leaves = self._specialization.in_tree.flatten_up_to(call_arguments)
        values = [x.value if is_ref(x) else x for x in leaves]
        arrays = as_arrays(values, description, get_named_arguments)
        for leaf, x, aval in zip(leaves, arrays, self._argument_types):
            if not x.aval.matches(aval):
                name = next(
                    name
                    for name, named_leaf in list_named_leaves(get_named_arguments())
                    if named_leaf is leaf
                )
                message = f"{description} was lowered for `{name}` as {aval}, but got {x.aval}."
                raise make_error(
                    TypeError, message, fix="Lower it again, or call the jit function."
                )
        return self._specialization(
            list(map(convert_to_aval, arrays, self._argument_types)), call_arguments
        )

    def get_c_function(self) -> "CFunction":
        """Return the function as a C function pointer, for ctypes, numba and SciPy.

        It takes a pointer to each leaf of the arguments and of the result, in the order of
        `tree.leaves`, and then to a workspace. It returns 0, or the status of a failed check.
        """
        from pullback.backends.cpu.standalone.c_function import CFunction

        graph, captured = self.get_flat_graph()
        return CFunction(graph, [x.values for x in captured])


class Lowered(_Stage):
    """A graph that is ready to be compiled."""

    def compile(self, compiler_options: CompilerOptions | None = None) -> Compiled:
        """Compile the graph. `compiler_options` are XLA's, and are ignored."""
        self._specialization.get_executable(self._specialization.select_device(()))
        return Compiled(**vars(self))


class Traced(_Stage):
    """A function's graph."""

    @property
    def jaxpr(self) -> ClosedGraph:
        return ClosedGraph(self._specialization.graph, self._specialization.captured)

    @property
    def effects(self) -> frozenset[str]:
        """The names of the top-level operations that run even if their results are unused."""
        primitives = (node.primitive for node in self._specialization.graph.nodes)
        return frozenset(primitive.name for primitive in primitives if primitive.effectful)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return Compiled(**vars(self))(*args, **kwargs)

    def closure_convert(self) -> tuple[list[Array], Function]:
        """Return the captured arrays, and the function with those as a new first argument."""
        traced = self._specialization

        def call_with_captured(captured: PyTree, /, *args: Any, **kwargs: Any) -> Any:
            arrays = list(map(as_array, tree.leaves(captured)))
            actual, expected = ([x.aval for x in xs] for xs in (arrays, traced.captured))
            if len(actual) != len(expected) or not all(map(ArrayType.matches, actual, expected)):
                message = f"{traced.description} captures {expected}, but got {actual}."
                raise make_error(TypeError, message)
            specialization = Specialization(
                traced.description, traced.graph, list(map(convert_to_aval, arrays, expected)),
                traced.in_tree, traced.out_tree, traced.state,
            )  # fmt: skip
            return replace(self, _specialization=specialization)(*args, **kwargs)

        return list(traced.captured), call_with_captured

    def with_consts_as_arg(self) -> tuple[list[Array], "Traced"]:
        """Like `closure_convert`, but return a `Traced` whose arguments and results are leaves."""
        captured, call_with_captured = self.closure_convert()
        structs, in_tree = tree.flatten(self.args_info)

        def call_flat(captured: Sequence[Array], *leaves: Array) -> list[Array]:
            args, kwargs = in_tree.unflatten(leaves)
            return tree.leaves(call_with_captured(captured, *args, **kwargs))

        return captured, make_traced(
            Arguments(Traceable("jit", call_flat), (captured, *structs), {})
        )

    def lower(self, *, lowering_platforms: Any = None) -> Lowered:
        return Lowered(**vars(self))


def make_traced(call: Arguments) -> Traced:
    static_argnums = tuple(key for key in call.static if isinstance(key, int))
    return Traced(call.function, trace_abstractly(call), static_argnums)
