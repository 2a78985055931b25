"""Gradient checkpointing, and inspection of the residuals that reverse mode saves."""

from typing import Any

from pullback import checkpoint_policies
from pullback.core import tree
from pullback.core.array import get_aval
from pullback.core.staging import trace_graph
from pullback.transforms.arguments import (
    Function,
    describe_transform,
    list_named_arguments,
    list_named_leaves,
)
from pullback.transforms.checkpoint import checkpoint, checkpoint_name
from pullback.transforms.derivatives import vjp

__all__ = ["checkpoint", "checkpoint_name", "checkpoint_policies", "print_saved_residuals", "remat"]

remat = checkpoint


def print_saved_residuals(f: Function, *args: Any, **kwargs: Any) -> None:
    """Print the type and the origin of each array that differentiating `f` would keep."""
    leaves, in_tree = tree.flatten((args, kwargs))

    def call_flat(*leaves: Any) -> Any:
        args, kwargs = in_tree.unflatten(leaves)
        return f(*args, **kwargs)

    get_residuals = lambda *leaves: tree.leaves(vjp(call_flat, *leaves)[1])
    description = describe_transform("print_saved_residuals", f)
    graph, captured = trace_graph(get_residuals, list(map(get_aval, leaves)), description)
    names = [name for name, _ in list_named_leaves(list_named_arguments(f, args, kwargs))]
    origins: dict[Any, str] = {
        x: f"the argument {name}" for x, name in zip(graph.inputs[len(captured) :], names)
    }
    for node in graph.nodes:
        label = node.primitive.parameters().get("label")
        producer = f"the value named {label!r}" if label else node.primitive.name
        origins |= dict.fromkeys(node.outputs, f"{producer} at {node.source}")
    for x in graph.outputs:
        print(f"{x.aval} from {origins.get(x, 'a constant')}")
