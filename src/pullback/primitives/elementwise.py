"""The base classes of elementwise primitives, and select, convert, bitcast and complex parts."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pullback.core import dtypes
from pullback.core.array import Array, Values, make_scalar
from pullback.core.dtypes import DType
from pullback.core.errors import make_error
from pullback.core.frozen import frozen
from pullback.core.primitive import Axis, Dim, Primitive, Tangent
from pullback.core.types import ArrayType, Shape, broadcast_shapes
from pullback.eager.rules import EagerRules, is_small
from pullback.expr import scalar_ops
from pullback.expr.nodes import Expr, Indices, Operand
from pullback.primitives.shapes import align_batched, broadcast_element, broadcast_to

Rule = Callable[..., Array]
_NON_ARITHMETIC_OPS = {"identity", "real", "imag", "complex", "conj", "neg", "eq", "ne", "lt", "le"}
_CORRECTLY_ROUNDED_OPS = {
    "add", "sub", "mul", "div", "rem", "sqrt", "rsqrt", "square", "abs", "sign", "copysign", "max",
    "min", "floor", "ceil", "trunc", "rint", "one_minus_square",
    "logistic_derivative", "mul_by_real", "div_by_real",
}  # fmt: skip
_MAX_ELEMENTARY_NUMPY_ELEMENTS = 4096
"""The size limit for elementary functions on NumPy, which does not vectorize most of them."""
_KIND_NAMES = {"b": "bool", "i": "integer", "u": "integer", "f": "float", "c": "complex"}


class Pointwise(Primitive, EagerRules):
    """An elementwise primitive. Its operands broadcast by NumPy's rules.

    Its `transpose` returns cotangents of the result's shape, which the backward pass sums to each
    operand's shape.
    """

    elementwise = True
    folds_by_formula = False
    """Whether the compiler folds constants through `decompose`, since `impl` imports SciPy."""

    def get_broadcast_shape(self, types: Sequence[ArrayType]) -> Shape:
        shape = broadcast_shapes(*[x.shape for x in types])
        if shape is None:
            type_names = " and ".join(map(str, types))
            raise make_error(TypeError, f"{self.name} cannot broadcast {type_names} to one shape.")
        return shape

    def batch(self, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]) -> tuple[Array, Dim]:
        dims_and_ranks = {(dim, x.ndim) for x, dim in zip(args, dims) if x.ndim}
        if len(dims_and_ranks) == 1:
            return self(*args), dims_and_ranks.pop()[0]
        ndim = max(x.ndim - (dim is not None) for x, dim in zip(args, dims))
        return self(*[align_batched(x, dim, ndim) for x, dim in zip(args, dims)]), 0

    def lower(self, indices: Indices, *operands: Operand) -> Expr:
        return self.lower_element(*[broadcast_element(x, indices) for x in operands])

    def lower_element(self, *args: Any) -> Expr:
        raise NotImplementedError


@dataclass(frozen=True, eq=False, repr=False)
class Elementwise(Pointwise):
    """A table-driven elementwise primitive. All of its operands have the same dtype."""

    op: str
    """The operation name, which is also the compiler's opcode unless there is a `formula`."""
    kinds: str
    """The accepted dtype kinds, as in `dtypes.get_kind`."""
    numpy: Callable[..., Any] | None
    tangents: Sequence[Callable[..., Tangent] | None] = ()
    """Per operand, a rule from `(tangent, result_dtype, *operands)` to a term of the JVP."""
    transposes: Sequence[Rule | None] = ()
    """Per operand, a rule from `(ct, *operands)` to its cotangent, or None if nonlinear."""
    result_dtype: Callable[[DType], DType] = field(default=lambda dtype: dtype)
    formula: Rule | None = None
    """The decomposition into other primitives."""
    complex_formula: Rule | None = None
    """The decomposition for complex operands, on which the compiler has no arithmetic."""
    numpy_complex: Callable[..., Any] | None = None
    """Replaces `numpy` for complex operands, where NumPy's own function is inaccurate."""
    is_arithmetic = True

    @property
    def name(self) -> str:
        return self.op

    def parameters(self) -> dict[str, Any]:
        return {}

    def __repr__(self) -> str:
        return self.op

    @functools.lru_cache(512)  # noqa: B019  Instances are module constants.
    def abstract_eval(self, *types: ArrayType) -> ArrayType:
        dtype = types[0].dtype
        if any(x.dtype != dtype for x in types):
            message = (
                f"{self.op} needs operands of one dtype, but got {' and '.join(map(str, types))}."
            )
            raise make_error(
                TypeError, message, fix="Convert one with .astype(), or use jax.numpy."
            )
        if dtypes.get_kind(dtype) not in self.kinds:
            kind_names = " or ".join(dict.fromkeys(_KIND_NAMES[k] for k in self.kinds if k != "k"))
            message = f"{self.op} takes {kind_names} arrays, but got {types[0]}."
            is_key = dtypes.get_kind(dtype) == "k"
            fix = (
                "Derive keys with random.split or fold_in."
                if is_key
                else "Convert it with .astype()."
            )
            raise make_error(TypeError, message, fix=fix)
        result_dtype = self.result_dtype(dtype)
        is_weak = result_dtype != dtypes.bool_ and all(x.weak_type for x in types)
        return ArrayType(self.get_broadcast_shape(types), result_dtype, is_weak)

    def runs_on_numpy(self, types: Sequence[ArrayType], results: Sequence[ArrayType]) -> bool:
        if self.numpy is None:
            return False
        if self.numpy is np.asarray:  # The result aliases the operand.
            return True
        is_arithmetic = self.op in _CORRECTLY_ROUNDED_OPS or self is accumulate
        if is_arithmetic or self.is_bit_exact(types):
            return super().runs_on_numpy(types, results)
        return is_small(*results, max_elements=_MAX_ELEMENTARY_NUMPY_ELEMENTS)

    def is_bit_exact(self, types: Sequence[ArrayType]) -> bool:
        if self.op in _NON_ARITHMETIC_OPS or not dtypes.is_inexact(types[0].dtype):
            return self.has_lowering
        return self.op in _CORRECTLY_ROUNDED_OPS and types[0].dtype.kind == "f"

    def specialize_impl(self, *types: ArrayType) -> Callable[..., Any]:
        if self.numpy_complex and types[0].dtype.kind == "c":
            return self.numpy_complex
        return self.impl if self.numpy is None or dtypes.is_half(types[0].dtype) else self.numpy

    def impl(self, *values: Values) -> Any:
        assert self.numpy is not None
        if values[0].itemsize == 2 and dtypes.is_half(values[0].dtype):
            result = self.numpy(*[x.astype(np.float32) for x in values])
            # Here overflow does not warn.
            return np.asarray(result, self.result_dtype(values[0].dtype))
        if self.numpy_complex and values[0].dtype.kind == "c":
            return self.numpy_complex(*values)
        return self.numpy(*values)

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Tangent]) -> tuple[Array, Tangent]:
        y = self(*primals)
        pairs = zip(self.tangents, tangents)
        terms = [rule(dx, y, *primals) for rule, dx in pairs if rule and dx is not None]
        nonzero_terms = [term for term in terms if term is not None]
        return y, broadcast_to(
            functools.reduce(accumulate, nonzero_terms), y.shape
        ) if nonzero_terms else None

    def transpose(self, ct: Array, *args: Array | ArrayType) -> list[Tangent]:
        is_product = self.op in ("mul", "mul_by_real", "fma", "exact_fma")
        if is_product and type(args[0]) is type(args[1]) is ArrayType:
            raise self._make_missing_rule_error("be transposed in both operands: it is not linear")
        cts: list[Tangent] = [None] * len(args)
        for i, x in enumerate(args):
            if isinstance(x, ArrayType):
                if not self.transposes or (rule := self.transposes[i]) is None:
                    raise self._make_missing_rule_error("be transposed: it is not linear")
                cts[i] = rule(ct, *args)
        return cts

    def decompose(self, *args: Array) -> Array | None:
        rule = self.complex_formula if dtypes.get_kind(args[0].dtype) == "c" else None
        rule = rule or self.formula
        return rule(*args) if rule else None

    def lower_element(self, *args: Expr) -> Expr:
        return scalar_ops.apply(self.op, *args, dtype=self.result_dtype(args[0].dtype))


