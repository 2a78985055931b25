"""Caching the traces of library functions, so that calls with the same types skip their Python.

Most of a small operation's time goes into promoting dtypes, checking shapes and parsing indices.
That work depends only on types, so its result is cached as a graph. Each trace processes the graph
in one step (`Trace.inline`), exactly as it would process the primitives individually, so no result
depends on whether the cache was hit.

A call on large arrays is cached on first use, because it is then compiled as one program.
"""

import enum
import functools
import inspect
import math
import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import EllipsisType, FunctionType, NoneType
from typing import Any, TypeAliasType, TypeVar, cast, get_args

import numpy as np

from pullback.core import hooks, nan_payloads, tree
from pullback.core.admission_cache import AdmissionCache
from pullback.core.array import Array, Concrete, Values
from pullback.core.deletion import copy_array
from pullback.core.errors import is_formatted_error
from pullback.core.foreign_names import add_keyword_note
from pullback.core.graph import Graph, Literal
from pullback.core.infinities import call_checking_infinities
from pullback.core.primitive import Primitive
from pullback.core.settings import VERIFY, active
from pullback.core.source_info import is_user_frame
from pullback.core.staging import StagedTracer, StagingTrace, close_graph
from pullback.core.tracing import EAGER, IGNORE_FP_ERRORS, Tracer, tracing, use_trace
from pullback.eager.fusion import fuse_if_profitable
from pullback.eager.numpy_codegen import MAX_FOLDED_ELEMENTS
from pullback.eager.rules import MAX_NUMPY_ELEMENTS, get_eager_rules, is_bit_exact, is_small

_Key = tuple[Any, ...]
_STATIC_TYPES = frozenset([int, bool, str, NoneType, EllipsisType])
_UNTAGGED_KEY_TYPES = frozenset([int, NoneType])
_MAX_SEQUENCE_LENGTH, _MAX_NODES = 64, 2000
_cached_functions = weakref.WeakSet[Callable[..., Any]]()


class CacheScope(enum.Enum):
    """The traces under which a cached graph may replace a function."""

    ANY_TRACE = enum.auto()
    EAGER_ONLY = enum.auto()
    """The function checks concrete indices immediately, so it behaves differently under `jit`."""
    HOST_ONLY = enum.auto()
    """Only outside `jit` and on host arrays, since the function may query their device. Outside
    all transforms, the graph may contain loops and custom derivatives.
    """


class StaticArgument:
    """A base class for cache-key arguments: immutable, free of arrays, and compared by value."""


@dataclass(frozen=True, slots=True)
class _CachedTrace:
    graph: Graph
    unflatten: Callable[[Sequence[Array]], Any] | None
    """None if the result is one computed array."""


def cache_trace[F: Callable[..., Any]](
    f: F, scope: CacheScope = CacheScope.ANY_TRACE, fuse: bool = True
) -> F:
    """Wrap `f` with a trace cache. `f` must be pure, and depend only on the types of its arrays.

    The cache is bypassed unless the arguments are arrays, simple constants and short sequences.
    Indexing disables `fuse`, or iterating over a large array would be traced again for every index.
    """
    code = getattr(inspect.unwrap(f), "__code__", None)
    if code and "out_sharding" in code.co_varnames:
        f = apply_out_sharding(f)
    cache: AdmissionCache[_CachedTrace] = AdmissionCache()
    entries, eager_only = cache.entries, scope is CacheScope.EAGER_ONLY
    host_only = scope is CacheScope.HOST_ONLY

    @functools.wraps(f)
    def call(*args: Any, **kwargs: Any) -> Any:
        trace = tracing.trace
        if (settings := active.settings).debug_infs and trace.is_eager:
            return call_checking_infinities(f, args, kwargs)
        if settings.disable_jit and settings.debug_nans and is_user_frame(sys._getframe(1)):
            return _call_checking_nans(f, args, kwargs)
        key: _Key = (settings, *kwargs) if kwargs else (settings,)
        is_transformed = host_only and trace is not EAGER
        if is_transformed:
            if trace.axes or not trace.is_eager:
                return f(*args, **kwargs)
            key += (is_transformed,)
        arrays: list[Array] = []
        all_on_host = True
        for x in (*args, *kwargs.values()) if kwargs else args:
            if (value_type := type(x)) is Concrete:
                key += (x.aval,)
                arrays.append(x)
            elif issubclass(value_type, Array):
                if getattr(x, "known_sum", None):
                    return f(*args, **kwargs)
                key += (x.aval,)
                arrays.append(x)
                all_on_host = False
            elif value_type in _STATIC_TYPES or (value_type is float and x):
                key += (value_type, x)
            elif item_key := _compute_key(x, arrays):
                key += (item_key,)
                for y in arrays:
                    all_on_host = all_on_host and type(y) is Concrete
            else:
                return f(*args, **kwargs)
        if (
            host_only
            and not all_on_host
            and not (is_transformed and all(map(_has_no_device, arrays)))
        ):
            return f(*args, **kwargs)
        if (cached := entries.get(key)) is None:
            traced_scope = CacheScope.ANY_TRACE if is_transformed else scope
            build = functools.partial(_trace_call, f, args, kwargs, arrays, traced_scope, fuse)
            force = fuse and key not in entries and _is_large_call(arrays, args, kwargs)
            cached = cache.get_or_build(key, build, force=force)
        if cached is not None and (not eager_only or trace.is_eager):
            try:
                if all_on_host and trace is EAGER:  # Equivalent to `EAGER.inline`.
                    results = IGNORE_FP_ERRORS.copy().run(cached.graph.eager_function, arrays)
                else:
                    results = trace.inline(cached.graph, arrays)
                return cached.unflatten(results) if cached.unflatten else results[0]
            except Exception as exception:
                replay_error = exception
            # An error in the arguments is raised again here, with the user's line and names.
            f(*args, **kwargs)
            raise replay_error  # `f` succeeded, so the replay or a signal handler raised it.
        try:
            result = f(*args, **kwargs)
        except TypeError as error:
            add_keyword_note(error)
            raise
        return copy_array(result) if any(result is x for x in arrays) else result

    _cached_functions.add(call)
    return cast(F, call)


