"""Graph, the compiler's first IR: a sequence of primitive applications in SSA form."""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import Any, Concatenate

from pullback.core import hooks
from pullback.core.array import Array, Concrete
from pullback.core.deletion import share_storage
from pullback.core.primitive import Primitive
from pullback.core.settings import active
from pullback.core.source_info import Source, inherited
from pullback.core.tracing import GraphFunction, source_info_scope, tracing
from pullback.core.types import ArrayType


class Var:
    """A variable. It equals only itself."""

    __slots__ = ("aval",)

    def __init__(self, aval: ArrayType) -> None:
        self.aval = aval


class Literal:
    """A scalar constant, compiled into the code. Literals with the same bits are equal."""

    __slots__ = ("array", "aval", "key")

    def __init__(self, array: Concrete) -> None:
        # `array` may be donated later, so this is another object.
        self.array, self.aval = Concrete(array.aval, array.values), array.aval
        self.key = array.aval, array.values.tobytes()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Literal) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)


type Atom = Var | Literal


@dataclass(slots=True, eq=False)
class Node:
    """One application of a primitive."""

    primitive: Primitive
    inputs: Sequence[Atom]
    outputs: Sequence[Var]
    source: Source | None = None

    @property
    def in_types(self) -> list[ArrayType]:
        return [x.aval for x in self.inputs]


class Graph:
    """A function with no free variables: arrays that it captured are its first inputs.

    Graphs are immutable, and equal if they have the same structure.
    """

    def __init__(
        self, inputs: Sequence[Var], nodes: Sequence[Node], outputs: Sequence[Atom]
    ) -> None:
        self.inputs, self.nodes, self.outputs = tuple(inputs), tuple(nodes), tuple(outputs)
        self.derived_cache: dict[Hashable, Any] = {}

    @property
    def in_types(self) -> list[ArrayType]:
        return [var.aval for var in self.inputs]

    @property
    def out_types(self) -> list[ArrayType]:
        return [atom.aval for atom in self.outputs]

    @functools.cached_property
    def effectful(self) -> bool:
        return any(node.primitive.effectful for node in self.nodes)

    @functools.cached_property
    def is_pure_first_order(self) -> bool:
        return all(node.primitive.is_pure_first_order for node in self.nodes)

    @functools.cached_property
    def eager_function(self) -> GraphFunction:
        """A function from `Concrete` inputs to outputs. Call it in `IGNORE_FP_ERRORS`."""
        return hooks.make_graph_function(self)

    def list_all_nodes(self) -> list[Node]:
        """Return the nodes of this graph and of its distinct subgraphs, recursively."""
        nodes, seen = list(self.nodes), set()
        for node in nodes:
            for graph in node.primitive.subgraphs() if node.primitive.subgraph_fields else ():
                if id(graph) not in seen:
                    seen.add(id(graph))
                    nodes += graph.nodes
        return nodes

    def find_largest_type(self) -> ArrayType | None:
        """Return the type of the largest computed array, for out-of-memory errors."""
        types = [var.aval for node in self.list_all_nodes() for var in node.outputs]
        return max(types, key=lambda aval: aval.nbytes, default=None)

    def uses_axis(self, name: Hashable) -> bool:
        return any(node.primitive.uses_axis(name) for node in self.nodes)

    def __call__(self, *args: Array) -> list[Array]:
        """Apply the nodes in the current trace."""
        return tracing.trace.apply_graph(self, args)

    def interpret(
        self,
        args: Sequence[Array],
        apply: Callable[[Node, list[Array]], Sequence[Array]],
        use_node_sources: bool = True,
    ) -> list[Array]:
        """Return the outputs for `args`, evaluating each node with `apply(node, operands)`."""
        env = dict(zip(self.inputs, args, strict=True))
        with source_info_scope():
            for node, dead in zip(self.nodes, self.last_uses):
                if use_node_sources:
                    inherited.source = node.source
                operands = []
                for x in node.inputs:
                    operands.append(env[x] if isinstance(x, Var) else x.array)
                if len(node.outputs) == 1:
                    env[node.outputs[0]] = apply(node, operands)[0]
                else:
                    env.update(zip(node.outputs, apply(node, operands)))
                for var in dead:
                    del env[var]
        # A caller may donate a result, so it does not get a literal's own object.
        return [env[x] if isinstance(x, Var) else share_storage(x.array) for x in self.outputs]

    def inline(self, inputs: Sequence[Atom], outputs: Sequence[Var]) -> list[Node]:
        """Return the nodes, reading `inputs` and defining `outputs`, for use in another graph.

        Each output of this graph must be defined by one of its nodes, and occur once.
        """
        pairs = zip([*self.inputs, *self.outputs], [*inputs, *outputs], strict=True)
        return copy_nodes(self.nodes, dict(pairs))

    @functools.cached_property
    def last_uses(self) -> list[tuple[Var, ...]]:
        """For each node, the variables that nothing reads after it."""
        used_later: set[Atom] = set(self.outputs)
        dead_vars = []
        for node in reversed(self.nodes):
            dead: tuple[Var, ...] = ()
            for x in node.inputs:
                if type(x) is Var and x not in used_later:
                    used_later.add(x)
                    dead += (x,)
            dead_vars.append(dead)
        return dead_vars[::-1]

    @functools.cached_property
    def _structure(self) -> tuple[int, Hashable]:
        variables = [*self.inputs, *(var for node in self.nodes for var in node.outputs)]
        var_indices: dict[Atom, int] = {var: index for index, var in enumerate(variables)}
        nodes = tuple((n.primitive, *map(var_indices.get, n.inputs, n.inputs)) for n in self.nodes)
        structure = tuple(self.in_types), nodes, *map(var_indices.get, self.outputs, self.outputs)
        return hash(structure), structure

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Graph) and self._structure == other._structure)

    def __hash__(self) -> int:
        return self._structure[0]

    def __repr__(self) -> str:
        return "\n".join(_format_lines(self, {}))


