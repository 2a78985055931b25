"""Convert a legalized graph to JSON, and verify one as it is converted back."""

import functools
import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pullback.core import dtypes
from pullback.core.array import Concrete, Values
from pullback.core.errors import make_error
from pullback.core.graph import Atom, Graph, Literal, Node, Var
from pullback.core.primitive import Primitive
from pullback.core.staging import Constant, trace_closed
from pullback.core.static_args import Static
from pullback.core.tracing import rewrite_scope
from pullback.core.types import ArrayType
from pullback.export import schema
from pullback.export.operand_rules import have_types
from pullback.export.operations import ELEMENTWISE, GRAPH, GRAPHS, OPERATIONS
from pullback.export.schema import (
    BOOLEAN,
    DTYPE,
    SIZES,
    TEXT,
    TYPE,
    Codec,
    FormatError,
    Json,
    format_value,
    read_fields,
    read_instance,
    read_integer,
    require,
)
from pullback.primitives.elementwise import Elementwise
from pullback.primitives.special.base import CallbackFunction, FiniteDifference

_FUNCTION_NAMES = {op: name for name, (op, _) in ELEMENTWISE.items()}
_OPERATION_NAMES = {x.primitive_class: name for name, x in OPERATIONS.items()}
_MAX_DERIVATIVE_ORDER = 4
"""The cost of a finite difference is exponential in its order."""


class GraphWriter:
    """Converts graphs to JSON, and collects their arrays in `tensors`, named by content."""

    def __init__(self) -> None:
        self.tensors: dict[str, Values] = {}
        self._names: dict[int, tuple[Values, str]] = {}

    def write_array(self, x: Concrete) -> Json:
        if id(x.values) not in self._names:
            data = np.frombuffer(x.values.tobytes(), np.uint8)
            name = hashlib.sha256(data.data).hexdigest()[:32]
            self.tensors.setdefault(name, data)
            self._names[id(x.values)] = x.values, name
        return {"type": TYPE.write(x.aval), "tensor": self._names[id(x.values)][1]}

    def write_graph(self, graph: Graph) -> Json:
        variables = [*graph.inputs, *(var for node in graph.nodes for var in node.outputs)]
        indices = {var: index for index, var in enumerate(variables)}

        def write_atoms(atoms: Sequence[Atom]) -> Json:
            return [indices[x] if isinstance(x, Var) else self._write_literal(x) for x in atoms]

        nodes = []
        for node in graph.nodes:
            name, attributes = self._write_primitive(node.primitive)
            nodes.append({"op": name, "operands": write_atoms(node.inputs), **attributes})
        return {
            "input_types": list(map(TYPE.write, graph.in_types)),
            "nodes": nodes,
            "outputs": write_atoms(graph.outputs),
            "output_types": list(map(TYPE.write, graph.out_types)),
        }

    def _write_literal(self, x: Literal) -> Json:
        kind, values = dtypes.get_kind(x.aval.dtype), x.array.values
        is_number = kind in "biu" or (kind == "f" and math.isfinite(values.item()))
        if is_number and x.aval.dtype.name not in schema.SMALL_DTYPE_NAMES:
            value = float(values) if kind == "f" else int(values)
            return {"dtype": DTYPE.write(x.aval.dtype), "weak": x.aval.weak_type, "value": value}
        return self.write_array(x.array)

    def _write_primitive(self, op: Primitive) -> tuple[str, dict[str, Json]]:
        match op:
            case Constant():
                return "constant", {"array": self.write_array(op.array.value)}
            case FiniteDifference():
                indices: list[int] = []
                function: Elementwise = op
                while isinstance(function, FiniteDifference):
                    indices.insert(0, function.operand_index)
                    function = function.function
                return "derivative", {"function": _FUNCTION_NAMES[function], "indices": indices}
            case Elementwise():
                return _FUNCTION_NAMES[op], {}
        operation = OPERATIONS[name := _OPERATION_NAMES[type(op)]]
        for field in operation.list_unmapped_fields():
            if (value := getattr(op, field.name)) != field.default:
                message = f"Cannot export {op.name} with {field.name}={value!r}."
                raise make_error(NotImplementedError, message)
        return name, {
            key: self._write_attribute(codec, getattr(op, field))
            for key, (field, codec) in operation.attributes.items()
        }

    def _write_attribute(self, codec: Codec, value: Any) -> Json:
        if codec is GRAPHS:
            return list(map(self.write_graph, value))
        return self.write_graph(value) if codec is GRAPH else codec.write(value)


