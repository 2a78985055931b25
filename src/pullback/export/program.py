"""A flat function of arrays in its stored form: one graph template per range of sizes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pullback.core.array import Concrete, Values
from pullback.core.errors import make_error
from pullback.core.graph import Graph
from pullback.core.types import Shape, ShapeDtypeStruct, UnknownSize
from pullback.export import polymorphism, templates
from pullback.export.graph_codec import GraphReader, GraphWriter
from pullback.export.legalization import legalize_graph
from pullback.export.operand_rules import have_types
from pullback.export.schema import (
    DTYPE,
    TEXT,
    FormatError,
    Json,
    read_fields,
    read_instance,
    read_integer,
    read_items,
    require,
)
from pullback.export.templates import Sizes

type GraphFactory = Callable[[Sizes], tuple[Graph, list[Concrete]]]
"""Maps the sizes of the symbolic dimensions to a graph and the values of its leading inputs."""

_MAX_SIZE = 2**47
_VERIFIED_SIZE = 200
"""The index in each range of the size that loading verifies. Smaller sizes may have own cases."""


class Program:
    """A verified `document`, whose arrays are in `tensors`."""

    def __init__(self, document: Json, tensors: Mapping[str, Values]) -> None:
        self.document, self.tensors, self._reader = document, tensors, GraphReader(tensors)
        names, cases = read_fields(document, "dimensions", "cases")
        self.dimension_names = [TEXT.read(x) for x in read_instance(names, list)]
        require(len(names) <= templates.MAX_DIMENSIONS, "there are too many symbolic dimensions")
        require(read_instance(cases, list), "a function has no case")
        self._ranges = [self._read_ranges(x) for x in cases]
        arities = set()
        for case, ranges in zip(cases, self._ranges):
            # A template is verified again for the sizes of each call.
            graph, captured = self._read_case(case, tuple(x[:_VERIFIED_SIZE][-1] for x in ranges))
            arities.add((len(graph.inputs) - len(captured), len(graph.outputs)))
        require(len(arities) == 1, "the cases of a function differ in their input or output count")
        general_graph = cases[-1]["graph"]
        self.in_specs = self._read_specs(general_graph["input_types"][len(captured) :])
        self.out_specs = self._read_specs(general_graph["output_types"])
        input_sizes = {size for x in self.in_specs for size in x.shape}
        require(input_sizes >= set(map(UnknownSize, names)), "a dimension is in no input's shape")

    @staticmethod
    def from_graphs(make_graph: GraphFactory, dimensions: Sequence[UnknownSize]) -> "Program":
        writer = GraphWriter()

        def write_sample(sizes: Sizes) -> Json:
            graph, captured = make_graph(sizes)
            return {
                "constants": list(map(writer.write_array, captured)),
                "graph": writer.write_graph(legalize_graph(graph)),
            }

        cases = polymorphism.find_cases(write_sample, dimensions)
        tensors = {name: writer.tensors[name] for name in _list_tensor_names(cases)}
        return Program({"dimensions": [x.name for x in dimensions], "cases": cases}, tensors)

    def _read_ranges(self, case: Json) -> list[range]:
        ranges = []
        bounds = read_fields(case, "ranges", "constants", "graph")[0]
        for pair in read_items(bounds, len(self.dimension_names)):
            low, high = read_items(pair, 2)
            low = read_integer(low, 1, _MAX_SIZE)
            ranges.append(range(low, read_integer(high, low, _MAX_SIZE) + 1))
        return ranges

    def _read_case(self, case: Json, sizes: Sizes) -> tuple[Graph, list[Concrete]]:
        case = templates.instantiate(case, sizes) if sizes else case
        graph = self._reader.read_graph(case["graph"])
        captured = list(map(self._reader.read_array, read_instance(case["constants"], list)))
        leading_types = graph.in_types[: len(captured)]
        require(
            have_types([x.aval for x in captured], leading_types), "a constant has another type"
        )
        return graph, [Concrete(aval, x.values) for x, aval in zip(captured, leading_types)]

    def _read_specs(self, types: Json) -> tuple[ShapeDtypeStruct, ...]:
        def read_size(size: Json) -> Any:
            if type(size) is int:
                return size
            text = templates.format_polynomial(size["polynomial"], self.dimension_names)
            if text not in self.dimension_names:
                return UnknownSize(text)
            bounds = self._ranges[-1][self.dimension_names.index(text)]
            return UnknownSize(text, bounds[0], bounds[-1])

        specs = []
        for x in types:
            require(type(x["shape"]) is list and type(x["dtype"]) is str, "a type is a template")
            spec = ShapeDtypeStruct(list(map(read_size, x["shape"])), bool, weak_type=x["weak"])
            spec.dtype = DTYPE.read(x["dtype"])  # The constructor might narrow it.
            specs.append(spec)
        return tuple(specs)

    def infer_sizes(self, shapes: Sequence[Shape]) -> Sizes:
        """Return the size of each dimension where it first occurs in the input `shapes`."""
        sizes: dict[Any, int] = {}
        for spec, shape in zip(self.in_specs, shapes):
            for dimension, size in zip(spec.shape, shape):
                sizes.setdefault(dimension, size)
        return tuple(sizes[UnknownSize(name)] for name in self.dimension_names)

    def instantiate(self, sizes: Sizes) -> tuple[Graph, list[Concrete]]:
        """Return the graph for `sizes`, and the values of its leading inputs."""
        for case, ranges in zip(self.document["cases"], self._ranges):
            if all(size in x for size, x in zip(sizes, ranges)):
                try:
                    return self._read_case(case, sizes)
                except FormatError as error:
                    message = f"The exported graph is invalid for the sizes {sizes}: {error}."
                    raise make_error(ValueError, message) from None
        details = [
            (f"`{name}`", f"is {size}", f"exported for {x[0]} to {x[-1]}")
            for name, size, x in zip(self.dimension_names, sizes, self._ranges[-1])
        ]
        raise make_error(ValueError, "A symbolic dimension is out of range.", *details)


def _list_tensor_names(value: Json) -> list[str]:
    if type(value) is dict and "tensor" in value:
        return [value["tensor"]]
    children = value.values() if type(value) is dict else value if type(value) is list else ()
    return [name for child in children for name in _list_tensor_names(child)]
