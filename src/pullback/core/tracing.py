"""Traces, which interpret primitives, and the tracers that represent their values.

Applying a primitive asks the current trace to process it. Each transform is a trace that applies
its rule and delegates the resulting primitives to its parent. The root is the eager trace.
"""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

import numpy as np

from pullback.core import hooks
from pullback.core.array import Array, Concrete, Values
from pullback.core.concretization import TO_BOOL, TO_INDEX, TO_INT, TO_NUMPY
from pullback.core.devices import select_device
from pullback.core.errors import (
    UnexpectedTracerError,
    attach_source,
    describe_operand,
    get_display_name,
    make_error,
)
from pullback.core.settings import active, override
from pullback.core.source_info import inherited
from pullback.core.types import ArrayType

if TYPE_CHECKING:
    from pullback.core.graph import Graph
    from pullback.core.primitive import Axis, Primitive

Runner = Callable[..., Sequence[Array]]
GraphFunction = Callable[[Sequence[Array]], Sequence[Array]]
"""Like `Runner`, but takes one sequence of arrays, which is faster than unpacking."""


class Tape(Protocol):
    """A trace that tracks arrays by identity, so that concrete arrays can have derivatives."""

    scalar_ids: tuple[int, ...]
    """The `id`s of the watched concrete scalars."""

    def is_tracking(self, x: Array) -> bool: ...
    def record_read(self, variable: Any, value: Array) -> Array: ...


class Trace:
    """An interpreter of primitives. It is the current trace within its `with` block."""

    assigned_variables: tuple[object, ...] = ()
    """The variables that were assigned while it was active, if it maps or differentiates."""
    is_staging = False
    """Whether it defers even the operations whose operands are all known."""

    def __init__(self, description: str) -> None:
        self.description = description
        """The transform and the user's function, such as "jit(loss)", for errors."""
        self.parent: Trace = tracing.trace
        self.has_ended = False
        self.axes: tuple[Axis, ...] = self.parent.axes
        """The named axes of the enclosing `vmap`s, outermost first."""
        self.tapes: tuple[Tape, ...] = self.parent.tapes
        """The gradient tapes that are recording, outermost first."""
        self.is_eager: bool = self.parent.is_eager and not self.is_staging
        """Whether operations on known values are computed at once."""

    def process(self, primitive: "Primitive", args: Sequence[Array]) -> Sequence[Array]:
        raise NotImplementedError

    def inline(self, graph: "Graph", args: Sequence[Array]) -> Sequence[Array]:
        """Process each node of a pure first-order `graph`, attributed to the user's current line.

        An override must be equivalent, and only faster.
        """
        return graph.interpret(args, lambda node, xs: self.process(node.primitive, xs), False)

    def apply_graph(self, graph: "Graph", args: Sequence[Array]) -> list[Array]:
        """Bind each node of `graph`, attributed to its own source line."""
        return graph.interpret(args, lambda node, operands: node.primitive.bind(*operands))

    def on_side_effect(self) -> None:
        """Handle a Python side effect of library code, which a cached graph would omit."""
        if self.parent is not self:
            self.parent.on_side_effect()

    def __enter__(self) -> Self:
        tracing.trace = self
        return self

    def __exit__(self, *exception: object) -> None:
        tracing.trace, self.has_ended = self.parent, True


class KnownSum(NamedTuple):
    """A cheaper way to compute a sum over an array, such as the trace of a Hessian."""

    term_count: int
    compute: Callable[[], Sequence[Array]]
    """Returns the sums as one array, or no array if it turns out not to apply."""
    is_trace: bool = True
    """Whether the array is square matrices in row-major order, and not their diagonals."""


class Tracer(Array):
    """An array that stands for a value within one trace."""

    __slots__ = ("known_sum", "owner")
    _display_name = "Tracer"
    owner: Trace
    known_sum: KnownSum | None
    """Usually None or unset. The library functions that lead to that sum pass it on."""

    def concretize(self, error_type: type[Exception], action: str) -> Values:
        if self.owner.has_ended:
            raise self.make_leak_error()
        return self.concretize_live(error_type, action)

    def concretize_live(self, error_type: type[Exception], action: str) -> Values:
        """Implement `concretize` while the owning trace is active."""
        raise NotImplementedError

    def raise_concretization_error(
        self, error_type: type[Exception], action: str, reason: str,
        source_arguments: Sequence[tuple[str, ArrayType]] = (),
    ) -> Values:  # fmt: skip
        """Raise `error_type`, because `action` needs a concrete value.

        `source_arguments` has the name and type of each `jit` argument that this array depends on.
        """
        fix, names = self.suggest_fix(action), ", ".join(f"`{n}`" for n, _ in source_arguments)
        if source_arguments and not any(aval.shape for _, aval in source_arguments):
            fix += "\nIf the argument takes few values, list it in jit's static_argnames."
        note = f"computed from {names}" if names else ""
        message = f"Cannot {action} an array inside {self.owner.description}: {reason}."
        raise make_error(error_type, message, describe_operand(self, "the array", note), fix=fix)

    def suggest_fix(self, action: str) -> str:
        """Return the alternative to `action`, which needs a concrete value."""
        if action == TO_BOOL:
            return "Choose with jnp.where(condition, a, b), or lax.cond for real branches."
        if action == TO_NUMPY:
            fix = "Call the jax.numpy function of the same name instead of NumPy's."
            index_fix = " To index a NumPy array with it, write jnp.asarray(table)[i]."
            return fix + index_fix * (self.dtype.kind in "iub")
        if action in (TO_INDEX, TO_INT):
            return (
                "A size must be static: use the largest and a mask, such as jnp.arange(max_size) "
                "< size.\nFor range(), use lax.fori_loop. To index a list, convert it to an array."
            )
        return (
            "To compute with it, use jax.numpy instead of `math` or Python numbers.\n"
            "To log it, use debug.print, or return it (from grad, with has_aux=True)."
        )

    def describe_context(self) -> str:
        """Return the text that an error shows after this array's type."""
        return ""

    def make_leak_error(self) -> Exception:
        return make_error(
            UnexpectedTracerError,
            f"{get_display_name(self, 'An array')} was made inside {self.owner.description}, and "
            "is used after it.",
            describe_operand(self, "the array"),
            fix="Have the function return it, instead of saving it in a global or an attribute.",
        )

    def __repr__(self) -> str:
        return f"Traced<{self.aval}> in {self.owner.description}"

    def __format__(self, spec: str) -> str:
        if spec:
            raise make_error(
                TypeError,
                f"Cannot format an array as {spec!r} inside {self.owner.description}.",
                describe_operand(self, "the array"),
                fix=f'Write debug.print("{{:{spec}}}", x), or format it after it is returned.',
            )
        return str(self)


