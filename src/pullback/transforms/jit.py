"""`jit`: traces and compiles a function once per argument signature, and caches the result."""

import functools
import types
from collections.abc import Iterable, Sequence
from types import FunctionType
from typing import TYPE_CHECKING, Any, ClassVar

from pullback.compiler.cache import Cache, estimate_memory_usage
from pullback.compiler.interpreter_settings import defer_collections
from pullback.core import hooks
from pullback.core.array import Array
from pullback.core.errors import make_error
from pullback.core.options import get_option, log_if_enabled
from pullback.core.settings import active
from pullback.core.tracing import EAGER, Tracer, tracing
from pullback.core.tuples import partition
from pullback.core.types import ArrayType, ShapeDtypeStruct
from pullback.core.weak_table import WeakValueTable
from pullback.transforms.arguments import Function, find_global_name, shape_only_trace
from pullback.transforms.specialization import (
    Argnames,
    Argnums,
    Arguments,
    Specialization,
    Traceable,
)

if TYPE_CHECKING:
    from pullback.transforms.aot import Lowered, Traced


class Jitted(Traceable):
    """A function that `jit` compiles."""

    instances: ClassVar[WeakValueTable[int, "Jitted"]] = WeakValueTable()
    is_inlined = False
    """A call that is being staged binds the function's operations, and no `Call`."""

    def __init__(
        self,
        fun: Function,
        argnums: Argnums = None,
        argnames: Argnames = None,
        donate_argnums: Argnums = None,
        donate_argnames: Argnames = None,
    ) -> None:
        functools.update_wrapper(self, fun, updated=())
        super().__init__("jit", fun, argnums, argnames, donate_argnums, donate_argnames)
        self.clear_cache()
        Jitted.instances.setdefault(id(self), self)

    def clear_cache(self) -> None:
        """Clear the trace cache, so that the next call retraces the function."""
        self._trace_cache: Cache[Specialization] = Cache()
        self._fast_path: tuple[Any, ...] | None = None
        self._can_use_fast_path = not self.static

    def __getattr__(self, name: str) -> Any:
        """Return the annotations of the function, or an attribute that was assigned to it."""
        fun = vars(self).get("fun")
        if isinstance(fun, FunctionType) and (name == "__annotations__" or name in vars(fun)):
            return getattr(fun, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def _cache_size(self) -> int:
        """Return the number of cached traces. Libraries call it to detect recompilation."""
        return len(self._trace_cache.entries)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Fast path: reuse the previous executable, which validates the leaf types itself.
        if (fast_path := self._fast_path) and not kwargs and tracing.trace is EAGER:
            settings, flatten, executable, unflatten = fast_path
            if settings is active.settings:
                try:
                    leaves = flatten(args) if flatten else args
                except ValueError:  # A structure mismatch is slow, so disable the fast path.
                    self._fast_path, self._can_use_fast_path = None, False
                else:
                    if (outs := executable(*leaves)) is not NotImplemented:
                        return unflatten(outs) if unflatten else outs[0]
        if active.settings.disable_jit:
            return self.fun(*args, **kwargs)
        call = Arguments(self, args, kwargs)
        has_struct = tracing.trace is not EAGER and ShapeDtypeStruct in map(type, call.leaves)
        if has_struct and shape_only_trace.get() is None:
            return self.fun(*args, **kwargs)  # It has no values to pass, so the call is inlined.
        arrays = call.to_arrays()
        specialization = self.specialize(call, [x.aval for x in arrays])
        result = specialization(arrays, call.dynamic, self.is_inlined)
        if self._can_use_fast_path and not kwargs and tracing.trace is EAGER:
            self._update_fast_path(call, specialization)
        return result

    def _update_fast_path(self, call: Arguments, specialization: Specialization) -> None:
        if (
            not specialization.state
            and not call.ref_indices
            and all(isinstance(leaf, Array) for leaf in call.leaves)
            and len({leaf.is_committed for leaf in call.leaves}) <= 1
            and not specialization.select_device(call.leaves).has_placements
            and (
                executable := specialization.get_executable(
                    specialization.select_device(call.leaves)
                )
            )
        ):
            out = specialization.out_tree.spec
            unflatten = None if out.is_leaf() else out.unflatten
            self._fast_path = active.settings, specialization.flatten_args, executable, unflatten

    def specialize(self, call: Arguments, avals: Sequence[ArrayType]) -> Specialization:
        key = call.make_cache_key(avals)
        specialization = self._trace_cache.get(key)
        if specialization is None or specialization.state.is_stale:
            if get_option("jax_no_tracing"):
                message = (
                    f"{self.description} must be traced for {list(avals)}, but no_tracing is set."
                )
                raise make_error(RuntimeError, message, fix="Call it once outside the block first.")
            log_format = "Tracing cache miss: %s has no trace for types %s and static arguments %s."
            log_if_enabled(
                "jax_explain_cache_misses", log_format, self.description, avals, call.static
            )
            hooks.listener.on_cache_miss(call, avals)
            with defer_collections():
                specialization = call.trace(avals)
            # A captured tracer is invalid after its trace ends, so it cannot be cached.
            if not any(isinstance(x, Tracer) for x in specialization.captured):
                # Cap the size: large captured arrays are usually user-owned and shared between
                # traces.
                constant_bytes = min(sum(x.aval.nbytes for x in specialization.captured), 1 << 20)
                self._trace_cache.put(
                    key,
                    specialization,
                    estimate_memory_usage(specialization.graph) + constant_bytes,
                )
        return specialization

    def trace(self, /, *args: Any, **kwargs: Any) -> "Traced":
        """Trace the function for these arguments. A `ShapeDtypeStruct` may replace an array."""
        from pullback.transforms.aot import make_traced  # `aot` depends on this module.

        return make_traced(Arguments(self, args, kwargs))

    def lower(self, /, *args: Any, **kwargs: Any) -> "Lowered":
        """Return a `Lowered` for these arguments, whose `compile()` compiles ahead of time."""
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """Return the `ShapeDtypeStruct` of each result. Static arguments stay static."""
        return self.trace(*args, **kwargs).out_info

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        static, donated = (
            partition([isinstance(key, str) for key in x.keys], x.keys)
            for x in (self.static, self.donated)
        )
        return find_global_name(self) or (Jitted, (self.fun, *static, *donated))

    def __repr__(self) -> str:
        return f"<{self.description}>"


def jit(
    fun: Function | None = None, /, *, static_argnums: int | Iterable[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
    donate_argnums: int | Iterable[int] | None = None,
    donate_argnames: str | Iterable[str] | None = None, in_shardings: Any = None,
    out_shardings: Any = None, keep_unused: bool = False, device: Any = None,
    backend: str | None = None, inline: Any = False, compiler_options: Any = None,
) -> Any:  # fmt: skip
    """Compile `fun` to machine code on its first call with each set of shapes and dtypes.

    A static argument may be any hashable value, and each value of it gets its own code. On the CPU,
    a donated array with the shape and dtype of a result is deleted, and its memory holds a result
    unless another array shares it. It runs where its arguments are. The shardings apply to the CPU
    devices of one process, and the other options change nothing.

    >>> jit(lambda x: x * 2 + 1)(pnp.arange(3)).tolist()
    [1, 3, 5]
    """
    if getattr(device, "platform", backend) in ("gpu", "cuda"):
        fix = "Move its arguments with device_put, or call it within default_device."
        raise make_error(ValueError, "jit takes no GPU: it runs where its arguments are.", fix=fix)
    if backend not in (None, "cpu"):
        raise make_error(
            RuntimeError, f"jit got the unknown backend {backend!r}.", fix="Leave it out."
        )
    if fun is None:
        return functools.partial(
            jit, static_argnums=static_argnums, static_argnames=static_argnames,
            donate_argnums=donate_argnums, donate_argnames=donate_argnames,
            in_shardings=in_shardings, out_shardings=out_shardings, inline=inline,
        )  # fmt: skip
    jitted = Jitted(fun, static_argnums, static_argnames, donate_argnums, donate_argnames)
    jitted.in_shardings = tuple(in_shardings) if isinstance(in_shardings, list) else in_shardings
    jitted.out_shardings = out_shardings
    jitted.is_inlined = getattr(inline, "name", None) == "JAX_EARLY"
    return jitted