def pass_through(ct: Array, *_: object) -> Array:
    """Return `ct` unchanged. This is the identity rule for a tangent or a cotangent."""
    return ct


def apply_by_parts(op: Callable[..., Array]) -> Rule:
    """Return a rule that applies `op` to the real and the imaginary parts separately."""
    return lambda *zs: make_complex(op(*map(real, zs)), op(*map(imag, zs)))


def scalar_like(x: Array | ArrayType, value: Any) -> Array:
    """Return `value` as a weakly typed scalar with the dtype of `x`."""
    return make_scalar(value, x.dtype, weak_type=True)


# As in JAX, a complex cotangent pairs with a tangent as real(ct * dz), with no conjugate.
accumulate: Elementwise = Elementwise(
    # Adds tangents. Unlike `add`, it may drop a zero term, and so the sign of a zero.
    "accumulate",
    "fc", np.add, [pass_through, pass_through], [pass_through, pass_through],
    complex_formula=apply_by_parts(lambda a, b: accumulate(a, b)),
)  # fmt: skip
real: Elementwise = Elementwise(
    "real", "c", np.real, [lambda d, y, z: real(d)],
    [lambda ct, z: make_complex(ct, scalar_like(ct, 0))], dtypes.to_real,
)  # fmt: skip
imag: Elementwise = Elementwise(
    "imag", "c", np.imag, [lambda d, y, z: imag(d)],
    [lambda ct, z: make_complex(scalar_like(ct, 0), -ct)], dtypes.to_real,
)  # fmt: skip


