"""User-defined traces, which intercept each operation as an application of a JAX primitive."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Self

from pullback.compat import hooks
from pullback.compat.linear_util import wrap_init
from pullback.core import tracing as core
from pullback.core.array import Array, Values, as_array
from pullback.core.errors import make_error
from pullback.core.primitive import Primitive
from pullback.core.tracing import Tracer, tracing, use_trace
from pullback.core.types import ArrayType


class InterceptingTrace(core.Trace):
    """Translates each pullback primitive to JAX primitives, which `process_primitive` receives."""

    is_staging = True

    def process(self, primitive: Primitive, args: Sequence[Array]) -> Sequence[Array]:
        with use_trace(self):
            results: Sequence[Array] = hooks.load_exporter().export_operation(primitive, args)
        return results

    def process_primitive(self, primitive: Any, tracers: Sequence[Any], params: Any) -> Any:
        raise self._make_missing_method_error("process_primitive")

    def process_custom_call(self, primitive: Any, tracers: Sequence[Any], params: Any) -> Any:
        """Process `custom_jvp_call_p` or `custom_vjp_call_p`, with its functions as arguments."""
        params = primitive.get_bind_params(params)
        method_name = f"process_{primitive.name}"
        if not hasattr(self, method_name):
            raise self._make_missing_method_error(method_name)
        fun, *rules = params.pop("subfuns")

        def call_function(*args: Any) -> Any:
            # Haiku passes this trace's own tracers while the parent trace is current.
            is_owner = any(isinstance(x, Tracer) and x.owner is self for x in args)
            with use_trace(self if is_owner and tracing.trace is self.parent else tracing.trace):
                return fun.call_wrapped(*args)

        method = getattr(self, method_name)
        return method(primitive, wrap_init(call_function), *rules, tracers, **params)

    def _make_missing_method_error(self, method_name: str) -> Exception:
        return make_error(NotImplementedError, f"{self.description} must define {method_name}.")


class _TraceMeta(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return type.__instancecheck__(core.Trace if cls is Trace else cls, instance)


class Trace(InterceptingTrace, metaclass=_TraceMeta):
    """The base class of user-defined traces. Every built-in trace is also an instance of it."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        trace = super().__new__(cls)
        core.Trace.__init__(trace, cls.__name__)  # A subclass need not call `__init__`.
        return trace

    def __init__(self) -> None:
        pass

    def __class_getitem__(cls, tracer_type: Any) -> type[Self]:
        return cls


class TraceTag:
    """Identifies the traces of one application of a transform. It equals only itself."""


@contextlib.contextmanager
def take_current_trace() -> Iterator[core.Trace]:
    """Yield the current trace, to be the parent of a new one."""
    yield tracing.trace


class set_current_trace(use_trace):
    """Make `trace` process every operation within a `with` block."""

    def __init__(self, trace: core.Trace, check_leaks: bool = False) -> None:
        if check_leaks:
            message = "set_current_trace does not support check_leaks=True."
            raise make_error(NotImplementedError, message)
        super().__init__(trace)


def _initialize_tracer(tracer: Tracer, trace: core.Trace, aval: ArrayType | None = None) -> None:
    tracer.owner = trace
    if aval is not None:
        tracer.aval = aval


def _concretize_tracer(tracer: Tracer, error_type: type[Exception], action: str) -> Values:
    if (value := tracer.to_concrete_value()) is not None:
        return as_array(value).concretize(error_type, action)
    return tracer.raise_concretization_error(error_type, action, "it has no concrete value")


def _bind_with_trace(trace: core.Trace, primitive: Any, args: Sequence[Any], params: Any) -> Any:
    with use_trace(trace):
        return primitive.bind(*args, **params)


def _raise_to_trace(trace: Any, value: Any) -> Any:
    is_owned = isinstance(value, Tracer) and value.owner is trace
    return value if is_owned else trace.stage_value(value)


JAX_PROPERTIES: dict[tuple[type, str], Any] = {
    (Tracer, "__init__"): _initialize_tracer,
    (Tracer, "_trace"): property(lambda tracer: tracer.owner, _initialize_tracer),
    (Tracer, "concretize_live"): _concretize_tracer,
    (Tracer, "to_concrete_value"): lambda tracer: None,
    (core.Trace, "full_raise"): _raise_to_trace,
    (core.Trace, "invalidate"): lambda trace: setattr(trace, "has_ended", True),
    (core.Trace, "is_valid"): lambda trace: not trace.has_ended,
    (core.Trace, "main"): property(lambda trace: trace),
    (core.Trace, "process_primitive"): _bind_with_trace,
    (core.Trace, "stage_value"): lambda trace, value: as_array(value, "stage_value"),
}
"""The attributes that the importer adds to pullback's classes to match JAX's."""
