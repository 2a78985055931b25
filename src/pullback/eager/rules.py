"""The rules that only eager execution needs of a primitive, and their defaults."""

from collections.abc import Callable, Sequence
from typing import Any

from pullback.core.graph import Graph, Node
from pullback.core.primitive import Primitive
from pullback.core.types import ArrayType

MAX_NUMPY_ELEMENTS = 1 << 16


class EagerRules:
    """A mixin for a `Primitive` that overrides a default of eager execution.

    Callers use `get_eager_rules`, which also covers the primitives without this mixin.
    """

    is_always_exact = False
    """The default result of `is_bit_exact`."""
    returns_contiguous_array = False
    """Whether `specialize_impl` yields row-major arrays of the result dtype, unless 0-d."""
    is_transform_only = False
    """Whether it can be replaced by `decompose` when no transform is active."""

    def _get_primitive(self) -> Primitive:
        assert isinstance(self, Primitive)
        return self

    def runs_on_numpy(self, types: Sequence[ArrayType], results: Sequence[ArrayType]) -> bool:
        """Whether to run `impl` outside `jit`. Otherwise the primitive is compiled by itself."""
        primitive = self._get_primitive()
        if type(primitive).impl is Primitive.impl:
            return False
        return not primitive.has_lowering or is_small(*types, *results)

    def is_bit_exact(self, types: Sequence[ArrayType]) -> bool:
        """Whether compiled code and `impl` give bit-identical results."""
        return self.is_always_exact

    def specialize_impl(self, *types: Any) -> Callable[..., Any]:
        """Return `impl` specialized to the operand `types`, with type-dependent work hoisted."""
        return self._get_primitive().impl

    def run_specialized_impl(self, *values: Any) -> Any:
        """Implement `impl` for a primitive that overrides `specialize_impl`."""
        return self.specialize_impl(*[ArrayType(x.shape, x.dtype) for x in values])(*values)

    def get_eager_graph(self, *types: Any) -> Graph | None:
        """Return the graph that `specialize_impl` evaluates, or None if it uses no graph."""
        return None


class _DefaultRules(EagerRules):
    def __init__(self, primitive: Primitive) -> None:
        self.primitive = primitive

    def _get_primitive(self) -> Primitive:
        return self.primitive


def get_eager_rules(primitive: Primitive) -> EagerRules:
    return primitive if isinstance(primitive, EagerRules) else _DefaultRules(primitive)


def runs_on_numpy(node: Node) -> bool:
    if node.primitive.needs_legalization(node.in_types):
        return False
    out_types = [y.aval for y in node.outputs]
    return get_eager_rules(node.primitive).runs_on_numpy(node.in_types, out_types)


def is_bit_exact(node: Node) -> bool:
    return get_eager_rules(node.primitive).is_bit_exact(node.in_types)


def is_small(*types: ArrayType, max_elements: int = MAX_NUMPY_ELEMENTS) -> bool:
    """Whether all `types` have at most `max_elements`, so that compiling is unprofitable."""
    return all(aval.size <= max_elements for aval in types)