def combine_parts(a: Values, b: Values) -> Values:
    """Return the complex NumPy array with the real part `a` and the imaginary part `b`."""
    z = np.empty(np.broadcast_shapes(a.shape, b.shape), dtypes.to_complex(a.dtype))
    z.real, z.imag = a, b  # a + 1j * b would turn an infinite b into a NaN real part.
    return z


make_complex: Elementwise = Elementwise(
    "complex", "f", combine_parts,
    [lambda d, *_: make_complex(d, scalar_like(d, 0)), lambda d,
    *_: make_complex(scalar_like(d, 0), d)],
    [lambda ct, a, b: real(ct), lambda ct, a, b: -imag(ct)], dtypes.to_complex,
)  # fmt: skip
stop_gradient = Elementwise(
    "identity", "biufck", np.asarray, transposes=[pass_through], formula=pass_through
)


@frozen
class Select(Pointwise):
    """`where(condition, true, false)`."""

    is_always_exact = returns_contiguous_array = True

    def abstract_eval(self, condition: ArrayType, true: ArrayType, false: ArrayType) -> ArrayType:
        assert condition.dtype == dtypes.bool_ and true.dtype == false.dtype
        shape = self.get_broadcast_shape([condition, true, false])
        return ArrayType(shape, true.dtype, true.weak_type and false.weak_type)

    def impl(self, condition: Values, true: Values, false: Values) -> Values:
        return np.where(condition, true, false)

    def specialize_impl(self, *types: ArrayType) -> Callable[..., Any]:
        return np.where

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Tangent]) -> tuple[Array, Array]:
        y = self(*primals)
        branches = [scalar_like(y, 0) if dx is None else dx for dx in tangents[1:]]
        return y, broadcast_to(self(primals[0], *branches), y.shape)

    # The transpose rule is in `interpreters.transposition`, which tracks cotangent masks.

    def lower_element(self, condition: Expr, true: Expr, false: Expr) -> Expr:
        return scalar_ops.select(condition, true, false)


select = Select()


