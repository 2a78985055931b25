"""Primitives defined by users. Their rules are functions in tables, with JAX's signatures."""

from collections.abc import Hashable, Sequence
from dataclasses import field
from typing import Any

from pullback.control.custom_batching import bind_masked
from pullback.control.custom_derivatives import convert_to_aval
from pullback.core import dtypes, primitive
from pullback.core.array import Array, Concrete, Values, as_array
from pullback.core.errors import make_error
from pullback.core.frozen import frozen
from pullback.core.primitive import Axis, Dim, Tangent
from pullback.core.source_info import Source, get_current_source, inherited
from pullback.core.static_args import compute_hashable_key
from pullback.core.tracing import EAGER, Trace, source_info_scope, tracing, use_trace
from pullback.core.tuples import insert_item, remove_items
from pullback.core.types import ArrayType, ShapeDtypeStruct
from pullback.extend import ad, batching, lowering
from pullback.transforms.arguments import Function
from pullback.transforms.custom_derivatives import list_traces_to_owner
from pullback.transforms.symbolic_zeros import UndefinedPrimal, Zero, is_zero

__all__ = ["Primitive", "mapped_aval", "unmapped_aval"]


class Primitive:
    """An operation that transforms know only by its rules.

    Set `def_impl` to run it and `def_abstract_eval` to trace it. Compiled code inlines its
    lowering, or if it has none calls its impl back. See `ad` and `batching` for the other rules.
    """

    multiple_results = False
    call_primitive = False
    _get_effects: Function | None = None

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return self.name

    def bind(self, /, *args: Any, **params: Any) -> Any:
        """Apply it to arrays. The `params` may be any objects, and reach each rule as they are."""
        arrays = [as_array(x, self.name) for x in args]
        if not tracing.trace.axes and list_traces_to_owner(arrays)[-1] is EAGER:
            with use_trace(EAGER):  # Eager evaluation needs no abstract evaluation rule.
                return self.impl(*arrays, **params)
        params_key = tuple((name, compute_hashable_key(params[name])) for name in sorted(params))
        types = tuple(x.aval for x in arrays)
        outs = UserPrimitiveCall(self, params, params_key, types, get_current_source()).bind(
            *arrays
        )
        return list(outs) if self.multiple_results else outs[0]

    def bind_with_trace(
        self, trace: Trace, args: Sequence[Any], avals: Sequence[Any], params: dict[str, Any]
    ) -> Any:
        """Like `bind`, but `trace` processes it. `avals` are the types of `args`."""
        with use_trace(trace):
            return self.bind(*args, **params)

    def get_bind_params(self, params: dict[str, Any]) -> dict[str, Any]:
        """Return the keyword arguments of `bind` for an equation's `params`."""
        return params

    def def_impl[F: Function](self, impl: F) -> F:
        """Set `impl(*arrays, **params)`, which computes the result from concrete arrays."""
        self.impl = impl  # type: ignore[method-assign]
        return impl

    def def_abstract_eval[F: Function](self, abstract_eval: F) -> F:
        """Set `abstract_eval(*types, **params)`, which gives the result's shape and dtype."""
        self.abstract_eval = abstract_eval  # type: ignore[method-assign]
        return abstract_eval

    def def_effectful_abstract_eval[F: Function](self, abstract_eval: F) -> F:
        """Like `def_abstract_eval`, but `abstract_eval` returns (result type, set of effects).

        An application that has effects runs even if its results are unused.
        """
        self.def_abstract_eval(lambda *types, **params: abstract_eval(*types, **params)[0])
        self._get_effects = lambda *types, **params: abstract_eval(*types, **params)[1]
        return abstract_eval

    def impl(self, /, *args: Any, **params: Any) -> Any:
        raise self._make_missing_rule_error("Evaluation rule", "Set one with def_impl.")

    def abstract_eval(self, /, *args: Any, **params: Any) -> Any:
        raise self._make_missing_rule_error(
            "Abstract evaluation", "Set one with def_abstract_eval."
        )

    def _make_missing_rule_error(self, rule_name: str, fix: str) -> Exception:
        return make_error(
            NotImplementedError, f"{rule_name} for '{self.name}' not implemented.", fix=fix
        )


