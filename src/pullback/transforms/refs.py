"""`Ref`, a mutable array through which derivatives flow, and its discharge during tracing.

No graph has an effect on a ref. A ref holds its current value, which may be a tracer, and a write
replaces that with a functional update. A `RefTrace` turns each external ref that its function uses
into an extra input and output, which `jit` loads and stores and a loop carries. So every transform
sees only pure array operations, and the compiler performs the updates in place.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pullback.core import tree
from pullback.core.array import Array, as_array
from pullback.core.deletion import copy_array
from pullback.core.dtypes import DType
from pullback.core.errors import get_display_name, make_error
from pullback.core.frozen import frozen
from pullback.core.staging import ClosedTrace, StagingTrace
from pullback.core.tracing import EAGER, Trace, Tracer, tracing
from pullback.core.tree import PyTree
from pullback.core.types import ArrayType, Shape
from pullback.interpreters.partial_eval import PartialTrace
from pullback.primitives.elementwise import convert


def is_staged(trace: Trace) -> bool:
    """Whether `trace` records every operation, so that Python state would not follow its graph."""
    return isinstance(trace, StagingTrace) and not isinstance(trace, PartialTrace)


class RefTrace(StagingTrace):
    """Stages a function that may read and write external refs. Its tables are keyed by `id`."""

    def __init__(self, description: str, names: Callable[[], Sequence[str]] = tuple) -> None:
        super().__init__(description, names)
        self.loaded: dict[int, tuple[Any, Array]] = {}
        """Each external state that was read, and the trailing input that stands for it."""
        self.assigned: dict[int, tuple[Any, Array]] = {}
        """Each external state that was written, and its latest value."""

    def read(self, state: object, aval: ArrayType) -> Array:
        key = id(state)
        if key not in self.assigned and key not in self.loaded:
            self.loaded[key] = state, self.new_input(aval)
        return (self.assigned.get(key) or self.loaded[key])[1]


@frozen
class AbstractRef:
    """The type of a `Ref` that holds an array of type `inner_aval`."""

    inner_aval: ArrayType

    def __getattr__(self, name: str) -> Any:
        if name not in ("shape", "dtype", "ndim", "size", "weak_type", "sharding"):
            raise AttributeError(f"'AbstractRef' object has no attribute {name!r}")
        return getattr(self.inner_aval, name)

    def __repr__(self) -> str:
        return f"Ref{{{self.inner_aval}}}"


class Indexable:
    """A ref or a view of one. It is read and written by NumPy's indexing."""

    aval: AbstractRef

    @property
    def value(self) -> Array:
        """The current value."""
        raise NotImplementedError

    def assign(self, value: Array) -> None:
        """Replace the value with `value`, which has the same shape and dtype."""
        raise NotImplementedError

    @property
    def shape(self) -> Shape:
        return self.aval.inner_aval.shape

    @property
    def dtype(self) -> DType:
        return self.aval.inner_aval.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self.aval.inner_aval.size

    @property
    def sharding(self) -> Any:
        return self.value.sharding

    @property
    def at(self) -> "_ViewFactory":
        """`ref.at[index]` is a view of `ref[index]`, which reads and writes `ref`."""
        return _ViewFactory(self)

    def __len__(self) -> int:
        return len(self.value)

    def __iter__(self) -> Iterator[Array]:
        return iter(self.value)

    def __getitem__(self, index: Any) -> Array:
        return copy_array(self.value[index])  # The caller may donate or delete the result.

    def __setitem__(self, index: Any, value: Any) -> None:
        self.assign(self.value.at[index].set(value))

    def addupdate(self, x: Any, idx: Any = None) -> None:
        """Add `x` to the elements at `idx`, by default all. Repeated indices accumulate."""
        self.assign(self.value.at[... if idx is None else idx].add(x))

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        message = f"{get_display_name(self, 'A ref')} is a {self.aval}, not an array."
        raise make_error(TypeError, message, fix="Read its value with ref[...].")


