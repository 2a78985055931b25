"""Primitives: the operations that every transform, and the compiler, has a rule for."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import Field, dataclass, fields, is_dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pullback.core.array import Array
from pullback.core.dtypes import is_storage_only
from pullback.core.errors import make_error
from pullback.core.tracing import tracing
from pullback.core.types import ArrayType

if TYPE_CHECKING:
    from pullback.core.graph import Graph, Node

type Tangent = Array | None
"""A tangent or a cotangent. None is a symbolic zero."""
type Dim = int | None
"""The index of an array's batch axis under `vmap`, or None if the array is unbatched."""


@dataclass(frozen=True)
class Axis:
    """The axis that one `vmap` maps over."""

    size: int
    name: Hashable = None


class Primitive:
    """An operation. Its parameters are its fields, and its rules are its methods.

    Subclasses are `frozen` dataclasses, so that equal operations hash alike. With
    `multiple_results`, each rule returns a sequence where it would return one result.

    The compiler takes the first of these that a primitive has: a kernel of its own, `decompose`,
    `lower`, or else a call back to `impl`.
    """

    multiple_results = False
    propagates_masks = False
    """Whether it defines `transpose_masked`, which takes masked cotangents, instead of
    `transpose`.
    """
    elementwise = False
    """Each element of the result depends on the same element of the broadcast operands alone."""
    is_normalization = False
    """Whether it decomposes into elementwise operations and reductions, and keeps the shape."""
    has_batch_axes = False
    """Whether all operands and results share leading batch axes, as stacks of matrices do."""
    is_arithmetic = False
    """Whether it computes with its operands' values, rather than moving or converting them."""
    subgraph_fields: ClassVar[tuple[str, ...]] = ()
    """The names of the fields that hold a graph, a tuple of graphs or None."""

    @property
    def name(self) -> str:
        return type(self).__name__

    def needs_legalization(self, types: Iterable[ArrayType]) -> bool:
        """Whether it computes on one of `types` that has no arithmetic of its own."""
        return self.is_arithmetic and any(is_storage_only(x.dtype) for x in types)

    def parameters(self) -> dict[str, Any]:
        """Return the fields that a printed graph shows, other than subgraphs."""
        declared: Sequence[Field[Any]] = fields(self) if is_dataclass(self) else ()
        names = [x.name for x in declared if x.repr and x.name not in self.subgraph_fields]
        return {name: getattr(self, name) for name in names}

    def subgraphs(self) -> list["Graph"]:
        """Return the graphs in `subgraph_fields`, in order."""
        graphs: list[Graph] = []
        for name in self.subgraph_fields:
            if (value := getattr(self, name)) is not None:
                graphs += value if type(value) is tuple else [value]
        return graphs

    def with_subgraphs(self, graphs: Iterable["Graph"]) -> Self:
        """Return a copy that has `graphs` in place of `subgraphs()`."""
        remaining, changes = iter(graphs), dict[str, Any]()
        for name in self.subgraph_fields:
            if type(value := getattr(self, name)) is tuple:
                changes[name] = tuple(next(remaining) for _ in value)
            elif value is not None:
                changes[name] = next(remaining)
        return replace(self, **changes) if changes else self  # type: ignore[type-var]

    @property
    def effectful(self) -> bool:
        """Whether it must run, once and in order, even if nothing uses its results."""
        return bool(self.subgraph_fields) and any(x.effectful for x in self.subgraphs())

    @property
    def is_pure_first_order(self) -> bool:
        """Whether it has no effect, holds no graph, and its rules run no user code."""
        return not self.multiple_results and not self.effectful

    def __call__(self, *args: Array) -> Array:
        """Apply a primitive that has one result."""
        return tracing.trace.process(self, args)[0]

    def bind(self, *args: Array) -> Sequence[Array]:
        """Apply the primitive, and return all of its results."""
        return tracing.trace.process(self, args)

    def wrap_results(self, results: Any) -> Sequence[Any]:
        """Return the `results` of a rule as a sequence."""
        return results if self.multiple_results else (results,)

    def abstract_eval(self, *types: Any) -> Any:
        """Return the result's `ArrayType` for the operand `types`. Raise if they are invalid."""
        raise NotImplementedError

    def impl(self, *values: Any) -> Any:
        """Compute the result with NumPy, without mutating `values`."""
        raise NotImplementedError

    def compute_results(self, *values: Any) -> Sequence[Any]:
        return self.wrap_results(self.impl(*values))

    def get_min_rows_per_thread(self, *types: Any) -> int | None:
        """Return the minimum rows per thread if `impl` can be split along axis 0, else None."""
        return None

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Tangent]) -> tuple[Any, Any]:
        """Return the result and its tangent. At least one of `tangents` is not None."""
        raise self._make_missing_rule_error("be differentiated")

    def transpose(self, ct: Any, *args: Any) -> Sequence[Tangent]:
        """Return a cotangent for each operand. Linear operands are passed as `ArrayType`s."""
        raise self._make_missing_rule_error("be transposed: it is not linear")

    def batch(self, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]) -> tuple[Any, Any]:
        """Return the batched result and the index of its batch axis."""
        raise self._make_missing_rule_error("be mapped by vmap")

    def uses_axis(self, name: Hashable) -> bool:
        """Whether it depends on the `vmap` axis `name` even when no operand is batched."""
        return bool(self.subgraph_fields) and any(x.uses_axis(name) for x in self.subgraphs())

    def partial_eval(self, trace: Any, args: Sequence[Array]) -> Sequence[Array] | None:
        """Under partial evaluation, do the known part now and record the rest in `trace`."""
        return None

    def bind_masked(self, active_mask: Array, args: Sequence[Array]) -> Sequence[Array]:
        """Like `bind`, but never raise, loop or call back if the scalar `active_mask` is false."""
        return self.bind(*args)

    def prune(self, node: "Node", used: Sequence[bool]) -> "Node":
        """Return `node` without the computation that only results not `used` need."""
        return node

    def decompose(self, *args: Any) -> Any:
        """Return the result in terms of other primitives, or None if there is no decomposition."""
        return None

    def lower(self, indices: Any, *operands: Any) -> Any:
        """Return the expression for the result's element at `indices`."""
        raise NotImplementedError

    @property
    def has_lowering(self) -> bool:
        return type(self).lower is not Primitive.lower

    def _make_missing_rule_error(self, ability: str) -> Exception:
        return make_error(NotImplementedError, f"{self.name} cannot {ability}.")


class Linear(Primitive):
    """A primitive that is linear in its first operand, and not differentiable in the others."""

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Tangent]) -> tuple[Array, Tangent]:
        dx = tangents[0]
        return self(*primals), None if dx is None else self(dx, *primals[1:])


class PlatformSpecific(Primitive):
    """A primitive whose expansion depends on the platform that it is compiled for."""

    def expand_for(self, platform: str, *args: Any) -> Any:
        """Return the decomposition for `platform`, which is "cpu" or "cuda"."""
        raise NotImplementedError

    def decompose(self, *args: Any) -> Any:
        return self.expand_for("cpu", *args)