class EagerTrace(Trace):
    """Computes each primitive immediately, on its operands' device. See `pullback.eager`."""

    def __init__(self) -> None:
        self.description, self.parent, self.has_ended = "eager code", self, False
        self.axes, self.tapes, self.is_eager = (), (), True

    def process(
        self, primitive: "Primitive", args: Sequence[Array], track_nans: bool = True
    ) -> Sequence[Array]:
        for x in args:
            if type(x) is not Concrete:
                return self._process_on_device(primitive, args)
        if (settings := active.settings).debug_nans and track_nans:
            return hooks.process_tracking_nans(primitive, args)
        if settings.default_device:
            return self._process_on_device(primitive, args)
        return hooks.get_runner(primitive, *[x.aval for x in args])(*args)

    def _process_on_device(self, primitive: "Primitive", args: Sequence[Any]) -> Sequence[Array]:
        for x in args:
            if isinstance(x, Tracer):
                raise x.make_leak_error()
        for x in args:
            if not isinstance(x, Concrete):  # A sharded array.
                return x.apply(primitive, args)  # type: ignore[no-any-return]
        has_host_scalars = all(type(x) is Concrete and not x.shape for x in args)
        if has_host_scalars and hooks.is_host_scalar_operation(primitive, [x.aval for x in args]):
            with override(default_device=None):  # Python scalars stay host constants.
                return self.process(primitive, args)
        return select_device(args).apply(primitive, args)

    def inline(self, graph: "Graph", args: Sequence[Array]) -> Sequence[Array]:
        for x in args:
            if type(x) is not Concrete:
                return super().inline(graph, args)
        return IGNORE_FP_ERRORS.copy().run(graph.eager_function, args)


# NumPy keeps its error state in a context variable. Entering this is cheaper than `np.errstate`.
IGNORE_FP_ERRORS = contextvars.Context()
IGNORE_FP_ERRORS.run(np.seterr, all="ignore")


EAGER = EagerTrace()


class _Tracing(threading.local):
    trace: Trace = EAGER


tracing = _Tracing()


def is_constant(x: Any, on_any_device: bool = False) -> bool:
    """Whether `x` is concrete and no tape tracks it.

    Unless `on_any_device`, it must also be an uncommitted host array.
    """
    tapes, is_known = (
        tracing.trace.tapes,
        isinstance(x, Concrete) if on_any_device else type(x) is Concrete,
    )
    return is_known and not (tapes and any(tape.is_tracking(x) for tape in tapes))


class use_trace:
    """Make `trace` the current trace within a `with` block. Rules run in the parent trace."""

    __slots__ = ("outer", "trace")

    def __init__(self, trace: Trace) -> None:
        self.trace = trace

    def __enter__(self) -> None:
        self.outer, tracing.trace = tracing.trace, self.trace

    def __exit__(self, *exception: object) -> None:
        tracing.trace = self.outer


@contextlib.contextmanager
def rewrite_scope() -> Iterator[None]:
    """Run compiler rules under the eager trace, without the user's strictness settings."""
    permissive_settings = override(
        narrow_64=False, numpy_rank_promotion="allow", numpy_dtype_promotion="standard",
        default_device=None, debug_infs=False, check_tracer_leaks=False,
    )  # fmt: skip
    with use_trace(EAGER), permissive_settings:
        yield


class source_info_scope:
    """Restore `inherited.source` on exit.

    That location is not on the stack, so it is attached to any exception that lacks one.
    """

    __slots__ = ("outer",)

    def __enter__(self) -> None:
        self.outer = inherited.source

    def __exit__(
        self, error_type: object, exception: BaseException | None, traceback: object
    ) -> None:
        if isinstance(exception, Exception) and inherited.source:
            attach_source(exception, inherited.source)
        inherited.source = self.outer