def _has_no_device(x: Array) -> bool:
    return type(x) is Concrete or isinstance(x, Tracer)


def apply_out_sharding[F: Callable[..., Any]](f: F) -> F:
    """Implement the keyword `out_sharding` of `f`, which `f` itself ignores."""

    @functools.wraps(f)
    def call_and_place(*args: Any, **kwargs: Any) -> Any:
        result, sharding = f(*args, **kwargs), kwargs.get("out_sharding")
        return result if sharding is None else hooks.constrain_sharding(result, sharding)

    return cast(F, call_and_place)


def _call_checking_nans(f: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call a library function, and raise immediately if it returns a NaN outside any transform."""
    result = f(*args, **kwargs)
    if tracing.trace is EAGER:
        values = [x.values for x in tree.leaves(result) if type(x) is Concrete]
        nan_payloads.check_nans(values, "the result of an operation under disable_jit")
    return result


def cache_eager_trace[F: Callable[..., Any]](f: F) -> F:
    return cache_trace(f, CacheScope.EAGER_ONLY, fuse=False)


def cache_module_traces(
    module: str, impure: Sequence[str] = (), indexing: Sequence[str] = ()
) -> None:
    """Apply `cache_trace`, outside `jit`, to each uncached public function of `module`."""
    names, wrappers = vars(sys.modules[module]), {}
    for name, f in list(names.items()):
        is_public = name in names["__all__"] if "__all__" in names else name[0] != "_"
        if (
            is_public
            and inspect.isfunction(f)
            and f not in _cached_functions
            and name not in impure
        ):
            if f not in wrappers and _may_hold_arrays(f.__annotations__.get("return", Any)):
                wrappers[f] = cache_trace(f, CacheScope.HOST_ONLY, fuse=name not in indexing)
                # Where pickle finds it.
                wrappers[f].__module__, wrappers[f].__qualname__ = module, name
            names[name] = wrappers.get(f, f)


def _may_hold_arrays(hint: Any) -> bool:
    if isinstance(hint, TypeAliasType):
        return _may_hold_arrays(hint.__value__)
    if hint is Any or hint is Array or isinstance(hint, (str, TypeVar)):
        return True
    return any(
        map(_may_hold_arrays, get_args(hint) or getattr(hint, "__annotations__", {}).values())
    )


def _compute_key(x: Any, arrays: list[Array], depth: int = 4) -> _Key | None:
    """Return the cache key of `x`, or None if it has none. Append the arrays in `x` to `arrays`.

    The key distinguishes 1, 1.0 and True, and 0.0 from -0.0.
    """
    value_type = type(x)
    if value_type is float:
        return value_type, x or str(x)
    if value_type is slice:
        x = x.start, x.stop, x.step
    if isinstance(x, (tuple, list)) and len(x) <= _MAX_SEQUENCE_LENGTH:
        if _UNTAGGED_KEY_TYPES.issuperset(map(type, x)):
            return value_type, *x
        key: _Key = (value_type,)
        for item in x:
            if type(item) in _UNTAGGED_KEY_TYPES:
                key += (item,)
            elif item_key := depth and _compute_key(item, arrays, depth - 1):
                key += (item_key,)
            else:
                return None
        return key
    if isinstance(x, Array):
        arrays.append(x)
        return (x.aval,)
    is_static = value_type in _STATIC_TYPES or isinstance(
        x, (type, np.dtype, enum.Enum, Graph, StaticArgument)
    )
    return (
        (value_type, x)
        if is_static or (value_type is FunctionType and x in _cached_functions)
        else None
    )


class _Uncacheable(BaseException):
    """Aborts tracing. Not an `Exception`, so that the traced function cannot catch it."""


class _CachingTrace(StagingTrace):
    def __init__(self, description: str, scope: CacheScope) -> None:
        super().__init__(description)
        self.scope = scope

    def record(self, primitive: Primitive, args: Sequence[Array]) -> list[Array]:
        if get_eager_rules(primitive).is_transform_only and self.scope is CacheScope.HOST_ONLY:
            return list(primitive.decompose(*args))
        if len(self.nodes) > _MAX_NODES:
            raise _Uncacheable
        return super().record(primitive, args)

    def on_side_effect(self) -> None:
        raise _Uncacheable

    def concretize_tracer(
        self, tracer: StagedTracer, error_type: type[Exception], action: str
    ) -> Values:
        raise _Uncacheable

    def abstract_argument(self, x: Any) -> Any:
        """Return `x` with each array replaced by a new input, in the order of `_compute_key`."""
        if isinstance(x, Array):
            return self.new_input(x.aval)
        if type(x) is slice:
            return slice(*map(self.abstract_argument, (x.start, x.stop, x.step)))
        if isinstance(x, (tuple, list)):
            return getattr(x, "_make", type(x))(map(self.abstract_argument, x))
        return x


def _trace_call(
    f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], arrays: Sequence[Array],
    scope: CacheScope, fuse: bool,
) -> _CachedTrace | None:  # fmt: skip
    """Trace `f` on the types of `arrays`. Return None if a graph cannot represent the call."""
    # Both need per-primitive dispatch.
    if active.settings.debug_nans or active.settings.default_device:
        return None
    if kwargs.get("copy"):  # A graph does not distinguish an array from its copy.
        return None
    if scope is CacheScope.EAGER_ONLY and any(not x.ndim and x.dtype.kind in "iu" for x in arrays):
        return None  # Such an index, if it is known, counts as a Python integer.
    with use_trace(EAGER), _CachingTrace(f.__name__, scope) as trace:
        try:
            traced_args, values = trace.abstract_argument((args, list(kwargs.values())))
            results, structure = tree.flatten_exactly(f(*traced_args, **dict(zip(kwargs, values))))
        except _Uncacheable:
            return None
        except Exception as cause:
            # The caller then calls `f` directly, which raises again if its arguments are invalid.
            if VERIFY and not is_formatted_error(cause):
                raise
            return None
        if not results or not all(isinstance(y, Array) for y in results):
            return None
        graph, captured = trace.finish(results)
    if scope is CacheScope.HOST_ONLY and sum(x.size for x in captured) <= MAX_FOLDED_ELEMENTS:
        graph, captured = close_graph(graph, captured), []  # Constant tables that `f` computed.
    if captured or not _is_cacheable(graph, scope):
        return None
    is_forwarded = graph.outputs[0] in graph.inputs
    if fuse and _is_large_call(arrays, args, kwargs):
        graph = fuse_if_profitable(graph, f.__name__)
    elif fuse and _has_large_array([y for node in graph.nodes[:-1] for y in node.outputs]):
        is_exact = all(is_bit_exact(node) for node in graph.nodes)
        if not is_exact:  # Uncached calls fused these intermediates, and round differently.
            return None
    if not structure.spec.is_leaf():
        return _CachedTrace(graph, structure.spec.unflatten)
    return _CachedTrace(graph, _copy_only_result if is_forwarded else None)


def _copy_only_result(results: Sequence[Array]) -> Array:
    """Return another object for a result that is an argument, so that either can be donated."""
    return copy_array(results[0])


def _is_cacheable(graph: Graph, scope: CacheScope) -> bool:
    if scope is CacheScope.HOST_ONLY:
        return not graph.effectful
    if Literal in map(type, graph.outputs):  # A tape tells arrays apart by their identity.
        return False
    has_source = any(hasattr(node.primitive, "source") for node in graph.nodes)
    return graph.is_pure_first_order and (scope is CacheScope.EAGER_ONLY or not has_source)


def _is_large_call(arrays: Sequence[Array], args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether an argument is a large array, or a large shape such as a sampler takes."""
    shapes = [x for x in (*args, *kwargs.values()) if type(x) is tuple and {*map(type, x)} == {int}]
    return _has_large_array(arrays) or any(
        math.prod(shape) > MAX_NUMPY_ELEMENTS for shape in shapes
    )


def _has_large_array(arrays: Sequence[Any]) -> bool:
    return not is_small(*[x.aval for x in arrays])
