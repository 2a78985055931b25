"""The operations of the file format, and the primitive that implements each.

The names of operations and attributes here are stored in users' files, so they never change. Only
the classes and fields that they map to may. docs/export-format.md documents each operation.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from pullback.control.branches import Switch
from pullback.control.checkpoint import Barrier, OptimizationBarrier
from pullback.control.scan import Scan
from pullback.control.while_loop import While
from pullback.core.errors import JaxRuntimeError
from pullback.core.primitive import Primitive
from pullback.export import operand_rules as rules
from pullback.export.schema import (
    BOOLEAN,
    DTYPE,
    MAX_RANK,
    OFFSET,
    RANGES,
    SIZE,
    SIZES,
    TEXT,
    Codec,
    Json,
    make_enum_codec,
    make_tuple_codec,
    read_fields,
    read_items,
)
from pullback.lax.bits import ReducePrecision
from pullback.lax.hints import Sink
from pullback.primitives import arithmetic, elementwise, special, transcendental
from pullback.primitives.checks import Check
from pullback.primitives.contraction import Contract, WindowConstraint
from pullback.primitives.elementwise import Bitcast, Convert, Elementwise, Select
from pullback.primitives.fourier import Fourier
from pullback.primitives.indexing import Gather, Scatter
from pullback.primitives.key_words import GetHalf, JoinHalves
from pullback.primitives.linalg import (
    condensed_forms,
    determinants,
    factorizations,
    solvers,
    spectral,
)
from pullback.primitives.reductions import Cumulative, Reduce
from pullback.primitives.shapes import Broadcast, Iota, Reshape, Transpose
from pullback.primitives.slices import Concatenate, Pad, Slice
from pullback.primitives.sorting import Argsort, Sort
from pullback.primitives.sparse import SparseMatvec
from pullback.primitives.threefry import Threefry

ELEMENTWISE_BY_ARITY: dict[int, dict[str, Elementwise]] = {
    1: {
        "negate": arithmetic.neg, "abs": arithmetic.absolute, "sign": arithmetic.sign,
        "square": transcendental.square, "sqrt": arithmetic.sqrt, "rsqrt": arithmetic.rsqrt,
        "cbrt": transcendental.cbrt, "floor": arithmetic.floor, "ceil": arithmetic.ceil,
        "trunc": arithmetic.trunc, "rint": arithmetic.rint, "not": arithmetic.bit_not,
        "popcount": arithmetic.population_count, "clz": arithmetic.clz, "real": elementwise.real,
        "imag": elementwise.imag, "conj": arithmetic.conj, "exp": transcendental.exp,
        "exp2": transcendental.exp2, "expm1": transcendental.expm1, "log": transcendental.log,
        "log2": transcendental.log2, "log1p": transcendental.log1p,
        "logistic": transcendental.logistic, "sin": transcendental.sin, "cos": transcendental.cos,
        "tan": transcendental.tan, "asin": transcendental.asin, "acos": transcendental.acos,
        "atan": transcendental.atan, "sinh": transcendental.sinh, "cosh": transcendental.cosh,
        "tanh": transcendental.tanh, "asinh": transcendental.asinh, "acosh": transcendental.acosh,
        "atanh": transcendental.atanh, "erf": transcendental.erf, "erfc": transcendental.erfc,
        "erf_inv": transcendental.erf_inv, "complex_loggamma": special.complex_loggamma,
        "complex_digamma": special.complex_digamma,
    },
    2: {
        "add": arithmetic.add, "accumulate": elementwise.accumulate, "subtract": arithmetic.sub,
        "multiply": arithmetic.mul, "divide": arithmetic.div, "remainder": arithmetic.rem,
        "multiply_by_real": arithmetic.mul_by_real, "divide_by_real": arithmetic.div_by_real,
        "maximum": arithmetic.maximum, "minimum": arithmetic.minimum,
        "power": transcendental.power, "atan2": transcendental.atan2,
        "copysign": arithmetic.copysign, "complex": elementwise.make_complex,
        "equal": arithmetic.eq, "not_equal": arithmetic.ne, "less": arithmetic.lt,
        "less_equal": arithmetic.le, "and": arithmetic.bit_and, "or": arithmetic.bit_or,
        "xor": arithmetic.bit_xor, "shift_left": arithmetic.shift_left,
        "shift_right_logical": arithmetic.shift_right_logical,
        "shift_right_arithmetic": arithmetic.shift_right_arithmetic, "bessel_j": special.jn,
        "bessel_y": special.yn, "bessel_i": special.iv, "bessel_k": special.kn,
        "bessel_jv": special.jv, "polygamma": special.polygamma, "zeta": special.zeta,
        "igamma": special.igamma, "igammac": special.igammac, "igamma_inv": special.igamma_inv,
        "igammac_inv": special.igammac_inv, "expn": special.expn,
    },
    3: {
        "multiply_add": arithmetic.fmuladd, "fma": arithmetic.fma, "betainc": special.betainc,
        "betainc_inv": special.betainc_inv, "hyp1f1": special.hyp1f1,
        "sph_legendre": special.sph_legendre,
    },
    4: {"hyp2f1": special.hyp2f1},
}  # fmt: skip
ELEMENTWISE = {
    name: (op, arity) for arity, ops in ELEMENTWISE_BY_ARITY.items() for name, op in ops.items()
}
"""The operations that have no attributes, each with its operand count."""

GRAPH, GRAPHS = Codec(id, id), Codec(len, len)
"""Markers for the attributes that hold graphs, which `graph_codec` converts."""


class Operation(NamedTuple):
    primitive_class: type[Primitive]
    is_valid: rules.Rule
    operand_count: int | None
    """The minimum operand count is negated: -1 is one or more. None is any count."""
    attributes: Mapping[str, tuple[str, Codec]] = {}
    """For each attribute's name in the file, the primitive's field and its codec."""
    omitted_fields: Mapping[str, Any] = {}
    """The fields that do not affect the result, and their values in a loaded primitive."""

    def list_unmapped_fields(self) -> list[dataclasses.Field[Any]]:
        """Return the fields that the format does not store. They must have their defaults."""
        mapped = {field for field, _ in self.attributes.values()} | self.omitted_fields.keys()
        cls: Any = self.primitive_class
        return [x for x in dataclasses.fields(cls) if x.name not in mapped]


def _read_window(value: Json) -> WindowConstraint:
    labels, factors, total = read_fields(value, "labels", "factors", "total")
    return WindowConstraint(
        SIZES.read(read_items(labels, 3)), _OFFSETS.read(read_items(factors, 3)), OFFSET.read(total)
    )


def _write_window(x: WindowConstraint) -> Json:
    labels, factors = SIZES.write(x.labels), _OFFSETS.write(x.factors)
    return {"labels": labels, "factors": factors, "total": int(x.total)}


_OFFSETS = make_tuple_codec(OFFSET)
_COMBINERS = {"add": "add", "multiply": "mul", "maximum": "max", "minimum": "min"}
_COMBINER = make_enum_codec("and", "or", "xor", **_COMBINERS)
_UPDATE = make_enum_codec("set", "and", "or", "xor", **_COMBINERS)
_ERROR = make_enum_codec(
    index=IndexError, value=ValueError, overflow=OverflowError, runtime=JaxRuntimeError
)
_AXIS, _AXES, _SHAPE = (
    {"axis": ("axis", SIZE)},
    {"axes": ("axes", SIZES)},
    {"shape": ("shape", SIZES)},
)
_DTYPE, _RANGES = {"dtype": ("dtype", DTYPE)}, {"ranges": ("ranges", RANGES)}
_REVERSE, _LOWER = {"reverse": ("reverse", BOOLEAN)}, {"lower": ("is_lower", BOOLEAN)}
_TRANSPOSED, _FULL = {"transposed": ("transposed", BOOLEAN)}, {"full": ("full", BOOLEAN)}
_VECTORS = {"vectors": ("vectors", BOOLEAN)}

OPERATIONS = {
    "select": Operation(Select, rules.is_valid_select, 3),
    "convert": Operation(Convert, rules.accept_any, 1, _DTYPE | {"weak": ("weak_type", BOOLEAN)}),
    "bitcast": Operation(Bitcast, rules.is_valid_bitcast, 1, _DTYPE),
    "reduce_precision": Operation(ReducePrecision, rules.is_valid_reduce_precision, 1, {
        "exponent_bits": ("exponent_bits", SIZE), "mantissa_bits": ("mantissa_bits", SIZE)}),
    "threefry": Operation(Threefry, rules.is_valid_threefry, 3, _DTYPE),
    "join_key": Operation(JoinHalves, rules.is_valid_join_key, 2, _DTYPE),
    "key_half": Operation(GetHalf, rules.is_valid_key_half, 1, {"index": ("index", SIZE)}),
    "check": Operation(Check, rules.is_valid_check, 3, {
        "error": ("error_type", _ERROR), "message": ("message", TEXT), "fix": ("fix", TEXT),
    }, {"source": None}),
    "barrier": Operation(Barrier, rules.accept_any, 1),
    "optimization_barrier": Operation(OptimizationBarrier, rules.accept_any, 1),
    "keep_alive": Operation(Sink, rules.accept_any, None),

    "iota": Operation(Iota, rules.is_valid_iota, 0, {"size": ("size", SIZE)} | _DTYPE),
    "reshape": Operation(Reshape, rules.is_valid_reshape, 1, _SHAPE),
    "transpose": Operation(Transpose, rules.is_valid_transpose, 1, {"order": ("order", SIZES)}),
    "broadcast": Operation(Broadcast, rules.accept_any, 1, _SHAPE),
    "slice": Operation(Slice, rules.is_valid_slice, 1, _RANGES),
    "pad": Operation(Pad, rules.is_valid_pad, 1, _RANGES | _SHAPE),
    "concatenate": Operation(Concatenate, rules.is_valid_concatenate, -1, _AXIS),
    "gather": Operation(Gather, rules.is_valid_gather, -1, _AXES | {"window": ("window", SIZES)}),
    "scatter": Operation(Scatter, rules.is_valid_scatter, -2, _AXES | {"update": ("op", _UPDATE)}),

    "reduce": Operation(Reduce, rules.is_valid_reduce, 1, _AXES | {"combiner": ("op", _COMBINER)}),
    "cumulative": Operation(Cumulative, rules.is_valid_cumulative, 1, _AXIS | _REVERSE | {
        "combiner": ("op", _COMBINER)}),
    "contract": Operation(Contract, rules.is_valid_contract, 2, {
        "extents": ("extents", make_tuple_codec(SIZE, 3 * MAX_RANK)), "lhs": ("lhs", SIZES),
        "rhs": ("rhs", SIZES), "out": ("out", SIZES),
        "windows": ("window_constraints", make_tuple_codec(Codec(_write_window, _read_window))),
        "reduced_precision": ("reduced_precision", BOOLEAN)}),
    "sparse_matvec": Operation(SparseMatvec, rules.is_valid_sparse_matvec, 4, {
        "row_count": ("row_count", SIZE), "compressed": ("is_compressed", BOOLEAN)}),
    "fft": Operation(Fourier, rules.is_valid_fft, 1, _AXES | {
        "kind": ("kind", make_enum_codec("fft", "ifft", "rfft", "irfft")),
        "lengths": ("lengths", SIZES),
        "norm": ("norm", make_enum_codec("backward", "ortho", "forward"))}),
    "sort": Operation(Sort, rules.is_valid_sort, 1, _AXIS),
    "argsort": Operation(Argsort, rules.is_valid_argsort, -1, _AXIS | {
        "count": ("count", SIZE), "descending": ("descending", BOOLEAN)}),

    "lu": Operation(factorizations.LU, rules.are_matrices, 1),
    "cholesky": Operation(factorizations.Cholesky, rules.is_square, 1),
    "qr": Operation(factorizations.QR, rules.are_matrices, 1, _FULL | {
        "pivoting": ("pivoting", BOOLEAN)}),
    "householder": Operation(condensed_forms.Reflectors, rules.are_matrices, 1),
    "hessenberg": Operation(condensed_forms.Hessenberg, rules.is_square, 1),
    "tridiagonal": Operation(condensed_forms.Tridiagonal, rules.is_square, 1, _LOWER),
    "schur": Operation(condensed_forms.Schur, rules.is_square, 1),
    "pivots_to_permutation": Operation(condensed_forms.Permutation, rules.is_valid_permutation, 1, {
        "size": ("size", SIZE)}),
    "eigh": Operation(spectral.Eigh, rules.is_square, 1, _LOWER | _VECTORS),
    "eig": Operation(spectral.Eig, rules.is_square, 1, {
        "left": ("left", BOOLEAN), "right": ("right", BOOLEAN)}),
    "svd": Operation(spectral.SVD, rules.are_matrices, 1, _VECTORS | _FULL | {
        "driver": ("driver", make_enum_codec("gesdd", "gesvd"))}),
    "polar": Operation(spectral.Polar, rules.is_valid_polar, 1),
    "det": Operation(determinants.Determinant, rules.is_square, 1),
    "slogdet": Operation(determinants.LogDeterminant, rules.is_square, 1),
    "cofactors": Operation(determinants.Cofactors, rules.is_valid_cofactors, -1),
    "solve": Operation(solvers.Solve, rules.is_valid_solve, -2, _TRANSPOSED),
    "triangular_solve": Operation(solvers.TriangularSolve, rules.is_valid_triangular_solve, 2,
        _TRANSPOSED | _LOWER | {"unit_diagonal": ("unit_diagonal", BOOLEAN)}),
    "tridiagonal_solve": Operation(solvers.TridiagonalSolve, rules.is_valid_tridiagonal_solve, 4,
        _TRANSPOSED | {"perturb_singular": ("perturb_singular", BOOLEAN)}),
    "sylvester": Operation(solvers.Sylvester, rules.is_valid_sylvester, 3, _TRANSPOSED),

    "scan": Operation(Scan, rules.is_valid_scan, None, _REVERSE | {
        "body": ("body", GRAPH), "length": ("length", SIZE),
        "constant_count": ("constant_count", SIZE), "carry_count": ("carry_count", SIZE)}),
    "while": Operation(While, rules.is_valid_while, None, {
        "condition": ("condition", GRAPH), "body": ("body", GRAPH),
        "batched": ("is_batch_masked", BOOLEAN),
    }, {"trip_count": None}),
    "switch": Operation(Switch, rules.is_valid_switch, -1, {"branches": ("branches", GRAPHS)}),
}  # fmt: skip