def memoize_on_graph[**P, T](
    derive: Callable[Concatenate[Graph, P], T],
) -> Callable[Concatenate[Graph, P], T]:
    """Cache the results of `derive` on its graph argument, for the lifetime of that graph."""

    @functools.wraps(derive)
    def call_cached(graph: Graph, /, *args: P.args, **kwargs: P.kwargs) -> T:
        key = derive, args, tuple(kwargs.items()), active.settings
        if key not in graph.derived_cache:
            graph.derived_cache[key] = derive(graph, *args, **kwargs)
        return graph.derived_cache[key]  # type: ignore[no-any-return]

    return call_cached


def copy_nodes(
    nodes: Sequence[Node], atoms: dict[Any, Any], source: Source | EllipsisType | None = ...
) -> list[Node]:
    """Return `nodes` with their variables renamed by `atoms`, and at `source` if it is given.

    Each result that `atoms` lacks gets a new variable, which is added to `atoms`.
    """
    copies = []
    for node in nodes:
        inputs, outputs = [], []
        for x in node.inputs:
            inputs.append(atoms[x] if type(x) is Var else x)
        for y in node.outputs:
            if y not in atoms:
                atoms[y] = Var(y.aval)
            outputs.append(atoms[y])
        location = node.source if source is ... else source
        copies.append(Node(node.primitive, inputs, outputs, location))
    return copies


def find_live_nodes(nodes: Sequence[Node], outputs: Sequence[Atom]) -> tuple[list[Node], set[Atom]]:
    """Return the nodes that `outputs` or an effect needs, and the set of live atoms."""
    live, reversed_nodes = set(outputs), []
    for node in reversed(nodes):
        if not live.isdisjoint(node.outputs) or node.primitive.effectful:
            if type(node.primitive).prune is not Primitive.prune:
                node = node.primitive.prune(node, [var in live for var in node.outputs])
            reversed_nodes.append(node)
            live.update(node.inputs)
    return reversed_nodes[::-1], live


@memoize_on_graph
def prune_graph(graph: Graph, used: tuple[bool, ...]) -> tuple[Graph, list[bool]]:
    """Return `graph` with only the `used` outputs and no dead code, and a live flag per input."""
    outputs = [atom for atom, keep in zip(graph.outputs, used, strict=True) if keep]
    nodes, live = find_live_nodes(graph.nodes, outputs)
    return Graph(graph.inputs, nodes, outputs), [var in live for var in graph.inputs]


def filter_inputs(graph: Graph, keep: Sequence[bool]) -> Graph:
    """Return `graph` with only the inputs flagged in `keep`. The others must be unused."""
    return Graph(
        [x for x, is_kept in zip(graph.inputs, keep) if is_kept], graph.nodes, graph.outputs
    )


def _format_lines(graph: Graph, names: dict[Var, str]) -> Iterator[str]:
    def format_declarations(variables: Sequence[Var]) -> str:
        return ", ".join(f"{names.setdefault(x, f'v{len(names)}')}: {x.aval}" for x in variables)

    def format_atoms(atoms: Sequence[Atom]) -> str:
        return ", ".join(names[x] if isinstance(x, Var) else str(x.array) for x in atoms)

    yield f"graph({format_declarations(graph.inputs)}):"
    for node in graph.nodes:
        primitive = node.primitive
        items = [f"{name}={value}" for name, value in primitive.parameters().items()]
        parameters = f"[{', '.join(items)}]" if items else ""
        yield (
            f"  {format_declarations(node.outputs)} = "
            f"{primitive.name}{parameters}({format_atoms(node.inputs)})"
        )
        for body in primitive.subgraphs():
            yield from ("    " + line for line in _format_lines(body, names))
    yield f"  return {format_atoms(graph.outputs)}"
