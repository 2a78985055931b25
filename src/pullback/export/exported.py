"""`export`, `Exported` and `deserialize`."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pullback.control.custom_derivatives import (
    CustomDerivative,
    convert_to_aval,
    make_custom_vjp_tangents,
)
from pullback.core import dtypes, settings, tree
from pullback.core.array import Array, Concrete
from pullback.core.errors import make_error
from pullback.core.graph import Graph
from pullback.core.primitive import Tangent
from pullback.core.tracing import EAGER, use_trace
from pullback.core.tree import PyTreeDef
from pullback.core.tuples import remove_items
from pullback.core.types import ShapeDtypeStruct, UnknownSize, as_integer
from pullback.export import container, tree_codec
from pullback.export.program import GraphFactory, Program
from pullback.export.schema import (
    TEXT,
    FormatError,
    Json,
    make_tuple_codec,
    read_fields,
    read_instance,
    read_items,
    require,
)
from pullback.export.templates import Sizes
from pullback.primitives.shapes import instantiate_zeros
from pullback.transforms.arguments import as_arrays, list_named_arguments, list_named_leaves
from pullback.transforms.derivatives import vjp
from pullback.transforms.jit import Jitted
from pullback.transforms.specialization import Arguments

_PLATFORMS = "cpu", "cuda"
_MAX_VJP_ORDER = 16


@dataclass(frozen=True)
class Signature:
    """The structure and the names of a function's arguments and results."""

    name: str
    in_tree: PyTreeDef
    out_tree: PyTreeDef
    input_names: Sequence[str]

    @property
    def output_names(self) -> list[str]:
        result = self.out_tree.unflatten(object() for _ in range(self.out_tree.num_leaves))
        return [name for name, _ in list_named_leaves([("result", result)])]

    def derive_vjp(self) -> "Signature":
        """Return the flat signature from (*inputs, *output cotangents) to input cotangents."""
        names = [*self.input_names, *(f"cotangent of {x}" for x in self.output_names)]
        in_tree = tree.structure(((0,) * len(names), {}))
        return Signature(
            f"vjp({self.name})", in_tree, tree.structure((0,) * len(self.input_names)), names
        )


