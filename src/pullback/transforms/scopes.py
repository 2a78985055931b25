"""Context managers that change tracing or name a scope."""

import contextlib
from collections.abc import Iterator, Sequence

from pullback.core import settings
from pullback.core.array import Array
from pullback.core.errors import make_error
from pullback.core.primitive import Primitive
from pullback.core.tracing import EAGER, Trace, is_constant, tracing, use_trace
from pullback.transforms.arguments import Function


class FoldingTrace(Trace):
    """Constant-folds each primitive whose operands are all concrete."""

    def process(self, primitive: Primitive, args: Sequence[Array]) -> Sequence[Array]:
        is_concrete = all(is_constant(x, on_any_device=True) for x in args)
        is_collective = any(primitive.uses_axis(axis.name) for axis in self.axes)
        trace = EAGER if is_concrete and not is_collective else self.parent
        with use_trace(trace):
            return trace.process(primitive, args)


@contextlib.contextmanager
def ensure_compile_time_eval() -> Iterator[None]:
    """Within this block, operations on concrete arrays give concrete arrays, even under `jit`."""
    with use_trace(EAGER if tracing.trace is EAGER else FoldingTrace(tracing.trace.description)):
        yield


@contextlib.contextmanager
def disable_jit(disable: bool = True) -> Iterator[None]:
    """Within this block, `jit` does nothing and loops and branches are Python's, for debugging."""
    with settings.override(disable_jit=bool(disable)):
        yield


@contextlib.contextmanager
def named_scope(name: str) -> Iterator[None]:
    """Accept a scope `name` and ignore it: each operation records its source line instead."""
    if not isinstance(name, str):
        raise make_error(TypeError, f"named_scope needs a string, but got {type(name).__name__}.")
    yield


def named_call[F: Function](fun: F, *, name: str | None = None) -> F:
    """Return `fun`. `name` is ignored, as in `named_scope`."""
    return fun