class Ref(Indexable):
    """A mutable array, which `new_ref` creates. Its shape and dtype never change."""

    def __init__(self, value: Array, is_argument: bool = False) -> None:
        """If `is_argument`, it stands for a caller's ref inside a transform."""
        self.aval, self.is_argument = AbstractRef(value.aval), is_argument
        self.local_value: Array | None = value
        """The value in the trace that created the ref, or None once it is frozen."""
        self._outer_traces = tuple(_iterate_traces())

    def _iterate_inner_traces(self) -> Iterator[Trace]:
        """Yield the active traces that were entered after the ref was created, innermost first."""
        return (trace for trace in _iterate_traces() if trace not in self._outer_traces)

    def get_local_value(self) -> Array:
        if self.local_value is None:
            message = f"{get_display_name(self, 'A ref')} is used after freeze or free_ref."
            raise make_error(ValueError, message, fix="Use the array that freeze returned.")
        return self.local_value

    @property
    def value(self) -> Array:
        value = self.get_local_value()
        for trace in self._iterate_inner_traces():
            if isinstance(trace, RefTrace):
                return trace.read(self, self.aval.inner_aval)
            if isinstance(trace, ClosedTrace):
                message = "A staged custom rule reads a ref that was created outside it."
                raise make_error(NotImplementedError, message, fix="Pass its value as a residual.")
        return value

    def assign(self, value: Array) -> None:
        self.get_local_value()
        value = convert(value, self.dtype, self.aval.weak_type)
        for trace in self._iterate_inner_traces():
            if isinstance(trace, RefTrace):
                trace.assigned[id(self)] = self, value
                return
            if is_staged(trace):
                message = f"{trace.description} cannot write a ref that was created outside it."
                raise make_error(NotImplementedError, message, fix="Return the value instead.")
            if isinstance(value, Tracer) and value.owner is trace:
                raise make_error(
                    ValueError,
                    f"{trace.description} writes one of its values to a ref that it closes over.",
                    fix="Under vmap, pass the ref as a mapped argument. Under grad, create the\n"
                    "ref inside the function, or write lax.stop_gradient(value).",
                )
        self.local_value = copy_array(value)

    def freeze(self) -> Array:
        """Invalidate the ref, and return its final value."""
        if self.is_argument or any(map(is_staged, self._iterate_inner_traces())):
            message = f"{tracing.trace.description} cannot freeze a ref that it did not create."
            raise make_error(ValueError, message, fix="Read its value with ref[...].")
        value, self.local_value = self.get_local_value(), None
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        return Ref, (self.value,)

    def __repr__(self) -> str:
        if self.local_value is None or isinstance(self.local_value, Tracer):
            return repr(self.aval)
        return repr(self.local_value).replace("Array", "Ref", 1).replace("\n  ", "\n")


def _iterate_traces() -> Iterator[Trace]:
    trace = tracing.trace
    while trace is not EAGER:
        yield trace
        trace = trace.parent


class RefView(Indexable):
    """The elements `base[index]` of a ref or of another view."""

    def __init__(self, base: Indexable, index: Any) -> None:
        self.base, self.index = base, index
        self.aval = AbstractRef(self.value.aval)

    @property
    def value(self) -> Array:
        return self.base[self.index]

    def assign(self, value: Array) -> None:
        self.base[self.index] = value


@frozen
class _ViewFactory:
    base: Indexable

    def __getitem__(self, index: Any) -> RefView:
        return RefView(self.base, index)


REF_TYPES = frozenset([Ref, RefView])


def is_ref(x: object) -> bool:
    return isinstance(x, Indexable)


def get_base(x: object) -> object:
    """Return the ref that the view `x` accesses. Any other `x` is its own base."""
    return get_base(x.base) if isinstance(x, RefView) else x


def new_ref(init_val: Any, *, memory_space: Any = None, pin: bool = False) -> Ref:
    """Return a `Ref` that holds `init_val`. A device has one memory, so the options are hints.

    >>> counts = new_ref(pnp.zeros(3, int))
    >>> jit(lambda i: counts.addupdate(1, i))(2)
    >>> counts[...].tolist()
    [0, 0, 1]
    """
    value = as_array(init_val, "new_ref")
    return Ref(copy_array(convert(value, value.dtype)))


def split_refs(pytree: PyTree) -> tuple[PyTree, list[Indexable], Callable[..., PyTree]]:
    """Return the leaves of `pytree` with None for each ref, its refs, and the inverse function."""
    leaves, structure = tree.flatten(pytree)

    def merge_refs(other_leaves: Sequence[Any], refs: Sequence[Indexable]) -> PyTree:
        remaining_refs = iter(refs)
        pairs = zip(leaves, other_leaves)
        return structure.unflatten(next(remaining_refs) if is_ref(x) else y for x, y in pairs)

    return [None if is_ref(x) else x for x in leaves], list(filter(is_ref, leaves)), merge_refs