class Exported:
    """A traced function that needs no Python source. `export` and `deserialize` create it."""

    calling_convention_version = container.FORMAT_VERSION
    nr_devices = 1

    def __init__(
        self, signature: Signature, program: Program, platforms: Sequence[str],
        make_vjp: Callable[[], "Exported"] | None,
    ) -> None:  # fmt: skip
        self.signature, self.program, self.platforms = signature, program, tuple(platforms)
        self.fun_name, self.in_tree, self.out_tree = (
            signature.name, signature.in_tree, signature.out_tree,
        )  # fmt: skip
        self.in_avals, self.out_avals = program.in_specs, program.out_specs
        self._make_vjp = make_vjp and functools.cache(make_vjp)
        self._call_flat = Jitted(self._bind_graph)
        self._call_flat.description = f"jit({self.fun_name})"

    def __repr__(self) -> str:
        return f"Exported({self.fun_name}, in_avals={self.in_avals}, out_avals={self.out_avals})"

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the function, compiled for the device of its arguments, without its static ones."""
        leaves, structure = tree.flatten((args, kwargs))
        description = f"The exported {self.fun_name}"
        if structure != self.in_tree and (
            reason := tree.describe_difference(self.in_tree, structure)
        ):
            message = f"{description} takes other (args, kwargs): {reason}."
            raise make_error(
                ValueError, message, fix=f"It takes {self.in_tree.format_structure()}."
            )
        arrays = as_arrays(leaves, description, lambda: zip(self.signature.input_names, leaves))
        return self.out_tree.unflatten(self._call_flat(*arrays))

    def _bind_graph(self, *args: Array) -> Sequence[Array]:
        self._check_types(args, self.in_avals)
        graph, captured = self.program.instantiate(
            self.program.infer_sizes([x.shape for x in args])
        )
        in_types, start = graph.in_types[len(captured) :], len(captured)
        self._check_types(args, in_types)

        def run_backward(primals: Sequence[Array], cts: Sequence[Tangent]) -> list[Tangent]:
            types = [x.to_tangent_aval() for x in graph.out_types]
            results = self.vjp()._call_flat(*primals, *map(instantiate_zeros, cts, types))
            return [*[None] * start, *[x if dtypes.is_inexact(x.dtype) else None for x in results]]

        def apply_jvp_rule(primals: Sequence[Array], tangents: Sequence[Tangent]) -> Any:
            self.vjp()  # Raises if there is none.
            outs, description = op.bind(*primals), f"the exported {self.fun_name}"
            return outs, make_custom_vjp_tangents(
                description, run_backward, primals[start:], primals, tangents, outs
            )

        op = CustomDerivative(graph, apply_jvp_rule, function_name=self.fun_name)
        return op.bind(*captured, *map(convert_to_aval, args, in_types))

    def _check_types(self, args: Sequence[Array], expected_types: Sequence[Any]) -> None:
        for index, (x, expected) in enumerate(zip(args, expected_types)):
            pairs = zip(expected.shape, x.shape)
            has_sizes = all(m == n or isinstance(m, UnknownSize) for m, n in pairs)
            if not (has_sizes and (x.ndim, x.dtype) == (expected.ndim, expected.dtype)):
                spec, name = self.in_avals[index], self.signature.input_names[index]
                shape = ",".join(map(str, spec.shape))
                here = (
                    f", which is {expected} here" if spec.unknown and expected is not spec else ""
                )
                raise make_error(
                    ValueError,
                    f"The exported {self.fun_name} takes `{name}` as "
                    f"{dtypes.get_short_name(spec.dtype)}[{shape}]{here}, but got {x.aval}.",
                )

    def has_vjp(self) -> bool:
        return self._make_vjp is not None

    def vjp(self) -> "Exported":
        """Return the flat function from (*inputs, *output cotangents) to the inputs' cotangents."""
        if self._make_vjp is None:
            raise make_error(
                ValueError, f"No VJP is available for the exported {self.fun_name}.",
                fix="Serialize it with a higher vjp_order: 1 for grad, 2 for grad of grad.",
            )  # fmt: skip
        return self._make_vjp()

    def serialize(self, vjp_order: int = 0) -> bytearray:
        """Return the contents of a file, with the derivatives up to `vjp_order`."""
        if not 0 <= as_integer(vjp_order) <= _MAX_VJP_ORDER:
            message = f"vjp_order must be from 0 to {_MAX_VJP_ORDER}, but got {vjp_order}."
            raise make_error(ValueError, message)
        functions = [self]
        for _ in range(vjp_order):
            functions.append(functions[-1].vjp())
        document = {
            "name": self.fun_name,
            "platforms": list(self.platforms),
            "in_tree": tree_codec.write_tree(self.in_tree),
            "out_tree": tree_codec.write_tree(self.out_tree),
            "input_names": list(self.signature.input_names),
            "programs": [x.program.document for x in functions],
        }
        tensors = {name: data for x in functions for name, data in x.program.tensors.items()}
        return container.write_container(document, tensors)


def deserialize(blob: bytes | bytearray | memoryview) -> Exported:
    """Load the result of `Exported.serialize`. It verifies the graphs, and runs nothing."""
    if not isinstance(blob, bytes | bytearray | memoryview):
        message = f"deserialize takes the contents of a file, but got a {type(blob).__name__}."
        raise make_error(TypeError, message, fix="Pass Path(path).read_bytes().")
    try:
        return _read_exported(*container.read_container(bytes(blob)))
    except (FormatError, RecursionError) as error:
        reason = error if isinstance(error, FormatError) else "its JSON is nested too deeply"
        raise make_error(
            ValueError, f"Cannot load the file as an exported function: {reason}.",
            fix="Pass the unmodified bytes that pullback's Exported.serialize returned.",
        ) from None  # fmt: skip


