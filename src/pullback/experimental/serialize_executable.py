"""Serialize the result of `jit(f).lower(...).compile()`, in the format of `pullback.export`.

The bytes hold a graph and no machine code, so they load on any CPU, and loading compiles them.
"""

from typing import Any

from pullback import export
from pullback.core import tree
from pullback.core.errors import make_error
from pullback.core.tree import PyTreeDef
from pullback.transforms.aot import Compiled
from pullback.transforms.jit import Jitted

__all__ = ["deserialize_and_load", "serialize"]


def serialize(compiled: Compiled) -> tuple[bytes, PyTreeDef, PyTreeDef]:
    """Return the bytes of `compiled`, and the pytrees of its (args, kwargs) and of its result."""
    if not isinstance(compiled, Compiled):
        message = f"serialize takes a Compiled, but got a {type(compiled).__name__}."
        raise make_error(TypeError, message, fix="Pass jit(f).lower(*args).compile().")
    graph, captured = compiled.get_flat_graph()
    flat_function = Jitted(lambda *leaves: graph(*captured, *leaves))
    exported = export.export(flat_function)(*graph.in_types[len(captured) :])
    return bytes(exported.serialize()), compiled.in_tree, tree.structure(compiled.out_info)


def deserialize_and_load(
    serialized: bytes, in_tree: PyTreeDef, out_tree: PyTreeDef, backend: Any = None,
    execution_devices: Any = None,
) -> Compiled:  # fmt: skip
    """Return the `Compiled` for the results of `serialize`. It runs where its arguments are, for
    any `backend` and `execution_devices`.
    """
    exported = export.deserialize(serialized)
    counts = len(exported.in_avals), len(exported.out_avals)
    if counts != (in_tree.num_leaves, out_tree.num_leaves):
        raise make_error(
            ValueError,
            f"The executable has {counts[0]} inputs and {counts[1]} outputs, but in_tree has "
            f"{in_tree.num_leaves} leaves and out_tree has {out_tree.num_leaves}.",
        )

    def call_executable(*args: Any, **kwargs: Any) -> Any:
        return out_tree.unflatten(exported.call(*tree.leaves((args, kwargs))))

    args, kwargs = in_tree.unflatten(exported.in_avals)
    return Jitted(call_executable).lower(*args, **kwargs).compile()