@frozen
class UserPrimitiveCall(primitive.PlatformSpecific):
    """A user-defined primitive and its parameters, adapted to the internal `Primitive`."""

    user_primitive: Primitive
    params: dict[str, Any] = field(compare=False)
    params_key: Hashable
    """A hashable key for `params`."""
    types: tuple[ArrayType, ...]
    """The operand types."""
    source: Source | None
    """Compared for equality, since equal graphs share compiled code and its error locations."""

    @property
    def name(self) -> str:
        return self.user_primitive.name

    @property
    def multiple_results(self) -> bool:  # type: ignore[override]
        return self.user_primitive.multiple_results

    @property
    def effectful(self) -> bool:
        get_effects = self.user_primitive._get_effects
        return bool(get_effects and get_effects(*self.types, **self.params))

    @property
    def is_pure_first_order(self) -> bool:
        return False

    def parameters(self) -> dict[str, Any]:
        return self.params

    def _get_rule(self, table: dict[Any, Function], rule_name: str, table_name: str) -> Function:
        if self.user_primitive not in table:
            raise self.user_primitive._make_missing_rule_error(
                rule_name, f"Put one in {table_name}."
            )
        return table[self.user_primitive]

    def _map_results(self, f: Function, *results: Any) -> Any:
        """Apply `f` to the result, or to each result if `multiple_results`."""
        return list(map(f, *results)) if self.multiple_results else f(*results)

    def _validate_results(self, results: Any, rule_name: str) -> Any:
        outs = [as_array(y, f"The {rule_name} of {self.name}") for y in self.wrap_results(results)]
        expected_types = self.wrap_results(self.abstract_eval(*self.types))
        if len(outs) != len(expected_types) or not all(
            y.aval.matches(t) for y, t in zip(outs, expected_types)
        ):
            raise make_error(
                TypeError,
                f"The {rule_name} of {self.name} disagrees with its abstract evaluation.",
                (rule_name, [y.aval for y in outs]),
                ("abstract evaluation", list(expected_types)),
            )
        outs = list(map(convert_to_aval, outs, expected_types))
        return outs if self.multiple_results else outs[0]

    def abstract_eval(self, *types: ArrayType) -> Any:
        def to_array_type(t: Any) -> ArrayType:
            return ShapeDtypeStruct(t.shape, t.dtype, weak_type=getattr(t, "weak_type", False)).aval

        result = self.user_primitive.abstract_eval(*types, **self.params)
        if hasattr(result, "shape") == self.multiple_results:
            message = (
                f"The abstract evaluation of {self.name} returned {result}, but its "
                f"multiple_results is {self.multiple_results}."
            )
            fix = "Return a sequence of types if multiple_results is True, and otherwise one type."
            raise make_error(ValueError, message, fix=fix)
        return self._map_results(to_array_type, result)

    def impl(self, *values: Values) -> Any:
        # Copy: the buffers of compiled code are valid only during the call.
        args = [Concrete(t, x.copy()) for x, t in zip(values, self.types)]
        with use_trace(EAGER), source_info_scope():
            inherited.source = self.source
            outs = self._validate_results(self.user_primitive.impl(*args, **self.params), "impl")
        return self._map_results(lambda y: y.values, outs)

    def expand_for(self, platform: str, *args: Array) -> Any:
        lowering_fn = lowering.find_lowering(self.user_primitive, platform)
        return lowering_fn and self._validate_results(lowering_fn(*args, **self.params), "lowering")

    def bind_masked(self, active_mask: Array, args: Sequence[Array]) -> Sequence[Array]:
        return bind_masked(active_mask, self, args)

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Tangent]) -> tuple[Any, Any]:
        rule = self._get_rule(ad.primitive_jvps, "Differentiation rule", "ad.primitive_jvps")
        in_tangents = [
            Zero.from_primal_value(x) if dx is None else dx for x, dx in zip(primals, tangents)
        ]
        outs, out_tangents = rule(tuple(primals), tuple(in_tangents), **self.params)
        return self._map_results(as_array, outs), self._map_results(_as_tangent, out_tangents)

    def transpose(self, ct: Any, *args: Array | ArrayType) -> list[Tangent]:
        rule = self._get_rule(ad.primitive_transposes, "Transpose rule", "ad.primitive_transposes")
        if self.multiple_results and any(out_ct is None for out_ct in ct):
            types = self.abstract_eval(*self.types)
            ct = [Zero(t.to_tangent_aval()) if c is None else c for c, t in zip(ct, types)]
        operands = [UndefinedPrimal(x) if isinstance(x, ArrayType) else x for x in args]
        cts = rule(ct, *operands, **self.params)
        if cts is Zero:
            return [None] * len(args)
        if len(cts) != len(args):
            message = f"The transpose rule of {self.name} gave {len(cts)} cotangents."
            raise make_error(
                TypeError, message, fix=f"Give one, or None, for each of {len(args)} operands."
            )
        return [_as_tangent(c) if isinstance(x, ArrayType) else None for c, x in zip(cts, args)]

    def batch(self, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]) -> tuple[Any, Any]:
        if rule := batching.axis_primitive_batchers.get(self.user_primitive):
            outs, out_dims = rule(axis.size, axis.name, None, args, tuple(dims), **self.params)
        else:
            table = batching.primitive_batchers
            rule = self._get_rule(table, "Batching rule", "batching.primitive_batchers")
            outs, out_dims = rule(args, tuple(dims), **self.params)
        outs = self._map_results(as_array, outs)
        return outs, self._map_results(
            lambda y, dim: None if dim is None else dim % y.ndim, outs, out_dims
        )


def _as_tangent(dx: Any) -> Tangent:
    return None if is_zero(dx) or as_array(dx).dtype == dtypes.float0 else as_array(dx)


def mapped_aval(size: int, axis: Dim, aval: ArrayType) -> ArrayType:
    """Return `aval` without the mapped `axis`."""
    return aval if axis is None else aval.with_shape(remove_items(aval.shape, [axis]))


def unmapped_aval(size: int, axis: Dim, aval: ArrayType) -> ArrayType:
    """Return `aval` with an axis of `size` inserted at `axis`."""
    return aval if axis is None else aval.with_shape(insert_item(aval.shape, axis, size))