def _read_exported(document: Json, tensors: Any) -> Exported:
    name, platforms, in_tree, out_tree, input_names, programs = read_fields(
        document, "name", "platforms", "in_tree", "out_tree", "input_names", "programs"
    )
    in_tree, out_tree = tree_codec.read_tree(in_tree), tree_codec.read_tree(out_tree)
    is_pair = in_tree.spec.type is tuple and [x.spec.type for x in in_tree.children()] == [
        tuple,
        dict,
    ]
    require(is_pair, "`in_tree` is not a pair of a tuple and a dict")
    keywords = in_tree.children()[1].spec.entries()
    require(all(type(x) is str for x in keywords), "a keyword in `in_tree` is not a string")
    input_names = list(map(TEXT.read, read_items(input_names, in_tree.num_leaves)))
    signature = Signature(TEXT.read(name), in_tree, out_tree, input_names)
    platforms = make_tuple_codec(TEXT).read(platforms)
    require(1 <= len(read_instance(programs, list)) <= _MAX_VJP_ORDER + 1, "there is no program")
    chain: list[tuple[Signature, Program]] = []
    for value in programs:
        program, signature = Program(value, tensors), signature.derive_vjp() if chain else signature
        counts = signature.in_tree.num_leaves, signature.out_tree.num_leaves
        is_consistent = (len(program.in_specs), len(program.out_specs)) == counts
        require(is_consistent, "a graph's inputs or outputs differ from the pytrees")
        require(not chain or _is_vjp_of(program, chain[-1][1]), "a VJP has inconsistent types")
        chain.append((signature, program))

    def make_exported(order: int) -> Exported:
        make_vjp = functools.partial(make_exported, order + 1) if order + 1 < len(chain) else None
        return Exported(*chain[order], platforms, make_vjp)

    return make_exported(0)


def _is_vjp_of(program: Program, primal: Program) -> bool:
    def list_types(specs: Sequence[ShapeDtypeStruct], is_tangent: bool = False) -> list[Any]:
        return [(x.shape, dtypes.to_tangent(x.dtype) if is_tangent else x.dtype) for x in specs]

    inputs = list_types(primal.in_specs) + list_types(primal.out_specs, True)
    outputs = list_types(primal.in_specs, True)
    return (list_types(program.in_specs), list_types(program.out_specs)) == (inputs, outputs)


def default_export_platform() -> str:
    return "cpu"


def export(
    fun_jit: Jitted, *, platforms: Sequence[str] | None = None, disabled_checks: Sequence[Any] = ()
) -> Callable[..., Exported]:
    """Return a function that traces `fun_jit` for its arguments, and returns an `Exported`.

    An argument is an array or a `ShapeDtypeStruct`, whose shape may be a `symbolic_shape`. The
    graph is the same for all `platforms`, and has none of the checks of `disabled_checks`.

    >>> exported = export(jit(lambda x: x * 2))(pnp.zeros(3))
    >>> deserialize(exported.serialize()).call(pnp.arange(3.0)).tolist()
    [0.0, 2.0, 4.0]
    """
    if not isinstance(fun_jit, Jitted):
        message = f"export takes the result of jit, but got a {type(fun_jit).__name__}."
        raise make_error(ValueError, message, fix="Write export(jit(f)).")
    names = [default_export_platform()] if platforms is None else list(platforms)
    if not names or not set(names) <= set(_PLATFORMS):
        message = f"platforms must be a sequence of names from {_PLATFORMS}, but got {platforms!r}."
        raise make_error(ValueError, message)
    return lambda *args, **kwargs: _export_call(Arguments(fun_jit, args, kwargs), fun_jit, names)