@frozen
class Convert(Pointwise):
    """A dtype conversion. Float to integer truncates and saturates, and maps NaN to 0."""

    dtype: DType
    weak_type: bool = False

    def abstract_eval(self, x: ArrayType) -> ArrayType:
        if x.dtype != self.dtype and {dtypes.get_kind(x.dtype), dtypes.get_kind(self.dtype)} & {
            "k",
            "0",
        }:
            raise make_error(TypeError, f"Cannot convert {x} to {self.dtype}.")
        return x.with_dtype(self.dtype, self.weak_type)

    def runs_on_numpy(self, types: Sequence[ArrayType], results: Sequence[ArrayType]) -> bool:
        return types[0].dtype == self.dtype or super().runs_on_numpy(types, results)

    def is_bit_exact(self, types: Sequence[ArrayType]) -> bool:
        # NumPy may round twice when narrowing.
        return dtypes.get_compute_dtype(self.dtype) == self.dtype

    def impl(self, x: Values) -> Values:
        if dtypes.get_kind(self.dtype) in "k0":
            return x
        if x.dtype.kind == "c" and self.dtype.kind not in "bc":
            x = x.real
        if dtypes.is_small(x.dtype) and x.dtype != self.dtype:
            x = x.astype(dtypes.get_compute_dtype(x.dtype))
        if dtypes.get_kind(x.dtype) == "f" and dtypes.get_kind(self.dtype) in "iu":
            limits, x = dtypes.iinfo(self.dtype), x.astype(np.float64)
            truncated = np.where(np.isnan(x), 0, np.maximum(x, limits.min)).astype(self.dtype)
            maximum = np.asarray(limits.max, self.dtype)
            saturated: Values = np.where(x >= float(limits.max), maximum, truncated)
            return saturated
        return x.astype(self.dtype, copy=False)

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Tangent]) -> tuple[Array, Tangent]:
        (dx,) = tangents
        return self(*primals), self(dx) if dx is not None and dtypes.is_inexact(
            self.dtype
        ) else None

    def transpose(self, ct: Array, x: ArrayType) -> list[Tangent]:
        return [convert(ct, x.dtype, x.weak_type)]

    def decompose(self, x: Array) -> Array | None:
        from_complex, to_complex = x.dtype.kind == "c", self.dtype.kind == "c"
        if x.dtype == self.dtype or not (from_complex or to_complex):
            return None
        if self.dtype == dtypes.bool_:
            return self(real(x)) | self(imag(x))
        a, b = (real(x), imag(x)) if from_complex else (x, scalar_like(x, 0))
        convert_part = Convert(dtypes.to_real(self.dtype))
        return make_complex(convert_part(a), convert_part(b)) if to_complex else convert_part(a)

    def lower_element(self, x: Expr) -> Expr:
        return scalar_ops.convert(x, self.dtype)


@frozen
class Bitcast(Pointwise):
    """Reinterprets the bits of its operand as another real `dtype` of the same size."""

    dtype: DType
    is_always_exact = True

    def abstract_eval(self, x: ArrayType) -> ArrayType:
        assert x.dtype.itemsize == self.dtype.itemsize
        return x.with_dtype(self.dtype)

    def impl(self, x: Values) -> Values:
        return x.view(dtypes.get_storage_dtype(self.dtype))

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Tangent]) -> tuple[Array, None]:
        return self(*primals), None

    def lower_element(self, x: Expr) -> Expr:
        return scalar_ops.apply("bitcast", x, dtype=self.dtype)


def widen_half(x: Array) -> Array:
    """Convert `x` to float32 if it is a float of at most 16 bits."""
    return convert(x, dtypes.float32) if dtypes.is_half(x.dtype) else widen_small_float(x)


def widen_small_float(x: Array) -> Array:
    """Convert `x` to float32 if it is a float of at most 8 bits, which may lack infinities."""
    is_small_float = dtypes.is_small(x.dtype) and dtypes.is_inexact(x.dtype)
    return convert(x, dtypes.float32) if is_small_float else x


def convert(x: Array, dtype: DType, weak_type: bool = False) -> Array:
    if x.aval.dtype == dtype and x.aval.weak_type == weak_type:
        return x
    return Convert(dtype, weak_type)(x)


def where(condition: Array, true: Any, false: Any) -> Array:
    """Apply `select`. Either `true` or `false` may be a Python scalar."""
    true = true if isinstance(true, Array) else scalar_like(false, true)
    return select(condition, true, false if isinstance(false, Array) else scalar_like(true, false))