class GraphReader:
    """Converts JSON to graphs. It raises `FormatError` for any graph that is not well typed."""

    def __init__(self, tensors: Mapping[str, Values]) -> None:
        self.tensors = tensors
        self._checked_booleans: set[str] = set()

    def read_array(self, value: Json) -> Concrete:
        """Return a view of a tensor, so that repeated references claim no memory."""
        type_value, name = read_fields(value, "type", "tensor")
        aval, data = TYPE.read(type_value), self.tensors.get(TEXT.read(name))
        if data is None or data.nbytes != aval.nbytes:
            raise FormatError(f"there is no tensor {format_value(name)} of {aval.nbytes} bytes")
        if aval.dtype == dtypes.bool_ and name not in self._checked_booleans:
            require(data.max(initial=0) <= 1, "a boolean is neither 0 nor 1")
            self._checked_booleans.add(name)
        return Concrete(aval, np.ndarray(aval.shape, dtypes.get_storage_dtype(aval.dtype), data))

    def read_graph(self, value: Json, depth: int = 0) -> Graph:
        require(depth <= schema.MAX_DEPTH, f"graphs are nested more than {schema.MAX_DEPTH} deep")
        in_types, node_values, output_values, out_types = (
            read_instance(x, list)
            for x in read_fields(value, "input_types", "nodes", "outputs", "output_types")
        )
        variables, nodes = [Var(TYPE.read(x)) for x in in_types], []
        for index, node_value in enumerate(node_values):
            try:
                nodes.append(self._read_node(node_value, variables, depth))
            except FormatError as error:
                raise FormatError(f"node {index}: {error}") from None
            variables += nodes[-1].outputs
        outputs = [self._read_atom(x, variables) for x in output_values]
        graph = Graph(variables[: len(in_types)], nodes, outputs)
        declared = list(map(TYPE.read, out_types))
        require(have_types(graph.out_types, declared), "the outputs differ from `output_types`")
        return graph

    def _read_atom(self, value: Json, variables: Sequence[Var]) -> Atom:
        if type(value) is not dict:
            return variables[read_integer(value, 0, len(variables) - 1)]
        array = self.read_array(value) if "tensor" in value else read_scalar(value)
        require(not array.shape, "a literal is not a scalar")
        return Literal(array)

    def _read_node(self, value: Json, variables: Sequence[Var], depth: int) -> Node:
        attributes = dict(read_instance(value, dict))
        name = TEXT.read(attributes.pop("op", None))
        operands = read_instance(attributes.pop("operands", None), list)
        inputs = [self._read_atom(x, variables) for x in operands]
        types = [x.aval for x in inputs]
        op, is_valid = self._read_primitive(name, attributes, types, depth)
        if not is_valid:
            raise FormatError(f"{name} is invalid for operands {format_value(types)}")
        try:
            results = op.wrap_results(op.abstract_eval(*types))
        except (TypeError, ValueError, OverflowError) as error:
            raise FormatError(f"{name}: {str(error).splitlines()[0].rstrip('.')}") from None
        return Node(
            op, inputs, [Var(schema.make_type(x.shape, x.dtype, x.weak_type)) for x in results]
        )

    def _read_primitive(
        self, name: str, attributes: Json, types: Sequence[ArrayType], depth: int
    ) -> tuple[Primitive, bool]:
        """Return the primitive of the operation `name`, and whether it accepts `types`."""
        if name == "constant":
            return Constant(Static(self.read_array(*read_fields(attributes, "array")))), not types
        if name == "derivative":
            function_name, indices = read_fields(attributes, "function", "indices")
            function, arity = _get_function(TEXT.read(function_name))
            require(len(SIZES.read(indices)) <= _MAX_DERIVATIVE_ORDER, "the order is too high")
            for index in indices:
                function = _find_derivative(function, arity, read_integer(index, 0, arity - 1))
            return function, len(types) == arity
        if name not in OPERATIONS:
            function, arity = _get_function(name)
            read_fields(attributes)
            return function, len(types) == arity
        operation = OPERATIONS[name]
        values = read_fields(attributes, *operation.attributes)
        fields = {
            field: self._read_attribute(codec, value, depth)
            for (field, codec), value in zip(operation.attributes.values(), values)
        }
        op, count = operation.primitive_class(**fields, **operation.omitted_fields), len(types)
        expected = count if operation.operand_count is None else operation.operand_count
        has_arity = count >= -expected if expected < 0 else count == expected
        return op, has_arity and operation.is_valid(op, *types)

    def _read_attribute(self, codec: Codec, value: Json, depth: int) -> Any:
        if codec is GRAPHS:
            return tuple(self.read_graph(x, depth + 1) for x in read_instance(value, list))
        return self.read_graph(value, depth + 1) if codec is GRAPH else codec.read(value)


def read_scalar(value: Json) -> Concrete:
    """Return a literal that is written as a number. A float is rounded to its dtype."""
    dtype_value, is_weak, number = read_fields(value, "dtype", "weak", "value")
    dtype = DTYPE.read(dtype_value)
    is_number = dtypes.get_kind(dtype) in "biuf" and dtype.name not in schema.SMALL_DTYPE_NAMES
    require(is_number, f"a literal of dtype {dtype} must be a tensor")
    match dtypes.get_kind(dtype):
        case "b":
            read_integer(number, 0, 1)
        case "i" | "u":
            read_integer(number, np.iinfo(dtype).min, np.iinfo(dtype).max)
        case _:
            number = (
                number if type(number) is float else float(read_integer(number, -(2**64), 2**64))
            )
    with np.errstate(over="ignore"):
        return Concrete(ArrayType((), dtype, BOOLEAN.read(is_weak)), np.array(number, dtype))


def _get_function(name: str) -> tuple[Elementwise, int]:
    require(name in ELEMENTWISE, f"the operation {format_value(name)} is unknown")
    return ELEMENTWISE[name]


@functools.cache
def _find_derivative(function: Elementwise, arity: int, index: int) -> Elementwise:
    """Return the `FiniteDifference` that the derivative rule of operand `index` applies."""
    if isinstance(function, CallbackFunction) and (rule := function.tangents[index]):
        scalar = ArrayType((), dtypes.float64 if "f" in function.kinds else dtypes.complex128)
        with rewrite_scope():
            graph = trace_closed(lambda *xs: [rule(*xs)], [scalar] * (arity + 2))
        for op in (node.primitive for node in graph.list_all_nodes()):
            if isinstance(op, FiniteDifference) and op.function is function:
                return op
    raise FormatError(f"{function.name} has no stored derivative in operand {index}")