def _export_call(call: Arguments, function: Jitted, platforms: Sequence[str]) -> Exported:
    dimensions = _collect_dimensions(call.leaves)

    @functools.cache
    def trace_at(sizes: Sizes) -> tuple[Graph, list[Concrete]]:
        def substitute_sizes(x: Any) -> Any:
            if not (isinstance(x, ShapeDtypeStruct) and x.unknown):
                return x
            values: dict[Any, int] = dict(zip(dimensions, sizes))
            shape = [values.get(size, size) for size in x.shape]
            return ShapeDtypeStruct(shape, x.dtype, weak_type=x.weak_type)

        args, kwargs = call.tree.unflatten(map(substitute_sizes, call.leaves))
        args = [call.static.get(index, x) for index, x in enumerate(args)]
        keywords = {name: x for name, x in call.static.items() if isinstance(name, str)}
        traced = function.trace(*args, **kwargs, **keywords)
        out_trees.add(tree.structure(traced.out_info))
        if len(out_trees) > 1:
            raise make_error(ValueError, "The result's pytree depends on a symbolic dimension.")
        return traced.get_flat_graph()

    def make_signature() -> Signature:
        args, kwargs = call.tree.unflatten(object() for _ in call.leaves)
        names = [x for x, _ in list_named_leaves(list_named_arguments(function.fun, args, kwargs))]
        (out_tree,) = out_trees
        static_indices = [key for key in call.static if isinstance(key, int)]
        in_tree = tree.structure((remove_items(args, static_indices), kwargs))
        return Signature(getattr(function, "__name__", "function"), in_tree, out_tree, names)

    out_trees: set[PyTreeDef] = set()
    return _export_graphs(trace_at, dimensions, make_signature, platforms)


def _collect_dimensions(leaves: Sequence[Any]) -> list[UnknownSize]:
    """Return the symbolic dimensions of `leaves`, each with the intersection of its bounds."""
    sizes: list[Any] = [size for x in leaves if isinstance(x, ShapeDtypeStruct) for size in x.shape]
    dimensions = []
    for dimension in dict.fromkeys(x for x in sizes if isinstance(x, UnknownSize)):
        if not dimension.name.isidentifier():
            message = f"A symbolic size of an argument must be a name, but got `{dimension}`."
            raise make_error(NotImplementedError, message)
        occurrences = [x for x in sizes if x == dimension]
        maximum = min((x.maximum for x in occurrences if x.maximum is not None), default=None)
        dimensions.append(UnknownSize(dimension.name, max(x.minimum for x in occurrences), maximum))
    return dimensions


def _export_graphs(
    make_graph: GraphFactory, dimensions: Sequence[UnknownSize],
    make_signature: Callable[[], Signature], platforms: Sequence[str],
) -> Exported:  # fmt: skip
    """Export `make_graph`. Its VJP is derived on demand, from graphs with their custom rules."""
    active_settings = vars(settings.active.settings) | {"has_symbolic_sizes": bool(dimensions)}

    @functools.cache
    def make_vjp_graph(sizes: Sizes) -> tuple[Graph, list[Concrete]]:
        graph, captured = make_graph(sizes)
        in_types = graph.in_types[len(captured) :]

        def apply_vjp(*args: Array) -> Any:
            primals, cts = args[: len(in_types)], args[len(in_types) :]
            return vjp(lambda *xs: graph(*captured, *xs), *primals)[1](list(cts))

        ct_types = [x.to_tangent_aval() for x in graph.out_types]
        return Jitted(apply_vjp).trace(*in_types, *ct_types).get_flat_graph()

    def export_vjp() -> Exported:
        with settings.override(**active_settings):
            return _export_graphs(make_vjp_graph, dimensions, signature.derive_vjp, platforms)

    with use_trace(EAGER), settings.override(**active_settings):
        program = Program.from_graphs(make_graph, dimensions)
    signature = make_signature()
    return Exported(signature, program, platforms, export_vjp)
